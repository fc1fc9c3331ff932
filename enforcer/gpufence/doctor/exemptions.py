"""Who is exempt and should not be, and who is not and would lose a GPU."""

import asyncio
import contextlib
import stat
from collections.abc import Iterator
from pathlib import PurePosixPath

from .. import store
from ..ledger import Ledger
from ..model import Cgroup, ProcessId
from ..node import exemptions, processes
from ..node.cgroups import Hierarchy
from ..node.scans import ScannerChild
from ..schedulers.htcondor import starters
from ..schedulers.slurm import steps
from ..verify import Finding, files_of, note, some
from .site import Site

_LOGINS = "/user.slice"
_FIRST_PERSON, _LAST_PERSON = 1000, 65533
_START_USERS_CODE = ("sshd", "cron", "crond", "atd")
# They need GPUs, and may hold none just now. As /proc/PID/comm has them.
_GPU_SERVICES = (
    *("nvidia-persiste", "nv-hostengine", "dcgm-exporter", "nv-fabricmanage", "nvidia-gridd"),
    *("nvidia-cuda-mps", "nvidia_gpu_expo", "Xorg"),
)


def check(site: Site) -> Iterator[Finding]:
    uids = exemptions.existing_users(site.config.exempt_users)
    cgroups = site.config.exempt_cgroups
    site.seen["exemptions"] = ", ".join([*uids, *cgroups]) or "none"
    yield from _users(site, uids)
    if site.hierarchy:
        homes = site.job_homes | dict(_homes_of_logins())
        for path in cgroups:
            yield from _cgroup(site, site.hierarchy, path, homes)
        if site.is_root:
            exempt = exemptions.existing_cgroups(site.hierarchy, cgroups)
            yield from _losers(site, set(uids.values()), exempt)


def _users(site: Site, uids: dict[str, int]) -> Iterator[Finding]:
    names = site.config.exempt_users
    if "root" not in names:
        message = "root is not exempt, so nvidia-smi and the schedulers' discovery see no GPU"
        yield Finding("root-not-exempt", message, site.setting("exempt_users", ["root", *names]))
    for name in names:
        without = site.setting("exempt_users", [each for each in names if each != name])
        if name not in uids and name not in type(site.config).exempt_users:
            yield note("unknown-exemption", f"the exempt user {name} does not exist", without)
        elif name in site.job_users:
            message = f"jobs run as the exempt user {name} ({site.job_users[name]})"
            yield Finding("escapable-exemption", f"{message}, and open every GPU", without)
        elif (
            name not in type(site.config).exempt_users
            and _FIRST_PERSON <= uids[name] <= _LAST_PERSON
        ):
            message = f"{name} is exempt, so a job of theirs that asks for no GPU opens every one"
            yield Finding("escapable-exemption", message, without, is_note=not site.schedulers)


def _homes_of_logins() -> Iterator[tuple[str, str]]:
    for process in processes.everyone():
        program = processes.root_program(process)
        if program and program.name in _START_USERS_CODE:
            with contextlib.suppress(OSError):
                yield processes.cgroup_path(process), f"{program.name} starts users' code"


def _cgroup(
    site: Site, hierarchy: Hierarchy, path: str, homes: dict[str, str]
) -> Iterator[Finding]:
    exempt = Cgroup(0, "/" + "/".join(PurePosixPath(path).parts[1:]))
    others = [each for each in site.config.exempt_cgroups if each != path]
    without = site.setting("exempt_cgroups", others)

    def escapable(why: str, is_note: bool = False) -> Finding:
        message = f"a job can get into the exempt cgroup {path}: {why}"
        return Finding("escapable-exemption", message, without, is_note)

    if home := next(filter(exempt.contains, homes), None):
        yield escapable(f"{homes[home]} in {home}")
    elif steps.SCOPE in path or any(
        Cgroup(0, h).contains(path) for h in site.job_homes if h != "/"
    ):
        yield escapable("it belongs to the scheduler")
    elif exempt.contains(_LOGINS) or Cgroup(0, _LOGINS).contains(exempt.path):
        yield escapable("by ssh, cron or systemd-run --user", is_note=not site.schedulers)
    elif not exemptions.existing_cgroups(hierarchy, [path]):
        if exempt.path != site.docker_cgroup:  # the first container makes it
            yield note("unknown-exemption", f"the exempt cgroup {path} does not exist now", without)
    else:
        status = (hierarchy.directory(path) / "cgroup.procs").stat()
        if status.st_uid or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            yield escapable("it is delegated to a user")


def _losers(site: Site, uids: set[int], cgroups: list[Cgroup]) -> Iterator[Finding]:
    ledger = store.load_ledger() or Ledger()
    for process, files in _outside_users(site).items():
        with contextlib.suppress(OSError):
            own, path = processes.credentials(process).uids, processes.cgroup_path(process)
            if uids >= {own[0], own[3]} or any(each.contains(path) for each in cgroups):
                continue
            is_job = any(lease.covers(path) for lease in ledger) or steps.SCOPE in path
            if not is_job and not starters.starter_above(process):
                yield _loser(site, process, path, processes.user_name(own[0]), files)


def _outside_users(site: Site) -> dict[ProcessId, list[str]]:
    async def scan() -> dict[ProcessId, list[str]]:
        scanner, files = ScannerChild(), files_of(site.gpus)
        try:
            holders = [each for each in await scanner.scan(site.gpus) if each.devices]
        finally:
            await scanner.stop()
        return {
            h.process: [file.path for file in files if file.device in h.devices] for h in holders
        }

    found: dict[ProcessId, list[str]] = {}
    for process in processes.everyone() if site.gpus else ():
        with contextlib.suppress(OSError):
            if processes.command_name(process) in _GPU_SERVICES:
                found[process] = []
    return found | asyncio.run(scan()) if site.gpus else {}


def _loser(site: Site, process: ProcessId, path: str, user: str, files: list[str]) -> Finding:
    who = f"{processes.describe(process)} of {user}, in cgroup {path},"
    does = f"holds {some(files)}" if files else "needs GPUs"
    message = f"{who} {does}, is in no job and is not exempt: under enforcement it opens no GPU"
    if any("/dev/dri/card" not in each for each in files):
        message += ", and what it holds is quarantined"
    parts = PurePosixPath(path).parts[1:]
    unit = next((at for at, name in enumerate(parts) if name.endswith(".service")), None)
    if unit is not None and not Cgroup(0, _LOGINS).contains(path):
        fix = site.exempting_cgroup("/" + "/".join(parts[: unit + 1]))
    elif processes.credentials(process).uids[0] < _FIRST_PERSON:
        fix = site.setting("exempt_users", [*site.config.exempt_users, user])
    else:
        fix = f"have {user} end pid {process.pid}, and run it as a job"
    return Finding("loses-gpu", message, fix)
