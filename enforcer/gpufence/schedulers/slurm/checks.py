"""Doctor's checks of Slurm's configuration files, and of what its slurmd makes of them."""

import asyncio
import re
from collections.abc import Iterator
from pathlib import Path

from gpufence_hooks.slurm import FULL_HOOK, HOOKS, SlurmError, slurmd
from gpufence_hooks.slurm.chain import TAKES_PATTERNS, is_hook, programs_named
from gpufence_hooks.slurm.conf import Conf
from gpufence_hooks.slurm.slurmd import Version

from ...errors import NeedsNvmlError, SchedulerError, UnusableGpuError
from ...findings import Finding, note, some
from ...gpu import Gpu
from ...node import processes
from ...site import Site
from ..installed import why_closed_to_users
from . import gres, integrate, setup, steps
from .jobs import SlurmJobs

_INTEGRATE = "gpufence integrate slurm --write && scontrol reconfigure"
_FIRST_WITH_CGROUP_V2 = (22, 5)
_WITHOUT = {
    "Prolog": "jobs get no lease",
    "Epilog": "a job's end does not wait for its teardown",
    "HealthCheckProgram": "a node that gpufence drains is never resumed",
    "TaskProlog": "jobs get a CUDA_VISIBLE_DEVICES that is wrong inside a fence",
}


def check(site: Site) -> Iterator[Finding]:
    running = slurmd.find(None)
    slurm = running.slurm if running else slurmd.Installation()
    if not running and not Path(slurm.tool("slurmd")).is_absolute():
        return
    site.schedulers.append("Slurm")
    try:
        path, version = slurm.find_conf(), slurm.version()
        conf, cgroup_conf = setup.read_confs(path)
    except SlurmError as error:
        raise SchedulerError(str(error)) from error
    site.seen["Slurm"] = f"{version[0]}.{version[1]:02}, {'' if running else 'not '}running, {path}"
    scope = f"/{cgroup_conf.last('CgroupSlice', 'system.slice')}/{steps.SCOPE}"
    site.job_homes[scope] = "Slurm runs jobs"
    if running and (process := processes.identify(running.pid)):
        site.job_homes[processes.cgroup_path(process)] = "slurmd starts jobs"

    yield from site.hybrid_cgroups("Slurm")
    yield from _job_cgroups(conf, cgroup_conf, version)
    needs_numbering = not setup.constrains_devices(conf, cgroup_conf)
    has_pyxis = integrate.loads_pyxis(path.parent / conf.last("PlugStackConfig", "plugstack.conf"))
    for key in HOOKS:
        yield from _hook(site, conf, key, version, needs_numbering, has_pyxis)
    yield from _site_scripts(conf, version)
    yield from _health_check(conf)
    yield from _gres_conf(conf, path.with_name("gres.conf"))
    if running and site.hierarchy and site.gpus and site.is_root:
        yield from _device_list(site, SlurmJobs(site.hierarchy, may_save=False))


def _job_cgroups(conf: Conf, cgroup_conf: Conf, version: Version) -> Iterator[Finding]:
    if version < _FIRST_WITH_CGROUP_V2 or "v1" in cgroup_conf.last("CgroupPlugin"):
        fix = "CgroupPlugin=cgroup/v2   # in cgroup.conf, with Slurm 22.05 or later"
        yield Finding("no-job-cgroups", "Slurm does not use cgroup v2", fix)
    if flaw := setup.tracking_flaw_in(conf):
        yield Finding("no-job-cgroups", flaw, "ProctrackType=proctrack/cgroup")
    if not setup.contains_jobs(conf):
        fix = f"PrologFlags={','.join(integrate.prolog_flags(conf))}"
        yield Finding("no-contain", setup.flaw_in(conf) or "", fix)
    if conf.last("SlurmdUser", "root") not in ("root", "0"):
        message = "slurmd does not run as root, so the daemon refuses its hooks"
        yield Finding("not-root", message, "SlurmdUser=root")
    if version == (24, 11) and "runinjob" in map(str.lower, conf.words("PrologFlags")):
        fix = _without_run_in_job(conf)
        yield note("scheduler-bug", "RunInJob crashes slurmstepd in Slurm 24.11.5", fix)


