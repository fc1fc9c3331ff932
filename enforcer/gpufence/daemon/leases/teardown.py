"""Clears each ended lease: kill, wait, scan. Revoking is not enough: a descriptor survives it."""

import asyncio
import contextlib
import functools
import logging

from ...background import in_background
from ...errors import GpufenceError, describe
from ...ledger import rights
from ...model import Holder, Lease, ProcessId, Quarantine, State
from ...timeouts import Backoff, now, wait_for
from ..audit.log import AuditLog
from .doubts import Doubts
from .holders import HolderScans
from .patience import Patience
from .processes import JobProcesses
from .state import LeaseState

_RETRY_SECONDS = 5
_GAUGE_SECONDS = 5
_FIRST_RESCAN_SECONDS, _LONGEST_RESCAN_SECONDS = 0.1, 5

log = logging.getLogger(__name__)


class Teardowns:
    """Runs each teardown by itself, so that a slow one holds up no other."""

    def __init__(
        self,
        state: LeaseState,
        processes: JobProcesses,
        scans: HolderScans,
        doubts: Doubts,
        audit_log: AuditLog,
    ) -> None:
        self._state = state
        self._ledger = state.ledger
        self._processes = processes
        self._scans = scans
        self._doubts = doubts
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
            holders, doubts = await self._kill_and_scan(lease)
        except Exception as error:  # even after a bug, its GPUs must not hang unexplained
            reason = f"the teardown of {lease} failed: {describe(error)}"
            log.error("%s", reason, exc_info=not isinstance(error, GpufenceError | OSError))
            self._state.doubt(lease.gpus, reason)
            self._announce(lease)
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            self._audit_log.handed_over(lease, now() - self._began_at.pop(lease.name))
            self._state.clear(lease, holders, doubts)
            self._announce(lease)
        del self._outcomes[lease.name]
        self.follow()

    def _announce(self, lease: Lease) -> None:
        found = (each for gpu in lease.gpus for each in self._ledger.quarantines_of(gpu))
        self._outcomes[lease.name].set_result([each for each in found if not each.by_admin])

    async def _kill_and_scan(self, lease: Lease) -> tuple[list[Holder], list[Quarantine]]:
        """Returns the holders at the end, the job's and everyone else's, and the doubts left."""
        if lease.killed is None:
            kill = await self._processes.kill(lease, functools.partial(self._state.kills, lease))
            lease = self._state.record_kill(lease, kill.dying)
            if kill.victims:
                self._audit_log.killed(lease, kill.victims, kill.names, kill.is_real)

        patience = Patience(self._state.config)
        pauses = Backoff(_FIRST_RESCAN_SECONDS, _LONGEST_RESCAN_SECONDS)
        dying = set(lease.killed or ())
        while True:
            await self._until_gone(lease, dying, patience)
            if not lease.gpus:
                return [], []
            evidence = await self._scans.scan()
            lease = self._ledger.get(lease.name) or lease  # its GPUs may have been renumbered
            holders = self._scans.holders
            own = (each for gpu in lease.gpus for each in rights.remaining(lease, gpu, holders))
            dying = {holder.process for holder in own if holder.dying}
            if dying and patience.seconds_left:
                continue
            doubts = await self._doubts.about(lease.gpus, evidence)
            patience.note({gpu.key: doubt.kept_bytes for gpu, doubt in doubts.items()})
            if not (any(doubt.may_pass for doubt in doubts.values()) and patience.seconds_left):
                lasting = [each.quarantine for each in doubts.values() if each.quarantine]
                return self._scans.holders, lasting if self._state.enforcing else []
            await asyncio.sleep(min(pauses.next_seconds(), patience.seconds_left))

    async def _until_gone(self, lease: Lease, dying: set[ProcessId], patience: Patience) -> None:
        while patience.seconds_left:
            with contextlib.suppress(asyncio.TimeoutError):
                seconds = min(patience.seconds_left, _GAUGE_SECONDS)
                await wait_for(self._processes.until_gone(lease, dying), seconds)
                return
            patience.note(await self._processes.memory_of(lease))
