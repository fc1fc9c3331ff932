"""What stands in the way of a new lease."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..errors import RefusedError
from ..model import Cgroup, Gpu, Lease, Quarantine, State


class Obstacle(NamedTuple):
    """One reason why a request cannot be granted now."""

    message: str
    gpu: Gpu | None = None  # None if it is over a name or a cgroup
    holder: Lease | None = None
    waiter: Lease | None = None  # with neither, it is a quarantine
    is_brief: bool = False  # that waiter is about to become a holder, or to fail its last check

    @property
    def is_lasting(self) -> bool:
        """False for what soon ends by itself, such as a teardown."""
        return not self.is_brief and (self.holder is None or self.holder.state is State.LEASED)


class BlockedError(RefusedError):
    """Other leases, requests or quarantines were in the way."""

    def __init__(self, found: Sequence[Obstacle], advice: str = "") -> None:
        super().__init__(f"{found[0].message}{advice}")
        self.obstacles = found


def among_quarantines(wanted: Lease, quarantines: Iterable[Quarantine]) -> Iterator[Obstacle]:
    for quarantine in quarantines:
        # A cgroup may be granted the GPU that only its own processes hold.
        holders = quarantine.holders
        if holders and all(wanted.covers(h.cgroup) and not (h.job or h.dying) for h in holders):
            continue
        for gpu in filter(quarantine.covers, _exclusive_gpus(wanted)):
            yield Obstacle(_cannot(wanted, gpu, f"it is quarantined: {quarantine.reason}"), gpu)


def among_leases(wanted: Lease, leases: Iterable[Lease]) -> Iterator[Obstacle]:
    for holder in leases:
        if holder.name == wanted.name:
            message = f"the name {wanted.name} is taken by {holder}, which is {holder.state.value}"
            yield Obstacle(message, holder=holder)
        yield from nesting(wanted.cgroups, holder)
        for gpu in _contested(wanted, holder):
            yield Obstacle(_cannot(wanted, gpu, _why_not(wanted, holder)), gpu, holder)


def among_waiters(wanted: Lease, ahead: Iterable[Lease]) -> Iterator[Obstacle]:
    for other in ahead:
        # A scheduler's jobs have an alias to fall back on.
        if other.name == wanted.name and not wanted.is_scheduled:
            yield Obstacle(f"the name {wanted.name} is taken by {other}, which waits", waiter=other)
        yield from (Obstacle(each.message, waiter=other) for each in nesting(wanted.cgroups, other))
        for gpu in _contested(wanted, other):
            yield Obstacle(_cannot(wanted, gpu, f"{other} is waiting for it"), gpu, waiter=other)


def nesting(cgroups: Iterable[Cgroup], holder: Lease) -> list[Obstacle]:
    # After its one kill, an ended lease has no claim on its cgroup: schedulers reuse it.
    if holder.killed is not None:
        return []
    return [
        Obstacle(
            f"cgroup {new.path} overlaps {old.path} of {holder}: leases do not nest", holder=holder
        )
        for new in cgroups
        for old in holder.cgroups
        if new.contains(old.path) or old.contains(new.path)
    ]


def _exclusive_gpus(wanted: Lease) -> tuple[Gpu, ...]:
    """A lease that is only watched is never refused a GPU."""
    return wanted.gpus if wanted.enforced else ()


def _contested(wanted: Lease, other: Lease) -> list[Gpu]:
    held = filter(other.holds, _exclusive_gpus(wanted))
    return [gpu for gpu in held if not (gpu.key in wanted.shared and gpu.key in other.shared)]


def _why_not(wanted: Lease, holder: Lease) -> str:
    if holder.state is State.CLEARING:
        return f"{holder} is still being torn down"
    if holder.provisional:
        return f"{holder} may own it, and its scheduler has not yet said"
    unshared = ", and does not share it" if wanted.shared and not holder.shared else ""
    return f"{holder} still owns it{unshared}"


def _cannot(wanted: Lease, gpu: Gpu, why: str) -> str:
    return f"cannot lease {gpu} to job {wanted.name}: {why}"
