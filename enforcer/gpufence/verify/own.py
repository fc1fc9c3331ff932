"""`verify` for a user: of their own job, with no more privilege than the job has."""

import errno
import os

from .. import client, protocol
from ..errors import DaemonDownError, NodeError
from ..fence.rules import Rule
from ..findings import Finding, note, some
from ..model import ProcessId, is_within
from ..node import probe, processes
from ..protocol import Reply
from . import asked, files_of, may_be_narrowed, near_misses, no_guard, read_gpus
from .report import Cell, Report, Row, explain

_FROM_OUTSIDE = "only root can probe from outside the job"


def verify_own(pid: int | None, name: str | None) -> Report:
    """Checks one of the user's processes or jobs, or with neither, the caller."""
    me, process = (processes.identify(each) for each in (os.getpid(), pid or os.getpid()))
    if me is None or process is None:
        raise NodeError(f"there is no process {pid}")
    if processes.credentials(process).uids[0] != os.getuid():
        raise NodeError(f"only root can verify pid {pid}, which is another user's")
    report = Report()
    try:
        grants = client.ask(protocol.OwnGrants(), client.CHECK_SECONDS)
    except DaemonDownError as error:
        if name or processes.cgroup_path(process) != processes.cgroup_path(me):
            raise
        report.unchecked.append(f"only root can read the leases while {error}")
        grants = None
    leases = grants["leases"] if grants else []
    if name:
        waiting, refused = asked.waiting_and_refused()
        lease = asked.one_of(name, [(each["name"], each, each) for each in (*waiting, *leases)])
        lease = lease or asked.one_of(name, [(e["name"], e, e) for e in reversed(refused)])
        if lease is None:
            raise NodeError(f"you have no lease named {name!r} here; root can verify any job")
        if lease not in leases:
            return asked.without_lease(lease)
        name = lease["name"]
    else:
        lease = next((each for each in leases if _is_inside(process, each)), None)
    is_alike = processes.cgroup_path(process) == processes.cgroup_path(me)
    can_probe = _is_inside(me, lease) if lease and name else is_alike
    if not (can_probe or lease):
        raise NodeError(f"only root can verify pid {pid}, which is in no lease and another cgroup")

    title = f"job {name}" if name else processes.describe(process)
    cells = _cells(grants, lease, can_probe)
    path = lease["cgroups"][0] if lease and name else processes.cgroup_path(process)
    user, own = processes.user_name(os.getuid()), lease["name"] if lease else None
    why = None if can_probe else _FROM_OUTSIDE
    report.rows = [Row(title, own, user, path, own, cells, why, lease or {})]
    report.found = _findings(title, grants, lease, cells, path) if grants else []
    report.found += near_misses.find(name) if name else ()
    return report


def _is_inside(process: ProcessId, lease: Reply) -> bool:
    path = processes.cgroup_path(process)
    return any(is_within(path, each) for each in lease["cgroups"])


def _cells(grants: Reply | None, lease: Reply | None, can_probe: bool) -> list[Cell]:
    files = files_of(read_gpus())
    outcomes = probe.own_access([file.path for file in files]) if can_probe else {}
    cells = []
    for file, gpu in files.items():
        outcome = outcomes.get(file.path)
        named = lease["rules"].get(file.path) if lease else None
        if grants and (named or not grants["armed"]):
            can_open, reason = explain(outcome, named and Rule[named], grants["mode"] != "enforce")
        elif outcome in (0, errno.EPERM):
            can_open, reason = not outcome, "no lease" if grants and outcome else "root can say why"
        else:
            can_open, reason = explain(outcome, Rule.NO_LEASE, is_audit=False)
        leased = lease is not None and file.path in lease["files"]
        cells.append(Cell(gpu, file, None, leased, can_open, reason))
    return cells


def _findings(
    title: str, grants: Reply, lease: Reply | None, cells: list[Cell], cgroup_path: str
) -> list[Finding]:
    found = [] if grants["armed"] else [no_guard()]
    for cell in cells:
        is_needed = cell.leased and cell.stands_for_gpu and not cell.gpu.mig
        if is_needed and not cell.can_open:
            message = f"{title} cannot open {cell.file.path}, which it leases: {cell.reason}"
            found.append(Finding("leased-but-denied", message, None, may_be_narrowed(cgroup_path)))
    beyond = [each.file.path for each in cells if each.can_open and not each.leased]
    if beyond and grants["armed"]:
        message = f"{title} can open {some(beyond)} without a lease"
        # Outside a lease that can be an exemption, which a user may not read.
        kind = Finding if lease or grants["mode"] != "enforce" else note
        found.append(kind("open-without-lease", message))
    for gpu in lease["held_by_others"] if lease else ():
        message = f"a process outside {title} holds its {gpu}; root can name it"
        found.append(Finding("holder-without-lease", message))
    return found