def _hook(
    site: Site, conf: Conf, key: str, version: Version, needs_numbering: bool, has_pyxis: bool
) -> Iterator[Finding]:
    programs = setup.programs_for(conf, key, version)
    ours = [Path(each) for each in programs if is_hook(each, key)]
    site.has_hooks |= bool(ours) and key == "Prolog"
    if key == "TaskProlog" and has_pyxis:
        if ours:
            message = "pyxis runs TaskProlog inside containers, where gpufence's does not exist"
            yield Finding("unreachable-hook", message, _INTEGRATE)
        if needs_numbering:
            yield Finding("no-hook", _WITHOUT[key], "ConstrainDevices=yes   # in cgroup.conf")
        return
    if not ours and (key != "TaskProlog" or needs_numbering):
        yield Finding("no-hook", f"{key} is not gpufence's, so {_WITHOUT[key]}", _INTEGRATE)
    if len(ours) > 1:
        yield Finding("hook-twice", f"gpufence's {key} runs {len(ours)} times", f"keep one {key}=")
    for hook in ours[:1]:
        problem = None if hook.exists() else "it is gone"
        if problem := problem or (why_closed_to_users(hook) if key == "TaskProlog" else None):
            fix = f"install gpufence under /opt or /usr; then: {_INTEGRATE}"
            yield Finding("unreachable-hook", f"Slurm cannot run {hook}: {problem}", fix)
        elif key in ("Prolog", "Epilog") and not hook.resolve().with_name(FULL_HOOK).exists():
            message = f"{hook} is a copy, and cannot run {FULL_HOOK}, which must lie beside it"
            yield Finding("unreachable-hook", message, "replace it with a symbolic link")
        if Path(programs[0]) != hook:
            message = f"{programs[0]} runs before gpufence's {key}, which is skipped if that fails"
            yield note(
                "hook-order", message, f"move {key}={hook} first; a directory runs in reverse"
            )


def _site_scripts(conf: Conf, version: Version) -> Iterator[Finding]:
    chained = {key: programs_named(conf, key, conf.chained(key)) for key in HOOKS}
    for key, programs in chained.items():
        if gone := [each for each in programs if not Path(each).exists() and not conf.copy_of(key)]:
            message = f"gpufence's {key} chains {gone[0]}, which is gone"
            yield Finding("unreachable-hook", message, f"mend your own {key}=; then: {_INTEGRATE}")
    if "runinjob" in map(str.lower, conf.words("PrologFlags")):
        theirs = [
            program
            for key in TAKES_PATTERNS
            for program in (*setup.programs_for(conf, key, version), *chained[key])
            if not is_hook(program, key)
        ]
        if theirs:
            message = (
                f"with RunInJob, {some(list(dict.fromkeys(theirs)))} runs inside the job's lease: "
                "even as root it can open only that job's GPUs"
            )
            yield note("confined-prolog", message, _without_run_in_job(conf))


def _without_run_in_job(conf: Conf) -> str:
    rest = [
        each for each in conf.words("PrologFlags") if each.lower() not in ("runinjob", "contain")
    ]
    return f"PrologFlags={','.join([*rest, 'Contain'])}"


def _health_check(conf: Conf) -> Iterator[Finding]:
    if not is_hook(conf.last("HealthCheckProgram"), "HealthCheckProgram"):
        return
    if not integrate.health_interval(conf):
        message = f"the health check never runs, so {_WITHOUT['HealthCheckProgram']}"
        yield Finding("no-health-check", message, "HealthCheckInterval=90")
    if flaw := integrate.health_states_flaw_in(conf):
        yield Finding("no-health-check", flaw, "HealthCheckNodeState=ANY")


def _gres_conf(conf: Conf, path: Path) -> Iterator[Finding]:
    if any(re.search(r"\bgpu:[^,]*no_consume", each) for each in conf.all("Gres")):
        message = (
            "a GPU that is no_consume goes to several jobs at once, and only the first gets a lease"
        )
        yield Finding("no-gpu-ids", message, "take no_consume out of the node's Gres=")
    text = re.sub("#.*", "", path.read_text(errors="replace")) if path.exists() else ""
    if re.search(r"^(?=.*\bName=shard\b).*\bFile=", text, re.I | re.M):
        yield note(
            "shards-on-some",
            "with shards on only some GPUs, Slurm can give a shard's job another GPU",
            "Name=shard Count=N   # in gres.conf, with no File=",
        )


def _device_list(site: Site, slurm: SlurmJobs) -> Iterator[Finding]:
    restart = "mend gres.conf until slurmd -G lists this node's GPUs; then restart slurmd"

    async def read() -> list[gres.DeviceList]:
        return [(await slurm.setup(node)).devices for node in await slurm.nodes()]

    try:
        lists = asyncio.run(read())
    except SchedulerError as error:
        fix = "scontrol reconfigure" if "scontrol reconfigure" in str(error) else restart
        yield Finding("unknown-gpu", str(error), fix)
        return
    offered: list[Gpu] = []
    for devices, place in ((each, place) for each in lists for place in each.places()):
        try:
            offered += filter(None, [gres.resolve(place, devices, site.gpus)])
        except UnusableGpuError as error:
            yield Finding("unknown-gpu", str(error), restart, isinstance(error, NeedsNvmlError))
    if rest := [str(g) for g in site.gpus if not g.mig and not any(map(g.overlaps, offered))]:
        yield note("not-offered", f"Slurm does not offer {some(rest)}, so no job can open it")
