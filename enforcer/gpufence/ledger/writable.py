"""The ledger's state machine.

A request waits, is checked, is leased, is clearing, and is gone. A waiter holds nothing and yields
only to those ahead of it, so requests cannot deadlock. Times are seconds on the caller's clock.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..errors import RefusedError
from ..model import Cgroup, Gpu, Holder, Lease, ProcessId, Quarantine, State
from . import Ledger, moves, obstacles, rights
from .obstacles import Obstacle
from .waiters import Admitted, Decision, Due, Ended, Evicting, Refused, Waiter


class WritableLedger(Ledger):
    """A ledger that is told of requests, ends, scans and the time, and returns decisions."""

    # The queue

    def enqueue(self, waiter: Waiter) -> None:
        """Raises RefusedError over a name or a cgroup that is taken: only GPUs are waited for."""
        found = [] if waiter.alias else self._obstacles(waiter, self._waiters)
        clashes = (each for each in found if each.gpu is None and (each.waiter or each.is_lasting))
        if clash := next(clashes, None):
            raise RefusedError(clash.message)
        self._waiters.append(waiter)
        # Preemptors go first, or a waiter would get the GPU that was cleared for one of them.
        self._waiters.sort(key=lambda each: each.grace is None)

    def withdraw(self, waiter: Waiter) -> None:
        """Takes a request out of the queue, which also calls off its evictions."""
        self._waiters = [each for each in self._waiters if each is not waiter]

    def advance(self, now: float, enforcing: bool) -> list[Decision]:
        """Serves the queue, first come first served. A request gets all of its GPUs or none."""
        decisions: list[Decision] = []
        ahead: list[Waiter] = []
        for waiter in self._waiters:
            if waiter.lease.enforced != enforcing:
                waiter.lease = replace(waiter.lease, enforced=enforcing)
                waiter.is_due = waiter.is_checked = False
            if waiter.is_due and not waiter.is_checked:
                ahead.append(waiter)
                continue
            found = self._obstacles(waiter, ahead)
            if not found and waiter.is_checked:
                decisions.append(Admitted(waiter, self.put(self._named(waiter))))
                continue
            waiter.is_due, waiter.is_checked = not found, False
            decisions += [Due(waiter)] if waiter.is_due else self._evictions(waiter, found, now)
            if found and now >= waiter.gives_up_at(found):
                decisions.append(Refused(waiter, waiter.worst_first(found)))
            else:
                ahead.append(waiter)
        self._waiters = ahead
        return decisions

    def next_deadline(self) -> float | None:
        """When to call `advance` again if nothing else happens."""
        blocked = (waiter for waiter in self._waiters if not waiter.is_due)
        return min((each.next_deadline(self.obstacles_to(each)) for each in blocked), default=None)

    def _evictions(self, waiter: Waiter, found: Sequence[Obstacle], now: float) -> list[Decision]:
        told = [Evicting(waiter, victim) for victim in waiter.preempt(found, now)]
        overdue = waiter.overdue_victims(found, now)
        return [*told, *(Ended(waiter, self.end(victim.name)) for victim in overdue)]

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
        # A cgroup that was made again under the same path replaces the old one.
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
        doubts: Sequence[Quarantine] = (),
    ) -> None:
        """Ends a teardown with a scan from after the kill. What is still held is quarantined."""
        lease = self._leases[name]
        self.forget(name)
        parents_and_instances = filter(lease.holds, present)
        for gpu in _each_once([*parents_and_instances, *lease.gpus]):
            known = (*self._trespassers(gpu), *rights.remaining(lease, gpu, holders))
            found = rights.trespassers(gpu, holders, known, list(self), is_exempt)
            self._name_holders(gpu, found, doubts)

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
        self._quarantines = tuple(moves.quarantine(each, present) for each in self.quarantines)

    # Quarantines

    def judge(
        self,
        holders: Sequence[Holder],
        gpus: Iterable[Gpu],
        is_exempt: rights.IsExempt,
        doubts: Sequence[Quarantine] = (),
    ) -> None:
        """Takes a scan of the whole node, which replaces what earlier scans found.

        `doubts` are the quarantines for GPUs that turn out to have no holder.
        """
        doubted = (each.gpu for each in self._automatic())
        for gpu in _each_once([*doubted, *gpus]):
            found = rights.trespassers(gpu, holders, self._trespassers(gpu), list(self), is_exempt)
            self._name_holders(gpu, found, doubts)

    def quarantine(self, new: Quarantine) -> None:
        """Replaces the GPU's quarantine of the same kind, an admin's or an automatic one."""
        if new not in self.quarantines:
            self.lift(new.gpu, new.by_admin)
            self._quarantines += (new,)

    def doubt(self, gpus: Iterable[Gpu], reason: str) -> None:
        """Quarantines GPUs that could not be checked, until the next scan decides."""
        for gpu in gpus:
            self.quarantine(Quarantine(gpu, reason, self._trespassers(gpu)))

    def lift(self, gpu: Gpu, by_admin: bool) -> None:
        self._quarantines = tuple(
            each
            for each in self.quarantines
            if each.by_admin != by_admin or not each.gpu.is_same(gpu)
        )

    def lift_automatic(self) -> None:
        self._quarantines = tuple(each for each in self.quarantines if each.by_admin)

    def _automatic(self) -> list[Quarantine]:
        return [each for each in self.quarantines if not each.by_admin]

    def _trespassers(self, gpu: Gpu) -> tuple[Holder, ...]:
        return next((each.holders for each in self._automatic() if each.gpu.is_same(gpu)), ())

    def _name_holders(
        self, gpu: Gpu, holders: Sequence[Holder], doubts: Sequence[Quarantine]
    ) -> None:
        if not holders:
            if doubt := next((each for each in doubts if each.gpu.is_same(gpu)), None):
                self.quarantine(replace(doubt, gpu=gpu))
            else:
                self.lift(gpu, by_admin=False)
            return
        at_least = "at least " * (len(holders) >= rights.MOST_ALIKE)
        more = f", and {at_least}{len(holders) - 1} more hold it" if len(holders) > 1 else ""
        self.quarantine(Quarantine(gpu, f"{holders[0]}{more}", tuple(holders)))


def _each_once(gpus: Iterable[Gpu]) -> Iterable[Gpu]:
    return {(gpu.key, gpu.uuid): gpu for gpu in gpus}.values()
