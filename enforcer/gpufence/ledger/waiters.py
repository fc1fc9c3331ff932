"""A request in the queue: how long it waits, and whom it evicts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..model import Lease, State
from .obstacles import Obstacle

SEND_BACK_SECONDS = 5  # for a victim's scheduler to take on evicting it, before its grace begins


@dataclass(eq=False)
class Waiter:
    """A request for a lease, while it is in the queue."""

    lease: Lease
    deadline: float  # for live holders, quarantines and waiters ahead
    overtime: float  # beyond that, for a teardown
    grace: float | None = None  # if set, it preempts: holders get this long
    alias: str | None = None  # a scheduler's job takes this name if its own is taken
    # When each victim's lease ends. Nobody is killed for a request that is gone.
    evictions: dict[str, float] = field(default_factory=dict)
    is_due: bool = False  # nothing is in its way, and it waits for the last check of its cgroup
    is_checked: bool = False  # it has passed that check

    def lasting(self, obstacles: Sequence[Obstacle]) -> list[Obstacle]:
        """Returns the obstacles that are not on their way out."""
        return [
            each
            for each in obstacles
            if each.is_lasting and not (each.holder and each.holder.name in self.evictions)
        ]

    def worst_first(self, obstacles: Sequence[Obstacle]) -> list[Obstacle]:
        """Orders the causes of a refusal. A holder that it could have evicted comes last."""
        found = self.lasting(obstacles) or list(obstacles)
        return found if self.grace is None else sorted(found, key=_can_evict)

    def preempt(self, obstacles: Sequence[Obstacle], now: float) -> list[Lease]:
        """Returns the new victims: none, unless evicting them clears the whole way."""
        lasting = self.lasting(obstacles)
        victims = {o.holder.name: o.holder for o in lasting if o.holder and _can_evict(o)}
        if self.grace is None or not all(map(_can_evict, lasting)):
            return []
        for name, victim in victims.items():
            self.evictions[name] = now + self.grace + SEND_BACK_SECONDS * victim.is_scheduled
        return list(victims.values())

    def overdue_victims(self, obstacles: Sequence[Obstacle], now: float) -> list[Lease]:
        return [each for each in self._victims(obstacles) if self.evictions[each.name] <= now]

    def gives_up_at(self, obstacles: Sequence[Obstacle]) -> float:
        if self.lasting(obstacles):
            return self.deadline
        return max((self.deadline, *self.evictions.values())) + self.overtime

    def next_deadline(self, obstacles: Sequence[Obstacle]) -> float:
        ends = (self.evictions[each.name] for each in self._victims(obstacles))
        return min((self.gives_up_at(obstacles), *ends))

    def _victims(self, obstacles: Sequence[Obstacle]) -> list[Lease]:
        if self.lasting(obstacles):
            return []
        holders = {each.holder.name: each.holder for each in obstacles if each.holder}
        return [each for each in holders.values() if each.state is State.LEASED]


def _can_evict(obstacle: Obstacle) -> bool:
    """A job that is only watched is never signalled."""
    return bool(obstacle.gpu and obstacle.holder and obstacle.holder.enforced)


class Due(NamedTuple):
    """The way is clear: check the waiter's cgroup, and then set `is_checked`."""

    waiter: Waiter


class Admitted(NamedTuple):
    """The waiter has its lease."""

    waiter: Waiter
    lease: Lease


class Refused(NamedTuple):
    """The waiter's time is up."""

    waiter: Waiter
    obstacles: list[Obstacle]


class Evicting(NamedTuple):
    """The victim's grace begins: tell it."""

    waiter: Waiter
    victim: Lease


class Ended(NamedTuple):
    """The victim's grace is over, and its lease is clearing."""

    waiter: Waiter
    victim: Lease


Decision = Due | Admitted | Refused | Evicting | Ended
