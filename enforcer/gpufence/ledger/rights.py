"""Which of the holders that a scan found have no right to a GPU."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace

from ..gpu import DeviceFile
from ..model import Gpu, Holder, Lease, ProcessId, State

MOST_ALIKE = 16

IsExempt = Callable[[Holder], bool]


def trespassers(
    gpu: Gpu,
    holders: Sequence[Holder],
    known: Sequence[Holder],
    leases: Sequence[Lease],
    is_exempt: IsExempt,
) -> list[Holder]:
    """Lists the holders with no right to a GPU. Those `known` from the last scan come first."""
    jobs = {each.process: each.job for each in known}
    found = []
    for holder in holders:
        was_named = holder.process in jobs
        if not holder.holds(gpu) and not (was_named and holder.opaque):
            continue
        job = jobs.get(holder.process)
        # What an ended job left gains nothing from its uid, or from its cgroup's next lease.
        if (job and holder.dying) or not has_right(holder, gpu, leases, is_exempt):
            found.append(replace(holder, job=job))
    return sorted(found, key=lambda each: (each.process not in jobs, each.process.started))


def remaining(lease: Lease, gpu: Gpu, holders: Sequence[Holder]) -> list[Holder]:
    """The processes of an ended lease that hold a GPU, or may."""
    killed, leftovers = set(lease.killed or ()), set(lease.leftovers)

    def remains(holder: Holder) -> bool:
        is_inside = lease.covers(holder.cgroup) and holder.process not in leftovers
        # A process that was already exiting is in no cgroup's list, so the kill did not record it.
        was_killed = holder.process in killed or (holder.dying and is_inside)
        return (is_inside or was_killed) if holder.holds(gpu) else (holder.opaque and was_killed)

    return [replace(holder, job=str(lease)) for holder in filter(remains, holders)]


def is_routine(holder: Holder, leases: Sequence[Lease]) -> bool:
    """Whether it is a running job's process, with only GPUs that its job may have."""
    around = [lease for lease in leases if lease.covers(holder.cgroup)]
    if holder.dying or holder.opaque or len(around) != 1:
        return False
    [lease] = around
    has_only_its_own = not lease.enforced or lease.devices.issuperset(holder.devices)
    return lease.state is State.LEASED and _is_inside(holder, lease) and has_only_its_own


def thinned(holders: Iterable[Holder], named: Container[ProcessId]) -> list[Holder]:
    """Keeps the oldest few of each crowd of alike processes, whose rights are the same.

    Those that are dying or `named` in a quarantine all stay, since a later scan may not see them.
    """
    kept, counts = [], Counter[object]()
    for holder in sorted(holders, key=lambda each: each.process.started):
        counts[kind := (holder.cgroup, holder.uids, holder.devices)] += 1
        if counts[kind] <= MOST_ALIKE or holder.dying or holder.opaque or holder.process in named:
            kept.append(holder)
    return kept


def on_displays(
    holders: Sequence[Holder], gpus: Sequence[Gpu], leases: Sequence[Lease], is_exempt: IsExempt
) -> list[tuple[Holder, DeviceFile]]:
    """Lists the holders of DRM card nodes that have no right to them, such as display servers."""
    cards = {file: gpu for gpu in gpus for file in gpu.drm if file.is_display}
    return [
        (holder, file)
        for holder in holders
        for file, gpu in cards.items()
        if file.device in holder.devices and not holder.holds(gpu)
        if not has_right(holder, gpu, leases, is_exempt)
    ]


def _is_inside(holder: Holder, lease: Lease) -> bool:
    return lease.covers(holder.cgroup) and holder.process not in lease.leftovers


def has_right(holder: Holder, gpu: Gpu, leases: Sequence[Lease], is_exempt: IsExempt) -> bool:
    own = [lease for lease in leases if _is_inside(holder, lease)]
    # A clearing lease's own teardown answers for it. A watched job may open every GPU, and CUDA
    # does open those that it is told not to use.
    if any(each.state is State.LEASED and not each.enforced for each in own):
        return True
    # Compute instances of one GPU instance share a capability, as all instances share the parent.
    held = gpu.marks.intersection(holder.devices)
    if any(held <= each.devices if held else each.holds(gpu) for each in own):
        return True
    return not any(each.enforced for each in own) and is_exempt(holder)
