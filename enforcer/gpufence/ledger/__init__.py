"""Who owns which GPU, and who is next. It is pure: the daemon does all the I/O.

Everyone reads a Ledger. Only the daemon's LeaseState has a WritableLedger.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..model import Gpu, Lease, ProcessId, Quarantine, State
from . import obstacles
from .obstacles import Obstacle
from .waiters import Waiter


class Ledger:
    """The leases, the quarantines and the queue, for reading. Iterating gives the leases."""

    def __init__(
        self, leases: Iterable[Lease] = (), quarantines: Iterable[Quarantine] = ()
    ) -> None:
        self._leases = {lease.name: lease for lease in leases}
        self._quarantines = tuple(quarantines)
        self._waiters: list[Waiter] = []  # not stored: each is a connection, and dies with us

    def __iter__(self) -> Iterator[Lease]:
        return iter(list(self._leases.values()))

    @property
    def quarantines(self) -> tuple[Quarantine, ...]:
        return self._quarantines

    @property
    def waiters(self) -> list[Waiter]:
        """The requests in the queue, in the order in which they are served."""
        return list(self._waiters)

    def get(self, name: str) -> Lease | None:
        return self._leases.get(name)

    def live(self, origin: str | None = None) -> list[Lease]:
        """The leases that have not ended, or only one scheduler's."""
        leases = (lease for lease in self if lease.state is State.LEASED)
        return [lease for lease in leases if origin in (None, lease.origin)]

    def held_or_wanted(self) -> list[Lease]:
        """The leases, and those that requests in the queue ask for."""
        return [*self, *(waiter.lease for waiter in self._waiters)]

    def owned_by(self, owner: ProcessId) -> Lease | None:
        return next((lease for lease in self.live() if lease.owner == owner), None)

    def on_cgroup(self, cgroup_id: int) -> Lease | None:
        return next((each for each in self if cgroup_id in (c.id for c in each.cgroups)), None)

    def quarantines_of(self, gpu: Gpu) -> list[Quarantine]:
        return [each for each in self.quarantines if each.covers(gpu)]

    def state_of(self, gpu: Gpu) -> State:
        if self.quarantines_of(gpu):
            return State.QUARANTINED
        states = {lease.state for lease in self if lease.holds(gpu)}
        return next((s for s in (State.LEASED, State.CLEARING) if s in states), State.FREE)

    def obstacles_to(self, waiter: Waiter) -> list[Obstacle]:
        if waiter not in self._waiters:
            return []
        return self._obstacles(waiter, self._waiters[: self._waiters.index(waiter)])

    def spared_obstacle(self, lease: Lease) -> Obstacle | None:
        """Returns what would have held up a watched lease, had it been enforced."""
        if lease.enforced:
            return None
        wanted = replace(lease, enforced=True)
        found = (
            *obstacles.among_quarantines(wanted, self.quarantines),
            *obstacles.among_leases(wanted, (each for each in self if each.name != lease.name)),
        )
        return next((each for each in found if each.gpu and each.is_lasting), None)

    def _obstacles(self, waiter: Waiter, ahead: Iterable[Waiter]) -> list[Obstacle]:
        wanted = self._named(waiter)
        return [
            *obstacles.among_quarantines(wanted, self.quarantines),
            *obstacles.among_leases(wanted, self),
            *(
                each._replace(is_brief=other.is_due)
                for other in ahead
                for each in obstacles.among_waiters(wanted, [other.lease])
            ),
        ]

    def _named(self, waiter: Waiter) -> Lease:
        if waiter.alias and waiter.lease.name in self._leases:
            return replace(waiter.lease, name=waiter.alias)
        return waiter.lease
