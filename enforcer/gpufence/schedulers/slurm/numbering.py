"""The file from which TaskProlog makes a job's CUDA_VISIBLE_DEVICES. It asks no daemon."""

from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from gpufence_hooks.slurm import NUMBERINGS

from ... import gpulist, store
from ...model import Gpu, Lease
from .setup import Setup


def write(lease: Lease, by_position: Mapping[int, Gpu], setup: Setup, style: str) -> None:
    # Slurm has one list for all makers' variables, so a job that has both gets NVIDIA's right.
    gpus = [gpu for gpu in lease.gpus if not gpu.amd] or list(lease.gpus)
    visible = gpulist.visible_devices(gpus, style)
    names = dict(zip((gpu.key for gpu in gpus), visible.split(","), strict=False))
    is_right = setup.constrains_devices and not visible.startswith("GPU-")
    words = ["step" if setup.constrains_devices else "host"]
    words.append(gpulist.ROCM if any(gpu.amd for gpu in gpus) else gpulist.CUDA)
    for position, gpu in by_position.items() if lease.enforced and not is_right else ():
        if gpu.key in names:
            words.append(f"{gpu.device if setup.constrains_devices else position}={names[gpu.key]}")
    NUMBERINGS.mkdir(exist_ok=True)
    NUMBERINGS.chmod(0o755)
    store.replace_file(_file_of(lease), " ".join(words) + "\n", 0o644)


def keep_only(leases: Iterable[Lease]) -> None:
    for file in set(NUMBERINGS.glob("*")) - set(map(_file_of, leases)):
        file.unlink(missing_ok=True)


def _file_of(lease: Lease) -> Path:
    cgroup = PurePosixPath(lease.cgroups[0].path)
    return NUMBERINGS / f"{cgroup.name}@{cgroup.parent.name}"
