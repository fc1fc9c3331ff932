"""Doctor's checks of HTCondor's configuration, as its startd would read it now."""

import asyncio
import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ...errors import SchedulerError
from ...findings import Finding, note, some
from ...node import processes
from ...site import Site
from . import DOCKER_WRAPPER_FILE, WRAPPER_FILE, ads, configuration, docker, integrate, starters
from .configuration import Reader, Settings, run_from_path
from .startd import Startd

Version = tuple[int, ...]

_INTEGRATE = "gpufence integrate htcondor --write && condor_reconfig"
_LAST = "gpufence integrate htcondor --write --file FILE   # which `condor_config_val -v {}` names"
_LONGEST_SCRIPT = 1 << 20
_HOOKS_KEEP_CGROUPS = (24, 8, 1)


def check(site: Site) -> Iterator[Finding]:
    startd = next(map(Startd, starters.running_startds()), None)
    if not (startd or shutil.which("condor_config_val")):
        return
    settings, version = asyncio.run(_read(startd))
    if not startd and "STARTD" not in settings.get("DAEMON_LIST", "STARTD").upper():
        return
    site.schedulers.append("HTCondor")
    site.seen["HTCondor"] = f"{'.'.join(map(str, version))}, {'' if startd else 'not '}running"
    site.job_users |= {
        value: name
        for name, value in settings.items()
        if re.fullmatch(r"(NOBODY_)?SLOT[\d_]*_USER", name)
    }
    site.job_users["nobody"] = "HTCondor's, for jobs from another UID_DOMAIN"
    if startd:
        home = Path(processes.cgroup_path(startd.process))
        service = next((each for each in home.parents if each.suffix == ".service"), home)
        site.job_homes[str(service)] = "HTCondor runs jobs and transfer plugins"
    site.job_homes["/htcondor"] = "HTCondor can run jobs"

    yield from site.hybrid_cgroups("HTCondor")
    yield from _wrapper(site, settings)
    if site.has_hooks:
        yield from _rest_of_our_lines(settings)
    yield from _job_cgroups(settings, version)
    yield from _gpu_list(settings)
    slots = None
    try:
        slots = asyncio.run(startd.slot_ads()) if startd else None
    except SchedulerError as error:
        if not site.is_root:
            raise
        fix = "ALLOW_READ = $(ALLOW_READ) $(FULL_HOSTNAME) $(IP_ADDRESS) 127.0.0.1"
        yield Finding("scheduler-silent", f"the startd does not answer root: {error}", fix)
    yield from _unknown_ids(site, slots or [])
    yield from _docker(
        site, settings, startd, may_run=slots is None or any(ad.get("hasdocker") for ad in slots)
    )


async def _read(startd: Startd | None) -> tuple[Settings, Version]:
    run = startd.run if startd else run_from_path
    version = re.search(r"(\d+)\.(\d+)\.(\d+)", await run("condor_version"))
    return await Reader(run).settings(), tuple(map(int, version.groups())) if version else ()


def _for(daemon: str, name: str, settings: Settings, default: str = "") -> str:
    return settings.get(f"{daemon}.{name}", settings.get(name, default))


def _is_on(value: str) -> bool:
    return value.lower() in ("true", "t", "yes", "1")


def _wrapper(site: Site, settings: Settings) -> Iterator[Finding]:
    lines = {name: value for name, value in settings.items() if name.endswith("USER_JOB_WRAPPER")}
    ours = {Path(v) for v in lines.values() if Path(v).name == WRAPPER_FILE}
    site.has_hooks |= bool(ours) or "GPUFENCE_START" in settings
    if not ours:
        fix = _LAST.format("USER_JOB_WRAPPER") if "GPUFENCE_START" in settings else _INTEGRATE
        yield Finding("no-wrapper", "USER_JOB_WRAPPER is not gpufence's, so jobs get no lease", fix)
    for name, value in lines.items() if ours else ():
        if Path(value) not in ours and ("." in name or "STARTER.USER_JOB_WRAPPER" not in lines):
            yield Finding("no-wrapper", f"{name} is {value or 'empty'}, and wins", _INTEGRATE)
    hidden = re.findall(r"/[^,\s\"]*", settings.get("MOUNT_UNDER_SCRATCH", ""))
    for wrapper in ours:
        problem = (
            integrate.why_jobs_cannot_run(wrapper, hidden) if wrapper.exists() else "it is gone"
        )
        if problem:
            fix = f"install gpufence under /opt or /usr; then: {_INTEGRATE}"
            yield Finding("unreachable-hook", f"jobs cannot run {wrapper}: {problem}", fix)


def _rest_of_our_lines(settings: Settings) -> Iterator[Finding]:
    if "GPUFENCE_START" not in settings:
        message = (
            "gpufence's cron job and START clause are missing, so refused jobs come right back"
        )
        yield Finding("no-start-clause", message, _INTEGRATE)
        return
    if "GPUFENCE" not in re.split(
        r"[\s,]+", _for("STARTD", "STARTD_CRON_JOBLIST", settings).upper()
    ):
        message = "STARTD_CRON_JOBLIST lacks GPUFENCE, so GPU jobs stay idle"
        yield Finding("no-cron-job", message, _LAST.format("STARTD_CRON_JOBLIST"))
    for name in filter(integrate.START_NAME.fullmatch, settings):
        if "GpufenceReady" not in settings[name]:
            message = f"{name} lacks gpufence's clause, so a refused job comes straight back"
            fix = f"{name} = ($({name})) && ($(GPUFENCE_START))   # after the line that sets it"
            yield Finding("no-start-clause", message, fix)
    if names := integrate.replaced_hold_policies(settings):
        message = (
            f"{some(names)} lacks gpufence's clause, so a job whose executable cannot be run "
            "ends with status 127, and is not held"
        )
        yield Finding("no-hold-clause", message, _INTEGRATE)


