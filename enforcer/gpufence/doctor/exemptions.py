"""Who is exempt and should not be, and who is not and would lose a GPU."""

import asyncio
import contextlib
import re
import stat
import time
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from .. import schedulers, store, trail
from ..config import Config
from ..findings import Finding, note, some
from ..ledger import Ledger
from ..model import Cgroup, ProcessId, is_within
from ..node import exemptions, processes
from ..node.cgroups import Hierarchy
from ..scan.child import scan_once
from ..site import Site
from ..trail import reader
from ..verify import files_of

_LOGINS = "/user.slice"
_FIRST_PERSON, _NOBODY = 1000, 65534
_DYNAMIC_USERS = range(61184, 65520)  # systemd's
_RECENT_SECONDS = 7 * 86400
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
            yield from _losers(site, set(uids.values()), exempt, homes)


def _users(site: Site, uids: dict[str, int]) -> Iterator[Finding]:
    names = site.config.exempt_users
    if "root" not in names:
        message = "root is not exempt, so nvidia-smi and the schedulers' discovery see no GPU"
        yield Finding("root-not-exempt", message, site.setting("exempt_users", ["root", *names]))
    for name in names:
        without = site.setting("exempt_users", [each for each in names if each != name])
        if name not in uids and name not in Config.exempt_users:
            yield note("unknown-exemption", f"the exempt user {name} does not exist", without)
        elif name in site.job_users:
            message = f"jobs run as the exempt user {name} ({site.job_users[name]})"
            yield Finding("escapable-exemption", f"{message}, and open every GPU", without)
        elif name not in Config.exempt_users and _is_person(uids[name]):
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
    exempt = "/" + "/".join(PurePosixPath(path).parts[1:])
    others = [each for each in site.config.exempt_cgroups if each != path]
    without = site.setting("exempt_cgroups", others)

    def escapable(why: str, is_note: bool = False) -> Finding:
        message = f"a job can get into the exempt cgroup {path}: {why}"
        return Finding("escapable-exemption", message, without, is_note)

    if home := next((each for each in homes if is_within(each, exempt)), None):
        yield escapable(f"{homes[home]} in {home}")
    elif _is_a_schedulers(path) or any(is_within(path, h) for h in site.job_homes if h != "/"):
        yield escapable("it belongs to the scheduler")
    elif is_within(_LOGINS, exempt) or is_within(exempt, _LOGINS):
        yield escapable("by ssh, cron or systemd-run --user", is_note=not site.schedulers)
    elif not exemptions.existing_cgroups(hierarchy, [path]):
        if exempt not in site.awaited_cgroups:
            yield note("unknown-exemption", f"the exempt cgroup {path} does not exist now", without)
    else:
        status = (hierarchy.directory(path) / "cgroup.procs").stat()
        if status.st_uid or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            yield escapable("it is delegated to a user")


def _is_a_schedulers(cgroup_path: str) -> bool:
    return any(admin.manages(cgroup_path) for admin in schedulers.all_admins())


def _is_person(uid: int) -> bool:
    return uid >= _FIRST_PERSON and uid != _NOBODY and uid not in _DYNAMIC_USERS


class _Loser(NamedTuple):
    uid: int
    cgroup: str
    evidence: str


def _losers(
    site: Site, uids: set[int], cgroups: list[Cgroup], homes: dict[str, str]
) -> Iterator[Finding]:
    found = [*_running_losers(site, uids)]
    running = {_service_of(each.cgroup) for each in found}
    found += (each for each in _recorded_losers(uids) if _service_of(each.cgroup) not in running)
    found = [each for each in found if not any(c.contains(each.cgroup) for c in cgroups)]

    def service(loser: _Loser) -> str | None:
        """The service's cgroup, unless people's code runs there: that would open every GPU."""
        path = None if _is_person(loser.uid) else _service_of(loser.cgroup)
        return None if not path or any(is_within(home, path) for home in homes) else path

    def account(loser: _Loser) -> str | None:
        is_safe = not service(loser) and loser.uid < _FIRST_PERSON
        return processes.user_name(loser.uid) if is_safe else None

    # One line for all of a kind, since a key can stand in the file only once.
    services = dict.fromkeys([*site.config.exempt_cgroups, *filter(None, map(service, found))])
    accounts = dict.fromkeys([*site.config.exempt_users, *filter(None, map(account, found))])
    for loser in found:
        user = processes.user_name(loser.uid)
        if service(loser):
            fix = site.setting("exempt_cgroups", list(services))
        elif account(loser):
            fix = site.setting("exempt_users", list(accounts))
        else:
            fix = f"have {user} run it as a job; if it is a service, give it a system account"
        message = f"{loser.evidence}; {user} is in no job there and is not exempt"
        yield Finding("loses-gpu", message, fix)


def _service_of(cgroup: str) -> str | None:
    found = re.match(r".*?\.service(?=/|$)", cgroup)
    return found[0] if found and not is_within(cgroup, _LOGINS) else None


def _running_losers(site: Site, exempt: set[int]) -> Iterator[_Loser]:
    assert site.hierarchy
    ledger, jobs = store.load_ledger() or Ledger(), schedulers.all_jobs(site.hierarchy).values()
    for process, files in _gpu_users(site).items():
        with contextlib.suppress(OSError):
            uids, path = processes.credentials(process).uids, processes.cgroup_path(process)
            is_job = any(lease.covers(path) for lease in ledger) or _is_a_schedulers(path)
            # Anyone can give a program a service's name.
            if exempt >= {uids[0], uids[3]} or is_job or (not files and _is_person(uids[0])):
                continue
            if not any(each.owner_of(process) for each in jobs):
                does = f"holds {some(files)}" if files else "needs GPUs"
                yield _Loser(uids[0], path, f"{processes.describe(process)} {does}, in {path}")


def _recorded_losers(exempt: set[int]) -> Iterator[_Loser]:
    """Services that open a GPU only now and then, and that audit mode has let through."""
    latest = {}
    for record in reader.read(trail.stamp(time.time() - _RECENT_SECONDS)):
        uid, service = record.get("uid"), _service_of(str(record.get("cgroup")))
        is_audited = record["event"] == "denial" and not (
            record.get("enforced") or record.get("job")
        )
        if is_audited and service and type(uid) is int and not (uid in exempt or _is_person(uid)):
            latest[service] = _Loser(uid, service, f"{service} asked for a GPU in the last week")
    yield from latest.values()


def _gpu_users(site: Site) -> dict[ProcessId, list[str]]:
    """Maps each process that needs a GPU to the device files that it holds."""
    if not site.gpus:
        return {}
    found: dict[ProcessId, list[str]] = {}
    for process in processes.everyone():
        with contextlib.suppress(OSError):
            if processes.command_name(process) in _GPU_SERVICES:
                found[process] = []
    files = files_of(site.gpus)
    for holder in (each for each in asyncio.run(scan_once(site.gpus)) if each.devices):
        found[holder.process] = [file.path for file in files if file.device in holder.devices]
    return found
