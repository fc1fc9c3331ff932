"""Which of the holders that a scan found have no right to a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..gpu import DeviceFile
from ..model import Gpu, Holder, Lease, State

IsExempt = Callable[[Holder], bool]


def trespassers(
    gpu: Gpu,
    holders: Sequence[Holder],
    known: Sequence[Holder],
    leases: Sequence[Lease],
    is_exempt: IsExempt,
) -> list[Holder]:
    """`known` are those that the last scan named. They come first."""
    jobs = {each.process: each.job for each in known}
    found = []
    for holder in holders:
        was_named = holder.process in jobs
        if not holder.holds(gpu) and not (was_named and holder.opaque):
            continue
        job = jobs.get(holder.process)
        # What an ended job left gains nothing from its uid, or from its cgroup's next lease.
        if (job and holder.dying) or not _has_right(holder, gpu, leases, is_exempt):
            found.append(replace(holder, job=job))
    return sorted(found, key=lambda each: (each.process not in jobs, each.process.started))


def remaining(lease: Lease, gpu: Gpu, holders: Sequence[Holder]) -> list[Holder]:
    """The processes of an ended lease that hold a GPU, or may."""
    return [
        replace(holder, job=str(lease))
        for holder in holders
        if (holder.holds(gpu) and _is_inside(holder, lease))
        or ((holder.holds(gpu) or holder.opaque) and _was_killed(holder, lease))
    ]


def on_displays(
    holders: Sequence[Holder], gpus: Sequence[Gpu], leases: Sequence[Lease], is_exempt: IsExempt
) -> list[tuple[Holder, DeviceFile]]:
    """Those with no right to a DRM card node that they hold. A display server is no job."""
    cards = {file: gpu for gpu in gpus for file in gpu.drm if file.is_display}
    return [
        (holder, file)
        for holder in holders
        for file, gpu in cards.items()
        if file.device in holder.devices and not holder.holds(gpu)
        if not _has_right(holder, gpu, leases, is_exempt)
    ]


def _was_killed(holder: Holder, lease: Lease) -> bool:
    # One that was already in its exit is in no cgroup's list, so the kill did not record it.
    return holder.process in (lease.killed or ()) or (holder.dying and _is_inside(holder, lease))


def _is_inside(holder: Holder, lease: Lease) -> bool:
    return lease.covers(holder.cgroup) and holder.process not in lease.leftovers


def _has_right(holder: Holder, gpu: Gpu, leases: Sequence[Lease], is_exempt: IsExempt) -> bool:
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
