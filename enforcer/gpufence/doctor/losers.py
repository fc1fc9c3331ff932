"""Who needs a GPU outside any job, is not exempt, and so would lose it."""

import asyncio
import contextlib
import os
import pwd
import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import schedulers, store, trail
from ..fence.rules import Exemptions
from ..findings import Finding, some
from ..ledger import Ledger
from ..model import ProcessId, is_within
from ..node import containers, processes
from ..node.cgroups import Hierarchy
from ..node.engines import Container
from ..scan.child import scan_once
from ..site import Site
from ..trail import reader
from ..verify import files_of
from ..verify.exemptions import as_configured, exemptible_containers, opener

LOGINS = "/user.slice"

_FIRST_PERSON, _NOBODY = 1000, 65534
_GREETERS, _DYNAMIC_USERS = range(60578, 60706), range(61184, 65520)  # systemd's
_NO_SHELLS = ("nologin", "false")
_RECENT_SECONDS = 7 * 86400
# They need GPUs, and may hold none just now. As /proc/PID/comm has them.
_GPU_SERVICES = (
    *("nvidia-persiste", "nv-hostengine", "dcgm-exporter", "nv-fabricmanage", "nvidia-gridd"),
    *("nvidia-cuda-mps", "nvidia_gpu_expo", "Xorg"),
)
# They exit when they find no GPU, so only the engine's list shows them.
_GPU_MONITORS = re.compile(r"dcgm|nvidia.gpu.exporter|(amd|rocm)[\w./-]*exporter")
_ONLY_FOR_MONITORS = "# only for a monitor: one that computes needs a job or a grant"


class _Loser(NamedTuple):
    uid: int
    cgroup: str
    evidence: str
    in_container: bool = False
    entry: str | None = None  # what exempts its container
    is_gone: bool = False
    command: str = ""
    user: str = ""  # as it was called then, since a greeter's account comes and goes


def is_a_schedulers(cgroup_path: str) -> bool:
    return any(admin.manages(cgroup_path) for admin in schedulers.all_admins())


def is_person(uid: int) -> bool:
    return uid >= _FIRST_PERSON and not (
        uid == _NOBODY or uid in _GREETERS or uid in _DYNAMIC_USERS
    )


def _can_log_in(uid: int) -> bool:
    """A service's account can have a person's uid, but then has no shell."""
    with contextlib.suppress(KeyError):
        return is_person(uid) and os.path.basename(pwd.getpwuid(uid).pw_shell) not in _NO_SHELLS
    return is_person(uid)


def _is_a_persons(container: _Loser) -> bool:
    return is_person(container.uid) and not _GPU_MONITORS.search(container.entry or "")


def check(site: Site, hierarchy: Hierarchy, homes: dict[str, str]) -> Iterator[Finding]:
    """`homes` are the cgroups in which people's code runs."""
    found = _find(site, hierarchy)

    def cgroup(loser: _Loser) -> str | None:
        """One that outlasts it, unless people's code runs there: that would open every GPU."""
        if loser.entry or (_can_log_in(loser.uid) and not loser.in_container):
            return None
        path = _service_of(loser.cgroup)
        if loser.in_container and not (path or containers.ids_in(loser.cgroup)):
            path = None if is_within(loser.cgroup, LOGINS) else loser.cgroup
        return None if not path or any(is_within(home, path) for home in homes) else path

    def account(loser: _Loser) -> str | None:
        """Not `nobody`, which is many programs' account, and can be that of jobs."""
        name = loser.user or processes.user_name(loser.uid)
        is_own = (loser.uid < _FIRST_PERSON or loser.uid in _GREETERS) and not name.isdecimal()
        is_safe = is_own and name not in site.job_users
        return name if is_safe and not (cgroup(loser) or loser.in_container) else None

    def line(key: str, more: Iterator[str | None]) -> str:
        """One line for all of a kind, since a key can stand in the file only once."""
        values = dict.fromkeys([*getattr(site.config, key), *filter(None, more)])
        return site.setting(key, list(values))

    for loser in found:
        user = loser.user or processes.user_name(loser.uid)
        why = f"{user} is in no job there and is not exempt"
        if loser.in_container:
            why = "it is in no job, and no user's exemption reaches into a container"
        if loser.entry and _is_a_persons(loser):
            if_monitor = f"if it is a monitor, add {loser.entry} to exempt_containers"
            fix = f"run it as a job, or under a grant; {if_monitor}"
        elif loser.entry:
            others = (each for each in found if not (each.is_gone or _is_a_persons(each)))
            fix = line("exempt_containers", (each.entry for each in (*others, loser)))
            fix += "" if _GPU_MONITORS.search(loser.entry) else f"\n{_ONLY_FOR_MONITORS}"
        elif cgroup(loser):
            fix = line("exempt_cgroups", map(cgroup, found))
        elif account(loser):
            fix = line("exempt_users", map(account, found))
        elif loser.in_container and not is_person(loser.uid):
            fix = "start it below a cgroup of its own, and add that to exempt_cgroups"
        elif not _can_log_in(loser.uid):
            unit = re.sub(r"[^\w.-]", "_", loser.command, flags=re.ASCII).strip(".-") or "gpu"
            own = line(
                "exempt_cgroups", iter([*map(cgroup, found), f"/system.slice/{unit}.service"])
            )
            fix = f"{own}\nsystemd-run --unit={unit} --uid={loser.uid} COMMAND   # or a unit file"
        else:
            fix = f"have {user} run it as a job; if it is a service, give it a system account"
        yield Finding("loses-gpu", f"{loser.evidence}; {why}", fix, is_note=loser.is_gone)


