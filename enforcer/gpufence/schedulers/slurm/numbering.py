"""The file from which TaskProlog makes a job's CUDA_VISIBLE_DEVICES. It asks no daemon."""

from collections.abc import Iterable, Mapping

from gpufence_hooks.slurm import NUMBERINGS

from ... import files, gpulist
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
    files.replace(NUMBERINGS / _name_for(lease), " ".join(words) + "\n", 0o644)


def keep_only(leases: Iterable[Lease]) -> None:
    for name in set(files.names_in(NUMBERINGS)).difference(map(_name_for, leases)):
        (NUMBERINGS / name).unlink(missing_ok=True)


def _name_for(lease: Lease) -> str:
    *_, scope, job = lease.cgroups[0].path.split("/")
    return f"{job}@{scope}"
