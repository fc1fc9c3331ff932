"""Who is exempt and should not be."""

import contextlib
import stat
from collections.abc import Iterator
from pathlib import PurePosixPath

from ..config import Config
from ..findings import Finding, note
from ..model import is_within
from ..node import exemptions, processes
from ..node.cgroups import Hierarchy
from ..site import Site
from ..verify.exemptions import exemptible_containers
from . import losers
from .losers import LOGINS, is_a_schedulers, is_person

_START_USERS_CODE = ("sshd", "cron", "crond", "atd")


def check(site: Site) -> Iterator[Finding]:
    uids = exemptions.existing_users(site.config.exempt_users)
    cgroups = site.config.exempt_cgroups
    site.seen["exemptions"] = ", ".join([*uids, *cgroups, *site.config.exempt_containers]) or "none"
    yield from _users(site, uids)
    if site.hierarchy:
        homes = site.job_homes | dict(_homes_of_logins())
        for path in cgroups:
            yield from _cgroup(site, site.hierarchy, path, homes)
        if site.is_root:
            yield from _containers(site, site.hierarchy)
            yield from losers.check(site, site.hierarchy, homes)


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
        elif name not in Config.exempt_users and is_person(uids[name]):
            message = f"{name} is exempt, so a job of theirs that asks for no GPU opens every one"
            yield Finding("escapable-exemption", message, without, is_note=not site.schedulers)


def _containers(site: Site, hierarchy: Hierarchy) -> Iterator[Finding]:
    entries = site.config.exempt_containers
    known = exemptible_containers(hierarchy) if entries else []
    for entry in (each for each in entries if not any(c.is_among([each]) for c in known)):
        without = site.setting("exempt_containers", [each for each in entries if each != entry])
        yield note("unknown-exemption", f"no container matches {entry} now", without)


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
    elif is_a_schedulers(path) or any(is_within(path, h) for h in site.job_homes if h != "/"):
        yield escapable("it belongs to the scheduler")
    elif is_within(LOGINS, exempt) or is_within(exempt, LOGINS):
        yield escapable("by ssh, cron or systemd-run --user", is_note=not site.schedulers)
    elif not exemptions.existing_cgroups(hierarchy, [path]):
        yield note("unknown-exemption", f"the exempt cgroup {path} does not exist now", without)
    else:
        status = (hierarchy.directory(path) / "cgroup.procs").stat()
        if status.st_uid or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            yield escapable("it is delegated to a user")
