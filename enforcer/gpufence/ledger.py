"""Who owns which GPU. A pure state machine: the daemon does all the I/O.

A lease is leased, then clearing, then gone. If a holder outlives its kill, it is quarantined first.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from .errors import RefusedError
from .model import Cgroup, Gpu, Lease, ProcessId, State


class Conflict(NamedTuple):
    holder: Lease
    message: str
    over_gpu: bool = False


class Ledger:
    def __init__(self, leases: Iterable[Lease] = ()) -> None:
        self._leases = {lease.name: lease for lease in leases}

    def __iter__(self) -> Iterator[Lease]:
        return iter(list(self._leases.values()))

    def get(self, name: str) -> Lease | None:
        return self._leases.get(name)

    def live(self) -> list[Lease]:
        return [lease for lease in self if lease.state is State.LEASED]

    def owned_by(self, owner: ProcessId) -> Lease | None:
        return next((lease for lease in self.live() if lease.owner == owner), None)

    def on_cgroup(self, cgroup_id: int) -> Lease | None:
        return next((each for each in self if cgroup_id in (c.id for c in each.cgroups)), None)

    def holders_of(self, gpu: Gpu) -> list[Lease]:
        return [lease for lease in self if lease.holds(gpu)]

    def state_of(self, gpu: Gpu) -> State:
        states = {lease.state for lease in self.holders_of(gpu)}
        by_weight = (State.QUARANTINED, State.LEASED, State.CLEARING)
        return next((state for state in by_weight if state in states), State.FREE)

    def conflicts(self, wanted: Lease) -> list[Conflict]:
        """Everything that stands in the way of a new lease."""
        found = []
        if holder := self.get(wanted.name):
            message = f"the name {wanted.name} is taken by {holder}, which is {holder.state.value}"
            found.append(Conflict(holder, message))
        for holder in self:
            found += _nesting(wanted.cgroups, holder)
            # A lease that is only watched is never refused a GPU.
            found += _contested_gpus(wanted, holder) if wanted.enforced else []
        return found

    def admit(self, lease: Lease) -> None:
        """All of its GPUs, or none."""
        _refuse_on(self.conflicts(lease))
        self._leases[lease.name] = lease

    def add_cgroup(self, name: str, cgroup: Cgroup) -> Lease:
        lease = self._leases[name]
        if cgroup in lease.cgroups:
            return lease
        for holder in self:
            _refuse_on(_nesting((cgroup,), holder) if holder.name != name else [])
        # One that was re-created under the same path replaces its namesake.
        kept = (old for old in lease.cgroups if old.path != cgroup.path)
        return self._put(replace(lease, cgroups=(*kept, cgroup)))

    def end(self, name: str) -> Lease:
        lease = self._leases[name]
        return (
            self._put(replace(lease, state=State.CLEARING))
            if lease.state is State.LEASED
            else lease
        )

    def record_kill(self, name: str, dying: Iterable[ProcessId]) -> Lease:
        return self._put(replace(self._leases[name], killed=tuple(dying)))

    def quarantine(self, name: str, reason: str) -> Lease:
        return self._put(replace(self._leases[name], state=State.QUARANTINED, reason=reason))

    def forget(self, name: str) -> None:
        del self._leases[name]

    def _put(self, lease: Lease) -> Lease:
        self._leases[lease.name] = lease
        return lease


def _refuse_on(conflicts: list[Conflict]) -> None:
    if conflicts:
        raise RefusedError(conflicts[0].message)


def _nesting(cgroups: Iterable[Cgroup], holder: Lease) -> list[Conflict]:
    # After its one kill, an ended lease has no claim on its cgroup: schedulers reuse it.
    if holder.killed is not None:
        return []
    return [
        Conflict(holder, f"cgroup {new.path} overlaps {old.path} of {holder}: leases do not nest")
        for new in cgroups
        for old in holder.cgroups
        if new.contains(old.path) or old.contains(new.path)
    ]


def _contested_gpus(wanted: Lease, holder: Lease) -> list[Conflict]:
    why = {
        State.LEASED: f"{holder} still owns it",
        State.CLEARING: f"{holder} is still being torn down",
        State.QUARANTINED: f"it is quarantined, because {holder.reason}",
    }[holder.state]
    if wanted.shared and not holder.shared and holder.state is State.LEASED:
        why += ", and does not share it"
    shared = () if holder.state is State.QUARANTINED else set(wanted.shared) & set(holder.shared)
    return [
        Conflict(holder, f"cannot lease {gpu} to job {wanted.name}: {why}", over_gpu=True)
        for gpu in wanted.gpus
        if holder.holds(gpu) and gpu.address not in shared
    ]
