"""The file from which TaskProlog makes a job's CUDA_VISIBLE_DEVICES. It asks no daemon."""

from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from gpufence_hooks.slurm import NUMBERINGS

from ... import gpulist, store
from ...model import Gpu, Lease
from .setup import Setup


def write(lease: Lease, by_position: Mapping[int, Gpu], setup: Setup, style: str) -> None:
    visible = gpulist.visible_devices(lease.gpus, style)
    names = dict(zip(lease.gpus if lease.enforced else (), visible.split(","), strict=False))
    if not setup.constrains_devices:
        words = ["host", *(f"{at}={names[gpu]}" for at, gpu in by_position.items() if gpu in names)]
    elif visible.startswith("GPU-"):
        words = ["step", *(f"{gpu.device}={name}" for gpu, name in names.items())]
    else:
        words = ["step"]  # Slurm's own numbers are right
    NUMBERINGS.mkdir(exist_ok=True)
    NUMBERINGS.chmod(0o755)
    store.replace_file(_file_of(lease), " ".join(words) + "\n", 0o644)


def keep_only(leases: Iterable[Lease]) -> None:
    for file in set(NUMBERINGS.glob("*")) - set(map(_file_of, leases)):
        file.unlink(missing_ok=True)


def _file_of(lease: Lease) -> Path:
    cgroup = PurePosixPath(lease.cgroups[0].path)
    return NUMBERINGS / f"{cgroup.name}@{cgroup.parent.name}"
