"""The checks that a cgroup passes before it joins a lease, whether as its first or a later one."""

import contextlib
from dataclasses import replace

from ..errors import RefusedError
from ..fence import MAX_LEASE_DEPTH
from ..ledger import Ledger
from ..model import Cgroup, Lease, ProcessId
from ..node import processes
from ..node.cgroups import Hierarchy
from ..node.members import find_daemon, find_stranger, members
from ..schedulers import Scheduler


def check_leasable(
    hierarchy: Hierarchy, cgroup: Cgroup, lease: Lease, scheduler: Scheduler | None
) -> None:
    """Whatever is in a leased cgroup is killed when the lease ends, so no daemon may be."""

    def is_of_the_job(process: ProcessId) -> bool:
        """Its scheduler's own helpers count, and so does a fork that has yet to become the job."""
        if scheduler is None:
            return False
        return scheduler.is_own(process) or _has_owner(process, lease, scheduler)

    if cgroup.path == "/":
        problem = "it is the root, and holds the daemons"
    elif cgroup.path.count("/") > MAX_LEASE_DEPTH:
        problem = f"it lies more than {MAX_LEASE_DEPTH} levels deep"
    elif hierarchy.read(cgroup, "cgroup.type").strip() == "threaded":
        problem = "it is threaded, so it holds only parts of processes"
    elif daemon := find_daemon(
        each
        for each in members(hierarchy, cgroup)
        if find_daemon([each]) and not is_of_the_job(each)
    ):
        problem = f"it holds a daemon, {daemon}"
    else:
        return
    raise RefusedError(f"cannot lease cgroup {cgroup.path}: {problem}")


def admit(
    hierarchy: Hierarchy,
    ledger: Ledger,
    cgroup: Cgroup,
    lease: Lease,
    scheduler: Scheduler | None,
    has_begun: bool,
) -> Lease:
    """The last look before the grant. Returns the lease with the cgroup's leftovers added.

    Pass no scheduler where nothing is enforced: then nobody is refused for a stranger.
    """

    def belongs(process: ProcessId) -> bool:
        assert scheduler and lease.owner
        if _has_owner(process, lease, scheduler):
            return True
        # A job that is already running can have orphans, which no longer descend from its owner.
        with contextlib.suppress(ProcessLookupError):
            is_its_users = has_begun and processes.credentials(process).uids[0] == lease.uid
            return is_its_users and process.started >= lease.owner.started
        return True

    if not hierarchy.exists(cgroup):
        raise RefusedError(f"cgroup {cgroup.path} is gone")
    opens_gpus = bool(lease.gpus) or not lease.enforced
    if (
        scheduler
        and lease.owner
        and opens_gpus
        and (who := find_stranger(hierarchy, cgroup, belongs))
    ):
        raise RefusedError(
            f"{who}, which is no part of {lease}, is in its cgroup {cgroup.path} and "
            "would get its GPUs"
        )
    leftovers = {*lease.leftovers, *filter(processes.is_dying, members(hierarchy, cgroup))}
    stuck = (holder for each in ledger.quarantines for holder in each.holders)
    leftovers.update(h.process for h in stuck if h.dying and cgroup.contains(h.cgroup))
    return replace(lease, leftovers=tuple(sorted(leftovers)))


def _has_owner(process: ProcessId, lease: Lease, scheduler: Scheduler) -> bool:
    return lease.owner is not None and scheduler.owner_of(process) == lease.owner
