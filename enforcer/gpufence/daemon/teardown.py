"""Clears each ended lease: kill, wait, scan. Revoking is not enough: a descriptor survives it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping

from ..config import Config
from ..errors import GpufenceError, describe
from ..ledger import rights
from ..model import Cgroup, Holder, Lease, ProcessId, Quarantine, State
from ..node import processes
from ..node.cgroups import Hierarchy
from ..node.members import find_daemon, kill_all
from ..node.scans import SCAN_SECONDS
from ..schedulers import Scheduler, lease_members, members_in
from ..timeouts import wait_for
from .chronicle import chronicle, name_some
from .events import exit_of, in_background, logging_errors
from .hardware import hardware
from .inspector import Inspector
from .keeper import Keeper

# With kill_seconds = 0, a process that dies at once must not pass for unkillable.
_LEAST_KILL_SECONDS = 0.2
_RETRY_SECONDS = 5

log = logging.getLogger(__name__)


def longest_seconds(config: Config) -> float:
    return _kill_seconds(config) + 2 * SCAN_SECONDS  # it may queue behind a scan


def _kill_seconds(config: Config) -> float:
    return max(config.kill_seconds, _LEAST_KILL_SECONDS)


class Teardowns:
    """Each runs by itself, so a slow one holds up no other."""

    def __init__(
        self,
        hierarchy: Hierarchy,
        keeper: Keeper,
        inspector: Inspector,
        schedulers: Mapping[str, Scheduler],
    ) -> None:
        self._hierarchy = hierarchy
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._inspector = inspector
        self._schedulers = schedulers
        self._began_at: dict[str, float] = {}
        self._outcomes: dict[str, asyncio.Future[list[Quarantine]]] = {}
        keeper.after_each_commit(self._start_those_due)

    async def release(self, lease: Lease) -> list[Quarantine]:
        """Returns after teardown, with the quarantines that holders put its GPUs in."""
        self._keeper.end(lease, "released")
        self._keeper.reconcile()
        self._start_those_due()
        return await asyncio.shield(self._outcomes[lease.name])

    def _start_those_due(self) -> None:
        for lease in self._ledger:
            if lease.state is State.CLEARING and lease.name not in self._outcomes:
                self._outcomes[lease.name] = asyncio.get_running_loop().create_future()
                in_background(self._tear_down(lease))

    async def _tear_down(self, lease: Lease) -> None:
        self._began_at.setdefault(lease.name, time.monotonic())
        try:
            holders = await self._kill_and_scan(lease)
        except Exception as error:  # even after a bug, its GPUs must not hang unexplained
            reason = f"the teardown of {lease} failed: {describe(error)}"
            log.error("%s", reason, exc_info=not isinstance(error, GpufenceError | OSError))
            self._ledger.doubt(lease.gpus, reason)
            self._announce(lease)
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            self._ledger.clear(lease.name, holders, self._keeper.is_exempt, hardware.last_seen)
            chronicle.handed_over(lease, time.monotonic() - self._began_at.pop(lease.name))
            self._announce(lease)
        del self._outcomes[lease.name]
        self._start_those_due()

    def _announce(self, lease: Lease) -> None:
        self._keeper.reconcile()
        found = (each for gpu in lease.gpus for each in self._ledger.quarantines_of(gpu))
        self._outcomes[lease.name].set_result([each for each in found if not each.by_admin])

    async def _kill_and_scan(self, lease: Lease) -> list[Holder]:
        """Returns the holders at the end, the job's and everyone else's."""
        if lease.killed is None:
            # For the record: the kill itself goes by cgroup.
            victims = lease_members(self._hierarchy, lease, self._schedulers.get(lease.origin))
            names, kills = name_some(victims), self._keeper.kills(lease)
            doomed = self._kill(lease) if kills else []
            lease = self._ledger.record_kill(lease.name, doomed)
            if victims:
                chronicle.killed(lease, victims, names, kills)
            if doomed:
                with logging_errors():
                    self._keeper.commit()

        now = asyncio.get_running_loop().time
        deadline = now() + _kill_seconds(self._keeper.config)
        dying = set(lease.killed or ())
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await wait_for(self._until_gone(lease, dying), deadline - now())
            holders = await self._inspector.inspect() if lease.gpus else []
            lease = self._ledger.get(lease.name) or lease  # its GPUs may have been renumbered
            own = (each for gpu in lease.gpus for each in rights.remaining(lease, gpu, holders))
            dying = {holder.process for holder in own if holder.dying}
            if not dying or now() >= deadline:
                return holders

    def _kill(self, lease: Lease) -> list[ProcessId]:
        """Call it once for a lease: later, its cgroups can be the next job's."""
        scheduler = self._schedulers.get(lease.origin)
        doomed = []
        for cgroup in lease.cgroups:
            if lease.origin == "run" and not self._hierarchy.is_populated(cgroup):
                self._hierarchy.remove(cgroup)  # or a command that is slow to start would join it
            if daemon := find_daemon(members_in(self._hierarchy, cgroup, lease, scheduler)):
                log.error("not killing %s: its cgroup %s now holds %s", lease, cgroup.path, daemon)
            elif scheduler:
                doomed += scheduler.kill(lease, cgroup)
            else:
                doomed += kill_all(self._hierarchy, cgroup)
        return [process for process in doomed if process not in lease.leftovers]

    async def _until_gone(self, lease: Lease, dying: set[ProcessId]) -> None:
        for process in dying:
            await exit_of(process)
        if any(map(processes.is_alive, lease.leftovers)):
            return
        pause = 0.001
        while any(map(self._has_unlisted_tasks, lease.cgroups)):
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.1)

    def _has_unlisted_tasks(self, cgroup: Cgroup) -> bool:
        """An exiting task can leave cgroup.procs before the driver has closed its descriptors."""
        return self._hierarchy.is_populated(cgroup) and not self._hierarchy.pids(cgroup)
