"""Where leases and quarantines go when the hardware changes."""

from collections.abc import Sequence
from dataclasses import replace

from ..model import Gpu, Lease, Quarantine


def followed(leases: Sequence[Lease], present: Sequence[Gpu]) -> list[Lease]:
    unchanged = set(present)
    if all(unchanged.issuperset(lease.gpus) for lease in leases):
        return list(leases)
    moved = [
        _with(lease, [gpu if gpu in unchanged else gpu.followed(present) for gpu in lease.gpus])
        for lease in leases
    ]
    # While its identity was unknown, a GPU can have been leased again under its new numbers.
    for at, (before, after) in enumerate(zip(leases, moved, strict=True)):
        others = [*moved[:at], *moved[at + 1 :]]
        gpus = [
            new.lost() if new.device != old.device and _is_taken(new, after, others) else new
            for old, new in zip(before.gpus, after.gpus, strict=True)
        ]
        moved[at] = _with(after, gpus)
    return moved


def quarantine(old: Quarantine, present: Sequence[Gpu]) -> Quarantine:
    gpu = old.gpu.followed(present)
    # An admin's goes on covering the slot until a UUID shows that another card is in it.
    return replace(old, gpu=replace(gpu, problem=None) if old.by_admin else gpu)


def _is_taken(gpu: Gpu, lease: Lease, others: Sequence[Lease]) -> bool:
    rivals = (each for each in others if gpu.key not in set(each.shared) & set(lease.shared))
    return any(gpu.overlaps(own) for each in rivals for own in each.gpus if own.device)


def _with(lease: Lease, gpus: list[Gpu]) -> Lease:
    if tuple(gpus) == lease.gpus:
        return lease
    pairs = zip(lease.gpus, gpus, strict=True)
    shared = tuple(new.key for old, new in pairs if old.key in lease.shared)
    return replace(lease, gpus=tuple(gpus), shared=shared)
