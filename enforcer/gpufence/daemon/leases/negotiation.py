"""Leases a scheduler's job its GPUs, which the scheduler hands out before the last job is gone."""

import asyncio
import logging
from collections.abc import Mapping, Sequence

from ...errors import JobEndedError, SchedulerError
from ...ledger.obstacles import BlockedError, Obstacle
from ...ledger.waiters import Waiter
from ...model import Identity, Lease, ProcessId
from ...schedulers.api import JobState, Verdict
from ...timeouts import now
from .adoption import Adoption
from .processes import JobProcesses
from .queue import LeaseQueue
from .state import LeaseState

_POLL_SECONDS = 1
_LEAST_PATIENCE_SECONDS = 15  # a scheduler may notice a conflict only at its next poll
_LONGEST_WAIT_SECONDS = 3600
_KILL_SECONDS = 10
_OWN_KILL_SECONDS = 1  # a scheduler that kills a job itself is sure to requeue it

log = logging.getLogger(__name__)


class Negotiator:
    """While a job waits, asks its scheduler about the holders, and evicts those that must go."""

    def __init__(
        self, state: LeaseState, queue: LeaseQueue, processes: JobProcesses, adoption: Adoption
    ) -> None:
        self._state = state
        self._ledger = state.ledger
        self._queue = queue
        self._processes = processes
        self._adoption = adoption

    @property
    def _grace(self) -> float:
        return self._state.config.grace_seconds

    @property
    def _patience(self) -> float:
        """For a holder that still has its lease. A teardown is waited for beyond this."""
        chosen = self._state.config.kill_seconds
        return max(
            self._grace + (_KILL_SECONDS if chosen is None else chosen), _LEAST_PATIENCE_SECONDS
        )

    async def acquire(
        self, wanted: Lease, callers: Sequence[ProcessId], has_begun: bool = False
    ) -> Lease:
        waiter = self._queue.waiter(wanted, self._patience)
        # Job ids repeat between queues, and between the nodes of a parallel job.
        waiter.alias = f"{wanted.name}@{wanted.slot}"
        return await self._queue.acquire(
            waiter, callers, lambda: self._negotiate(waiter), has_begun
        )

    async def _negotiate(self, waiter: Waiter) -> None:
        """Follows the scheduler's word on each holder in the way, for as long as the job waits."""
        limit = now() + _LONGEST_WAIT_SECONDS
        while True:
            lasting = [each for each in self._ledger.obstacles_to(waiter) if each.is_lasting]
            if hopeless := [each for each in lasting if self._is_hopeless(each, waiter.lease)]:
                raise BlockedError(hopeless)
            if lasting:
                holders = [each.holder for each in lasting if each.holder]
                try:
                    states = await self._adoption.ask_about([waiter.lease, *holders])
                except SchedulerError as error:
                    log.warning("%s waits, and the holders stay: %s", waiter.lease, error)
                else:
                    self._act_on(states, waiter, limit)
            await asyncio.sleep(_POLL_SECONDS)

    def _is_hopeless(self, obstacle: Obstacle, wanted: Lease) -> bool:
        """Whether it is a quarantine or a foreign lease, so that the job should go elsewhere."""
        if obstacle.holder:
            return obstacle.holder.origin != wanted.origin
        return obstacle.waiter is None

    def _act_on(self, states: Mapping[Identity, JobState], waiter: Waiter, limit: float) -> None:
        def verdict_on(lease: Lease | None) -> Verdict | None:
            state = states.get(lease.identity) if lease else None
            return state.verdict if state else None

        if verdict_on(waiter.lease) not in (Verdict.RUNS, Verdict.YIELDS):
            raise JobEndedError(f"{waiter.lease} was itself evicted while it waited")
        lasting = [each for each in self._ledger.obstacles_to(waiter) if each.is_lasting]
        if both := [each for each in lasting if verdict_on(each.holder) is Verdict.RUNS]:
            raise BlockedError(both, "; the scheduler gave it to both")
        for holder in (each.holder for each in lasting if each.holder):
            is_over = not self._processes.has_cgroup(holder)
            match verdict_on(holder):
                case Verdict.HAS_ENDED:
                    self._evict(holder, waiter, now())
                case Verdict.IS_KILLED | Verdict.IS_UNKNOWN | Verdict.VACATES if is_over:
                    self._evict(holder, waiter, now())
                case Verdict.IS_KILLED if holder.enforced:
                    self._evict(holder, waiter, now() + min(self._grace, _OWN_KILL_SECONDS))
                case Verdict.IS_UNKNOWN if holder.enforced:
                    self._evict(holder, waiter, now() + self._grace)
                case Verdict.VACATES:
                    waiter.evictions.pop(holder.name, None)
                    waiter.deadline = min(now() + self._patience, limit)
                case Verdict.YIELDS:
                    waiter.evictions.pop(holder.name, None)
        self._state.advance()

    def _evict(self, holder: Lease, waiter: Waiter, at: float) -> None:
        waiter.evictions[holder.name] = min(at, waiter.evictions.get(holder.name, at))