def _job_cgroups(settings: Settings, version: Version) -> Iterator[Finding]:
    if not _for("STARTER", "BASE_CGROUP", settings, "htcondor"):
        message = "BASE_CGROUP is empty, so jobs have no cgroup to lease"
        yield Finding("no-job-cgroups", message, "BASE_CGROUP = htcondor")
    can_freeze = version < (23, 10, 29) or (24,) <= version < (24, 0, 7)
    for name in (name for name, value in settings.items() if value):
        if name.endswith("_HOOK_PREPARE_JOB") and version < _HOOKS_KEEP_CGROUPS:
            message = f"before HTCondor 24.8.1, a job that runs {name} has no cgroup to lease"
            yield Finding("no-job-cgroups", message, f"{name} =   # or upgrade HTCondor")
        if name.endswith("_HOOK_JOB_EXIT"):
            harm = "freeze the node's cgroups" if can_freeze else "make finished jobs run again"
            yield Finding("exit-hook", f"{name} can {harm}", f"{name} =", is_note=not can_freeze)
    if can_freeze:
        message = (
            "this HTCondor can freeze and kill the root cgroup, as after a tool_daemon_cmd job"
        )
        yield note("scheduler-bug", message, "upgrade to HTCondor 23.10.29, 24.0.7 or later")
    if version[:2] == (23, 9) and _is_on(_for("STARTER", "USE_PID_NAMESPACES", settings)):
        message = "with USE_PID_NAMESPACES, HTCondor 23.9 starts no job"
        yield Finding("scheduler-bug", message, "USE_PID_NAMESPACES = false")


def _gpu_list(settings: Settings) -> Iterator[Finding]:
    manual = _for("STARTD", "MACHINE_RESOURCE_GPUS", settings)
    discovery = _for("STARTD", "MACHINE_RESOURCE_INVENTORY_GPUS", settings)
    options = (discovery or _for("STARTD", "STARTD_DETECT_GPUS", settings)).split()
    if manual.isdecimal():
        if int(manual):
            message = f"MACHINE_RESOURCE_GPUs is a bare {manual}, so no slot says which GPUs it has"
            yield Finding("no-gpu-ids", message, "use feature : GPUs   # in place of that line")
        return
    if manual:
        cause = "MACHINE_RESOURCE_GPUs is a manual list"
    elif any(each.startswith("-not-nest") for each in options):
        cause = "GPU discovery has -not-nested"
    else:
        has_properties = any(each.startswith(("-prop", "-extra")) for each in options)
        cause = "" if has_properties or not options else "GPU discovery lacks -properties"
    if cause and _is_on(_for("STARTER", "STARTER_HIDE_GPU_DEVICES", settings)):
        message = f"{cause}, so HTCondor's own hiding denies each job its GPUs"
        yield Finding("native-hiding", message, "STARTER_HIDE_GPU_DEVICES = false")
    if any(each.startswith(("-repeat", "-divide")) for each in options):
        yield note(
            "shared-gpus", "GPUs are offered more than once, and their jobs are not kept apart"
        )


def _docker(
    site: Site, settings: Settings, startd: Startd | None, may_run: bool
) -> Iterator[Finding]:
    if name := configuration.unwrapped_docker(settings):
        if may_run and site.gpus and shutil.which(settings[name].split()[-1]):
            message = f"{name} is not gpufence's wrapper, so Docker jobs start without their lease"
            yield Finding("docker-universe", message, _INTEGRATE)
        return
    for name in configuration.docker_names(settings):
        if Path(settings[name]).name == DOCKER_WRAPPER_FILE and not Path(settings[name]).exists():
            yield Finding(
                "unreachable-hook", f"{name} is {settings[name]}, which is gone", _INTEGRATE
            )
    if startd and site.is_root and configuration.docker_names(settings):
        path = processes.environment_variable(startd.process, "PATH") or os.defpath
        if not (shutil.which("condor_config_val", path=path) or docker.SAVED_CLIENT.exists()):
            message = "the Docker wrapper finds no condor_config_val on the startd's PATH"
            yield Finding("docker-universe", message, _INTEGRATE, is_note=not may_run)
    with contextlib.suppress(OSError):
        client = Path(docker.SAVED_CLIENT.read_text().split()[-1])
        with client.open("rb") as file:
            text = file.read(_LONGEST_SCRIPT)
        if text.startswith(b"#!") and b"--cgroup-parent" in text:
            message = f"{client} may replace the --cgroup-parent that gives a Docker job its GPUs"
            yield Finding("docker-universe", message, "set it in DOCKER_EXTRA_ARGUMENTS instead")
    parents = docker.sites_parents(_for("STARTER", "DOCKER_EXTRA_ARGUMENTS", settings))
    names = {Path(each).name for each in parents[-1:]}
    for path in (each for each in site.config.exempt_cgroups if Path(each).name in names):
        others = [each for each in site.config.exempt_cgroups if each != path]
        message = (
            f"Docker jobs run in the exempt cgroup {path}, where one that asks for no GPU can open "
            "any that Docker gives it; those with GPUs need no exemption"
        )
        yield Finding("escapable-exemption", message, site.setting("exempt_cgroups", others))


def _unknown_ids(site: Site, slots: list[ads.Ad]) -> Iterator[Finding]:
    needs_nvml = any(gpu.mig or not gpu.uuid for gpu in site.gpus)
    by_id = ads.gpus_by_id(slots, site.gpus)
    if not needs_nvml and (unknown := [name for name, gpu in by_id.items() if gpu is None]):
        message = f"the startd offers {some(unknown)}, which this node cannot lease"
        yield Finding("unknown-gpu", message, "condor_restart -startd   # after mending its list")
