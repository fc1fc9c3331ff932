"""The checks that a cgroup passes before it joins a lease, whether as its first or a later one."""

import contextlib
from collections.abc import Iterable, Mapping

from ...background import in_thread
from ...errors import RefusedError
from ...fence import MAX_LEASE_DEPTH
from ...model import Cgroup, Lease, ProcessId, Quarantine
from ...node import processes
from ...node.cgroups import Hierarchy
from ...node.members import find_stranger, members
from ...schedulers.api import Jobs
from .processes import JobProcesses


class Admission:
    """Looks at who is in a cgroup, in a thread unless it is empty. A check raises RefusedError."""

    def __init__(
        self, hierarchy: Hierarchy, schedulers: Mapping[str, Jobs], job_processes: JobProcesses
    ) -> None:
        self._hierarchy = hierarchy
        self._schedulers = schedulers
        self._processes = job_processes

    async def first_check(self, lease: Lease, cgroup: Cgroup) -> None:
        """Refuses an unfit cgroup, such as a daemon's: the end of the lease would kill it."""
        if cgroup.path == "/":
            problem = "it is the root, and holds the daemons"
        elif cgroup.path.count("/") > MAX_LEASE_DEPTH:
            problem = f"it lies more than {MAX_LEASE_DEPTH} levels deep"
        elif self._hierarchy.read(cgroup, "cgroup.type").strip() == "threaded":
            problem = "it is threaded, so it holds only parts of processes"
        elif self._hierarchy.is_populated(cgroup) and (
            daemon := await in_thread(self._find_daemon, lease, cgroup)
        ):
            problem = f"it holds a daemon, {daemon}"
        else:
            return
        raise RefusedError(f"cannot lease cgroup {cgroup.path}: {problem}")

    async def last_check(
        self,
        lease: Lease,
        cgroup: Cgroup,
        quarantines: Iterable[Quarantine],
        refuses_strangers: bool,
        has_begun: bool,
    ) -> tuple[ProcessId, ...]:
        """Comes just before the grant. Returns the lease's leftovers, with this cgroup's added."""
        stuck = (holder for each in quarantines for holder in each.holders if holder.dying)
        leftovers = {*lease.leftovers, *(h.process for h in stuck if cgroup.contains(h.cgroup))}

        def look() -> Iterable[ProcessId]:
            if refuses_strangers:
                self._refuse_strangers(lease, cgroup, has_begun)
            return list(filter(processes.is_dying, members(self._hierarchy, cgroup)))

        if self._hierarchy.is_populated(cgroup):
            leftovers.update(await in_thread(look))
        if not self._hierarchy.exists(cgroup):
            raise RefusedError(f"cgroup {cgroup.path} is gone")
        return tuple(sorted(leftovers))

    def _find_daemon(self, lease: Lease, cgroup: Cgroup) -> str | None:
        """Passes over the scheduler's own helpers, and a fork that has yet to become the job."""
        jobs = self._schedulers.get(lease.origin)
        for process in members(self._hierarchy, cgroup):
            daemon = self._processes.find_daemon([process])
            if daemon and not (jobs and (jobs.is_own(process) or _is_owned(process, lease, jobs))):
                return daemon
        return None

    def _refuse_strangers(self, lease: Lease, cgroup: Cgroup, has_begun: bool) -> None:
        jobs, owner = self._schedulers.get(lease.origin), lease.owner
        opens_gpus = bool(lease.gpus) or not lease.enforced
        if not (jobs and owner and opens_gpus):
            return

        def belongs(process: ProcessId) -> bool:
            if _is_owned(process, lease, jobs):
                return True
            # A running job can have orphans, which no longer descend from its owner.
            with contextlib.suppress(ProcessLookupError):
                is_its_users = has_begun and processes.credentials(process).uids[0] == lease.uid
                return is_its_users and process.started >= owner.started
            return True

        if who := find_stranger(self._hierarchy, cgroup, belongs):
            raise RefusedError(
                f"{who}, which is no part of {lease}, is in its cgroup {cgroup.path} and "
                "would get its GPUs"
            )


def _is_owned(process: ProcessId, lease: Lease, jobs: Jobs) -> bool:
    return lease.owner is not None and jobs.owner_of(process) == lease.owner
