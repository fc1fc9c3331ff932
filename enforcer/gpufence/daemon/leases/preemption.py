"""Tells the victims of `--preempt` to go, and cuts their grace short once they have gone."""

import asyncio

from ...background import in_background
from ...ledger.waiters import Waiter
from ...model import Identity, Lease, ProcessId, State
from ...timeouts import now
from .processes import JobProcesses
from .state import LeaseState

_START_POLL_SECONDS = 0.05
_LEAST_SECONDS = 1  # a scheduler that sees its job die first takes that for the job's own end


class Preemptions:
    """Has each victim's scheduler evict it, or sends it SIGTERM if that cannot be done."""

    def __init__(self, state: LeaseState, processes: JobProcesses) -> None:
        self._state = state
        self._ledger = state.ledger
        self._processes = processes
        self._tasks: dict[tuple[Waiter, Identity], asyncio.Task[None]] = {}

    def follow(self) -> None:
        """Starts on new victims, and leaves alone those whose preemptor has given up."""
        victims = {
            (waiter, victim.identity): victim
            for waiter in self._ledger.waiters
            if waiter.grace is not None
            for victim in map(self._ledger.get, waiter.evictions)
            if victim and victim.state is State.LEASED
        }
        for key in self._tasks.keys() - victims.keys():
            self._tasks.pop(key).cancel()
        for key in victims.keys() - self._tasks.keys():
            self._tasks[key] = in_background(self._evict(victims[key], key[0]))

    async def _evict(self, victim: Lease, waiter: Waiter) -> None:
        is_told = victim.is_scheduled and await self._send_back(victim, waiter)
        # Its owner may be about to start it.
        while not (running := await self._running(victim)) and victim.owner:
            await asyncio.sleep(_START_POLL_SECONDS)
        if waiter in self._ledger.waiters and not is_told:
            await self._processes.ask_to_exit(running)
        while running := await self._running(victim):
            await self._processes.all_exits_of(running)
        waiter.evictions[victim.name] = now()
        self._state.advance()

    async def _send_back(self, victim: Lease, waiter: Waiter) -> bool:
        """Begins the grace period. Returns whether the scheduler's signal will reach the job."""
        assert waiter.grace is not None
        has_begun = bool(await self._running(victim))
        is_sent_back = await self._processes.send_back(victim)
        waiter.evictions[victim.name] = now() + max(waiter.grace, _LEAST_SECONDS * is_sent_back)
        self._state.advance()
        return is_sent_back and has_begun

    async def _running(self, victim: Lease) -> list[ProcessId]:
        # A restart from a checkpoint gives the lease a new cgroup.
        return await self._processes.of_lease(self._ledger.get(victim.name) or victim)
