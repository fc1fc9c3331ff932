"""Lists, signals and kills the processes of leases. A job decides how many there are."""

import asyncio
import logging
import signal
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from ...background import in_thread
from ...errors import SchedulerError
from ...ledger.waiters import SEND_BACK_SECONDS
from ...model import Cgroup, Lease, ProcessId
from ...node import exits, processes
from ...node.cgroups import Hierarchy
from ...node.members import find_daemon, kill_all, members
from ...schedulers.api import Jobs
from ...timeouts import Backoff, wait_for

_MOST_NAMED = 8
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.001, 0.1

log = logging.getLogger(__name__)


class Kill(NamedTuple):
    """What the end of a lease found, and what is left of it."""

    victims: list[ProcessId]
    names: str
    dying: list[ProcessId]
    is_real: bool  # or else it was only audited


class JobProcesses:
    """The kernel's side of a lease. Each coroutine does its walk in a thread."""

    def __init__(self, hierarchy: Hierarchy, schedulers: Mapping[str, Jobs]) -> None:
        self._hierarchy = hierarchy
        self._schedulers = schedulers
        self._daemons = {name for each in schedulers.values() for name in each.programs}

    def why_finished(self, lease: Lease) -> str | None:
        """An empty cgroup is no end, because a scheduler's job can sit idle between steps.

        If such a job has an owner, a removed cgroup is none either: it can restart in a new one.
        """
        if lease.owner and not processes.is_alive(lease.owner):
            return f"its owner, pid {lease.owner.pid}, exited"
        can_restart = lease.owner and lease.is_scheduled
        return None if can_restart or self.has_cgroup(lease) else "its cgroup was removed"

    def has_cgroup(self, lease: Lease) -> bool:
        return any(map(self._hierarchy.exists, lease.cgroups))

    def is_populated(self, lease: Lease) -> bool:
        return any(map(self._hierarchy.is_populated, lease.cgroups))

    def is_alive(self, process: ProcessId) -> bool:
        return processes.is_alive(process)

    def is_dying(self, process: ProcessId) -> bool:
        return processes.is_dying(process)

    async def first_exit_of(self, watched: Iterable[ProcessId]) -> None:
        await exits.first_exit_of(watched)

    async def all_exits_of(self, watched: Collection[ProcessId]) -> None:
        alive = filter(processes.is_alive, watched)
        while watched and (process := await in_thread(next, alive, None)):
            await exits.exit_of(process)

    async def of_lease(self, lease: Lease) -> list[ProcessId]:
        return await in_thread(self._of_lease, lease) if self.is_populated(lease) else []

    async def send_back(self, lease: Lease) -> bool:
        """Whether the job's scheduler has taken on evicting it, and so will requeue it."""
        jobs = self._schedulers.get(lease.origin)
        try:
            return jobs is not None and await wait_for(jobs.send_back(lease), SEND_BACK_SECONDS)
        except (SchedulerError, asyncio.TimeoutError) as error:
            log.warning("%s may not be requeued: %s", lease, str(error) or "no answer")
            return False

    async def ask_to_exit(self, victims: Iterable[ProcessId]) -> None:
        def send() -> None:
            for process in victims:
                processes.kill(process, signal.SIGTERM)
                processes.kill(process, signal.SIGCONT)  # or a stopped one would never hear it

        await in_thread(send)

    async def kill(self, lease: Lease, may_kill: Callable[[], bool]) -> Kill:
        """Call it once for a lease: later, its cgroups can be the next job's."""
        if lease.origin != "run" and not self.is_populated(lease):
            return Kill([], "", [], may_kill())
        # The daemon's exit waits for it, or a cgroup could be left frozen.
        return await in_thread(self._kill, lease, may_kill, must_finish=True)

    async def until_gone(self, lease: Lease, dying: Collection[ProcessId]) -> None:
        """An exiting task can leave cgroup.procs before the driver has closed its descriptors."""
        await self.all_exits_of(dying)
        pauses = Backoff(_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS)
        while self.is_populated(lease) and await in_thread(self._has_unlisted_tasks, lease):
            await asyncio.sleep(pauses.next_seconds())

    async def memory_of(self, lease: Lease) -> dict[str, int]:
        """Gauges that fall as an exit frees memory. The exiting process itself shows none."""
        return await in_thread(self._memory_of, lease)

    def find_daemon(self, candidates: Iterable[ProcessId]) -> str | None:
        """Names a process that the node cannot do without, if there is one. It can block."""
        return find_daemon(candidates, self._daemons)

    def is_a_schedulers(self, process: ProcessId) -> bool:
        return any(each.is_own(process) for each in self._schedulers.values())

    def _in_cgroup(self, cgroup: Cgroup, lease: Lease) -> list[ProcessId]:
        """Lists this job's processes, leaving out a newer job that reuses the cgroup."""
        present = members(self._hierarchy, cgroup)
        if jobs := self._schedulers.get(lease.origin):
            present = [each for each in present if not jobs.is_own(each)]
            if lease.owner:
                present = [each for each in present if jobs.owner_of(each) in (None, lease.owner)]
        return present

    def _of_lease(self, lease: Lease) -> list[ProcessId]:
        """Leaves out an earlier job's leftovers, and any cgroup in which a daemon lives."""
        leftovers, found = set(lease.leftovers), []
        for cgroup in lease.cgroups:
            present = self._in_cgroup(cgroup, lease)
            found += [] if self.find_daemon(present) else present
        return [each for each in found if each not in leftovers]

    def _kill(self, lease: Lease, may_kill: Callable[[], bool]) -> Kill:
        # Listed for the record, while /proc still has the names. The kill itself goes by cgroup.
        victims = self._of_lease(lease)
        more = f" and {len(victims) - _MOST_NAMED} more" if len(victims) > _MOST_NAMED else ""
        names = ", ".join(map(processes.describe, victims[:_MOST_NAMED])) + more
        jobs, dying, is_real = self._schedulers.get(lease.origin), [], False
        for cgroup in lease.cgroups:
            daemon = self.find_daemon(self._in_cgroup(cgroup, lease))
            if not may_kill():  # asked last, because an admin can disarm during the walks
                break
            is_real = True
            if lease.origin == "run" and not self._hierarchy.is_populated(cgroup):
                self._hierarchy.remove(cgroup)  # or a command that is slow to start would join it
            if daemon:
                log.error("not killing %s: its cgroup %s now holds %s", lease, cgroup.path, daemon)
            else:
                dying += jobs.kill(lease, cgroup) if jobs else kill_all(self._hierarchy, cgroup)
        leftovers = set(lease.leftovers)
        return Kill(victims, names, [each for each in dying if each not in leftovers], is_real)

    def _has_unlisted_tasks(self, lease: Lease) -> bool:
        if any(map(processes.is_alive, lease.leftovers)):
            return False  # they may be the ones, and were not waited for last time either
        populated = filter(self._hierarchy.is_populated, lease.cgroups)
        return any(not self._hierarchy.pids(cgroup) for cgroup in populated)

    def _memory_of(self, lease: Lease) -> dict[str, int]:
        texts = {each.path: self._hierarchy.read(each, "memory.current") for each in lease.cgroups}
        found = {path: int(text) for path, text in texts.items() if text}
        return found or {"the node": processes.node_memory_in_use()}
