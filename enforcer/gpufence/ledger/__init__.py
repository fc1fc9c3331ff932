"""Who owns which GPU, and who is next. A pure state machine: the daemon does all the I/O.

A request waits, is leased, is clearing, and is gone. A waiter holds nothing and yields only to
those ahead of it, so requests cannot deadlock. Times are seconds on the caller's clock.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ..errors import RefusedError
from ..model import Cgroup, Gpu, Holder, Lease, ProcessId, Quarantine, State
from . import moves, obstacles, rights
from .obstacles import Obstacle
from .waiters import Admitted, Decision, Ended, Evicting, Refused, Waiter


class Ledger:
    def __init__(
        self, leases: Iterable[Lease] = (), quarantines: Iterable[Quarantine] = ()
    ) -> None:
        self._leases = {lease.name: lease for lease in leases}
        self.quarantines = tuple(quarantines)
        self._waiters: list[Waiter] = []  # not stored: each is a connection, and dies with us

    def __iter__(self) -> Iterator[Lease]:
        return iter(list(self._leases.values()))

    def get(self, name: str) -> Lease | None:
        return self._leases.get(name)

    def live(self) -> list[Lease]:
        return [lease for lease in self if lease.state is State.LEASED]

    def claims(self) -> list[Lease]:
        """The leases, and those that are waited for."""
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

    # Waiting

    @property
    def waiters(self) -> list[Waiter]:
        """In the order in which they are served."""
        return list(self._waiters)

    def enqueue(self, waiter: Waiter) -> None:
        """Raises RefusedError if it clashes in name or cgroup, which waiting is not meant for."""
        found = [] if waiter.alias else self._obstacles(waiter, self._waiters)
        if clash := next((each for each in found if each.gpu is None and each.is_lasting), None):
            raise RefusedError(clash.message)
        self._waiters.append(waiter)
        # Or a waiter would get the GPU that was cleared for another, only to be evicted in turn.
        self._waiters.sort(key=lambda each: each.grace is None)

    def withdraw(self, waiter: Waiter) -> None:
        """Its evictions go with it."""
        self._waiters = [each for each in self._waiters if each is not waiter]

    def obstacles_to(self, waiter: Waiter) -> list[Obstacle]:
        if waiter not in self._waiters:
            return []
        return self._obstacles(waiter, self._waiters[: self._waiters.index(waiter)])

    def is_blocked_by_a_lease(self, waiter: Waiter) -> bool:
        return any(obstacles.among_leases(waiter.lease, self))

    def spared_obstacle(self, lease: Lease) -> Obstacle | None:
        """What would have held up a lease that is only watched."""
        if lease.enforced:
            return None
        wanted = replace(lease, enforced=True)
        found = (
            *obstacles.among_quarantines(wanted, self.quarantines),
            *obstacles.among_leases(wanted, (each for each in self if each.name != lease.name)),
        )
        return next((each for each in found if each.gpu and each.is_lasting), None)

    def advance(self, now: float, enforcing: bool) -> list[Decision]:
        """Serves the queue, first come first served. A request gets all of its GPUs or none."""
        decisions: list[Decision] = []
        ahead: list[Waiter] = []
        for waiter in self._waiters:
            waiter.lease = replace(waiter.lease, enforced=enforcing)
            found = self._obstacles(waiter, ahead)
            if not found:
                decisions.append(Admitted(waiter, self.put(self._named(waiter))))
                continue
            decisions += (Evicting(waiter, victim) for victim in waiter.preempt(found, now))
            for victim in waiter.overdue_victims(found, now):
                decisions.append(Ended(waiter, self.end(victim.name)))
            if now >= waiter.gives_up_at(found):
                decisions.append(Refused(waiter, waiter.worst_first(found)))
            else:
                ahead.append(waiter)
        self._waiters = ahead
        return decisions

    def next_deadline(self) -> float | None:
        """When `advance` is due again if nothing else happens."""
        times = (waiter.next_deadline(self.obstacles_to(waiter)) for waiter in self._waiters)
        return min(times, default=None)

    def _obstacles(self, waiter: Waiter, ahead: Iterable[Waiter]) -> list[Obstacle]:
        wanted = self._named(waiter)
        return [
            *obstacles.among_quarantines(wanted, self.quarantines),
            *obstacles.among_leases(wanted, self),
            *obstacles.among_waiters(wanted, (each.lease for each in ahead)),
        ]

    def _named(self, waiter: Waiter) -> Lease:
        if waiter.alias and waiter.lease.name in self._leases:
            return replace(waiter.lease, name=waiter.alias)
        return waiter.lease

    # Leases

    def put(self, lease: Lease) -> Lease:
        """Records a fact, such as an adopted job. A request goes through the queue."""
        self._leases[lease.name] = lease
        return lease

    def add_cgroup(self, name: str, cgroup: Cgroup) -> Lease:
        lease = self._leases[name]
        if cgroup in lease.cgroups:
            return lease
        for other in self:
            if other.name != name and (clashes := obstacles.nesting((cgroup,), other)):
                raise RefusedError(clashes[0].message)
        # One that was re-created under the same path replaces its namesake.
        kept = (old for old in lease.cgroups if old.path != cgroup.path)
        return self.put(replace(lease, cgroups=(*kept, cgroup)))

    def end(self, name: str) -> Lease:
        return self.put(replace(self._leases[name], state=State.CLEARING))

    def record_kill(self, name: str, dying: Iterable[ProcessId]) -> Lease:
        return self.put(replace(self._leases[name], killed=tuple(dying)))

    def clear(
        self,
        name: str,
        holders: Sequence[Holder],
        is_exempt: rights.IsExempt,
        present: Iterable[Gpu] = (),
    ) -> None:
        """Ends a teardown with a scan from after the kill. What is still held is quarantined."""
        lease = self._leases[name]
        self.forget(name)
        parents_and_instances = filter(lease.holds, present)
        for gpu in _each_once([*parents_and_instances, *lease.gpus]):
            known = (*self._trespassers(gpu), *rights.remaining(lease, gpu, holders))
            self._name_holders(gpu, rights.trespassers(gpu, holders, known, list(self), is_exempt))

    def forget(self, name: str) -> None:
        del self._leases[name]
        for waiter in self._waiters:
            waiter.evictions.pop(name, None)  # the name can pass to another job

    def follow(self, present: Sequence[Gpu]) -> None:
        """Keeps everything on the GPU that it was made for, whatever the hardware has done."""
        self._leases = {lease.name: lease for lease in moves.followed(list(self), present)}
        unchanged = set(present) if self._waiters else set()
        for waiter in (each for each in self._waiters if not unchanged.issuperset(each.lease.gpus)):
            [waiter.lease] = moves.followed([waiter.lease], present)
        self.quarantines = tuple(moves.quarantine(each, present) for each in self.quarantines)

    # Quarantines

    def judge(
        self, holders: Sequence[Holder], gpus: Iterable[Gpu], is_exempt: rights.IsExempt
    ) -> None:
        """Takes a scan of the whole node, which replaces what earlier scans found."""
        doubted = (each.gpu for each in self._automatic())
        for gpu in _each_once([*doubted, *gpus]):
            known = self._trespassers(gpu)
            self._name_holders(gpu, rights.trespassers(gpu, holders, known, list(self), is_exempt))

    def quarantine(self, new: Quarantine) -> None:
        """A GPU has at most an admin's quarantine and an automatic one."""
        if new not in self.quarantines:
            self.lift(new.gpu, new.by_admin)
            self.quarantines += (new,)

    def doubt(self, gpus: Iterable[Gpu], reason: str) -> None:
        """For GPUs that could not be checked. The next scan decides."""
        for gpu in gpus:
            self.quarantine(Quarantine(gpu, reason, self._trespassers(gpu)))

    def lift(self, gpu: Gpu, by_admin: bool) -> None:
        self.quarantines = tuple(
            each
            for each in self.quarantines
            if each.by_admin != by_admin or not each.gpu.is_same(gpu)
        )

    def lift_automatic(self) -> None:
        self.quarantines = tuple(each for each in self.quarantines if each.by_admin)

    def _automatic(self) -> list[Quarantine]:
        return [each for each in self.quarantines if not each.by_admin]

    def _trespassers(self, gpu: Gpu) -> tuple[Holder, ...]:
        return next((each.holders for each in self._automatic() if each.gpu.is_same(gpu)), ())

    def _name_holders(self, gpu: Gpu, holders: Sequence[Holder]) -> None:
        if not holders:
            self.lift(gpu, by_admin=False)
            return
        more = f", and {len(holders) - 1} more hold it" if len(holders) > 1 else ""
        self.quarantine(Quarantine(gpu, f"{holders[0]}{more}", tuple(holders)))


def _each_once(gpus: Iterable[Gpu]) -> Iterable[Gpu]:
    return {(gpu.key, gpu.uuid): gpu for gpu in gpus}.values()
