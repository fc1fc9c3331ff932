"""Clears each ended lease: kill, wait, scan. Revoking is not enough: a descriptor survives it."""

import asyncio
import contextlib
import functools
import logging

from ...background import in_background
from ...config import Config
from ...errors import GpufenceError, describe
from ...ledger import rights
from ...model import Holder, Lease, Quarantine, State
from ...node.scans import SCAN_SECONDS
from ...timeouts import now, wait_for
from ..audit.log import AuditLog
from .holders import HolderScans
from .processes import JobProcesses
from .state import LeaseState

# With kill_seconds = 0, a process that dies at once must not pass for unkillable.
_LEAST_KILL_SECONDS = 0.2
_RETRY_SECONDS = 5

log = logging.getLogger(__name__)


def longest_seconds(config: Config) -> float:
    """The longest that a teardown takes."""
    return _kill_seconds(config) + 2 * SCAN_SECONDS  # it may queue behind a scan


def _kill_seconds(config: Config) -> float:
    return max(config.kill_seconds, _LEAST_KILL_SECONDS)


class Teardowns:
    """Runs each teardown by itself, so that a slow one holds up no other."""

    def __init__(
        self, state: LeaseState, processes: JobProcesses, scans: HolderScans, audit_log: AuditLog
    ) -> None:
        self._state = state
        self._ledger = state.ledger
        self._processes = processes
        self._scans = scans
        self._audit_log = audit_log
        self._began_at: dict[str, float] = {}
        self._outcomes: dict[str, asyncio.Future[list[Quarantine]]] = {}

    async def release(self, lease: Lease) -> list[Quarantine]:
        """Returns after teardown, with the quarantines that holders put its GPUs in."""
        self._state.end(lease, "released")
        return await asyncio.shield(self._outcomes[lease.name])

    def follow(self) -> None:
        """Starts a teardown for each ended lease that has none."""
        for lease in self._ledger:
            if lease.state is State.CLEARING and lease.name not in self._outcomes:
                self._outcomes[lease.name] = asyncio.get_running_loop().create_future()
                in_background(self._tear_down(lease))

    async def _tear_down(self, lease: Lease) -> None:
        self._began_at.setdefault(lease.name, now())
        try:
            holders = await self._kill_and_scan(lease)
        except Exception as error:  # even after a bug, its GPUs must not hang unexplained
            reason = f"the teardown of {lease} failed: {describe(error)}"
            log.error("%s", reason, exc_info=not isinstance(error, GpufenceError | OSError))
            self._state.doubt(lease.gpus, reason)
            self._announce(lease)
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            self._audit_log.handed_over(lease, now() - self._began_at.pop(lease.name))
            self._state.clear(lease, holders)
            self._announce(lease)
        del self._outcomes[lease.name]
        self.follow()

    def _announce(self, lease: Lease) -> None:
        found = (each for gpu in lease.gpus for each in self._ledger.quarantines_of(gpu))
        self._outcomes[lease.name].set_result([each for each in found if not each.by_admin])

    async def _kill_and_scan(self, lease: Lease) -> list[Holder]:
        """Returns the holders at the end, the job's and everyone else's."""
        if lease.killed is None:
            kill = await self._processes.kill(lease, functools.partial(self._state.kills, lease))
            lease = self._state.record_kill(lease, kill.dying)
            if kill.victims:
                self._audit_log.killed(lease, kill.victims, kill.names, kill.is_real)

        deadline = now() + _kill_seconds(self._state.config)
        dying = set(lease.killed or ())
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await wait_for(self._processes.until_gone(lease, dying), deadline - now())
            holders = await self._scans.scan() if lease.gpus else []
            lease = self._ledger.get(lease.name) or lease  # its GPUs may have been renumbered
            own = (each for gpu in lease.gpus for each in rights.remaining(lease, gpu, holders))
            dying = {holder.process for holder in own if holder.dying}
            if not dying or now() >= deadline:
                return holders
