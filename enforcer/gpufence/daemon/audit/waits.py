"""Records whom a request waits for, once it has waited long enough for anyone to wonder."""

import asyncio

from ... import trail
from ...ledger import Ledger
from ...ledger.obstacles import Obstacle
from ...ledger.waiters import Waiter
from .log import AuditLog

_QUIET_SECONDS = 1
_MOST_RECORDS = 3  # of one request, whose obstacles can keep changing


def cause(obstacle: Obstacle) -> str:
    """Words an obstacle for a request that has not been refused."""
    _, has_gpu, why = obstacle.message.partition(": ")
    return f"{obstacle.gpu}: {why}" if obstacle.gpu and has_gpu else obstacle.message


class WaitRecords:
    """Looks at the queue a moment after each change."""

    def __init__(self, ledger: Ledger, audit_log: AuditLog) -> None:
        self._ledger = ledger
        self._audit_log = audit_log
        self._said: dict[Waiter, set[object]] = {}
        self._look: asyncio.TimerHandle | None = None

    def follow(self) -> None:
        if self._ledger.waiters and not self._look:
            loop = asyncio.get_running_loop()
            self._look = loop.call_later(_QUIET_SECONDS, self._record, self._ledger.waiters)

    def _record(self, earlier: list[Waiter]) -> None:
        self._look, waiters = None, self._ledger.waiters
        self._said = {each: self._said.get(each, set()) for each in waiters}
        for waiter in (each for each in earlier if each in self._said):
            said = self._said[waiter]
            found = self._ledger.obstacles_to(waiter) if len(said) < _MOST_RECORDS else []
            other = found and (found[0].holder or found[0].waiter)
            if found and (key := other.identity if other else None) not in said:
                said.add(key)
                message = f"{waiter.lease} waits for {cause(found[0])}"
                fields = trail.of_lease(waiter.lease) | {"waits_for": other.name if other else None}
                self._audit_log.record("wait", message, **fields)
        if not set(waiters).issubset(earlier):
            self.follow()