def _find(site: Site, hierarchy: Hierarchy) -> list[_Loser]:
    """Lists each service and container once, with the best evidence."""
    exempt, known = as_configured(site.config, hierarchy), exemptible_containers(hierarchy)
    found = [*_running(site, hierarchy, exempt, known)]
    wanting = [each for each in known if each.id not in exempt.container_ids]
    others = [*_recorded(site, exempt, wanting), *_monitors(site, hierarchy, wanting)]
    seen = {each.entry or _service_of(each.cgroup) or each.uid for each in found}
    for loser in others:
        if (key := loser.entry or _service_of(loser.cgroup) or loser.uid) not in seen:
            found.append(loser)
            seen.add(key)
    return found


def _service_of(cgroup: str) -> str | None:
    found = re.match(r".*?\.service(?=/|$)", cgroup)
    return found[0] if found and not is_within(cgroup, LOGINS) else None


def _running(
    site: Site, hierarchy: Hierarchy, exempt: Exemptions, known: Sequence[Container]
) -> Iterator[_Loser]:
    ledger, jobs = store.load_ledger() or Ledger(), schedulers.all_jobs(hierarchy).values()
    of_jobs = [job.cgroup for each in jobs for job in each.running() if job.uid]  # containers
    for process, files in _gpu_users(site).items():
        with contextlib.suppress(OSError):
            uids, path = processes.credentials(process).uids[::3], processes.cgroup_path(process)
            in_container = containers.is_inside(process, path)
            is_exempt = exempt.rule(opener(hierarchy, path, uids, in_container)).is_exemption
            is_job = any(lease.covers(path) for lease in ledger) or is_a_schedulers(path)
            is_job |= any(cgroup.contains(path) for cgroup in of_jobs)
            # Anyone can give a program a service's name.
            if is_exempt or is_job or (not files and is_person(uids[0])):
                continue
            if not any(each.owner_of(process) for each in jobs):
                ids = containers.genuine_ids_in(hierarchy, path)
                own = next((each for each in known if each.id in ids), None)
                does = f"holds {some(files)}" if files else "needs GPUs"
                where = f"container {own.name}" if own else path
                evidence = f"{processes.describe(process)} {does}, in {where}"
                entry, name = own and own.entry, processes.command_name(process)
                yield _Loser(uids[0], path, evidence, in_container, entry, command=name)


def _recorded(site: Site, exempt: Exemptions, wanting: Sequence[Container]) -> Iterator[_Loser]:
    """Those that open a GPU only now and then: services in audit mode, and containers."""
    latest = {}
    for record in reader.read(trail.stamp(time.time() - _RECENT_SECONDS)):
        uid, path, entry = record.get("uid"), str(record.get("cgroup")), record.get("container")
        if record["event"] != "denial" or record.get("job") or type(uid) is not int:
            continue
        if any(is_within(path, each.rstrip("/")) for each in site.config.exempt_cgroups):
            continue
        service = _service_of(path)
        if isinstance(entry, str):
            is_exempt = uid in exempt.uids and not exempt.stop_at_containers
            if not is_exempt and any(each.entry == entry for each in wanting):
                evidence = f"container {entry} asked for a GPU in the last week"
                is_gone = not (site.hierarchy and site.hierarchy.directory(path).exists())
                latest[entry] = _Loser(uid, path, evidence, True, entry, is_gone)
        elif record.get("enforced") or uid in exempt.uids:
            continue
        elif uid in _GREETERS or (uid < _FIRST_PERSON and is_within(path, LOGINS)):
            # A display manager's greeter ends at each login.
            if (user := str(record.get("user", uid))) not in site.config.exempt_users:
                evidence = f"{user} asked for a GPU in the last week"
                latest[user] = _Loser(uid, path, evidence, user=user)
        elif service and not _can_log_in(uid):
            latest[service] = _Loser(uid, service, f"{service} asked for a GPU in the last week")
    yield from latest.values()


def _monitors(site: Site, hierarchy: Hierarchy, wanting: Sequence[Container]) -> Iterator[_Loser]:
    for each in wanting if site.gpus and not site.config.exempt_users_in_containers else ():
        if _GPU_MONITORS.search(f"{each.name} {each.image}"):
            cgroup = containers.find_cgroup(hierarchy, each.id)
            if not (cgroup and any(is_within(cgroup.path, p) for p in site.config.exempt_cgroups)):
                evidence = f"container {each.name} looks like a monitor of GPUs"
                yield _Loser(0, "/", evidence, True, each.entry, is_gone=cgroup is None)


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
