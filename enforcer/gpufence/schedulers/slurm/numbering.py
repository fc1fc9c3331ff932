"""The files that tell Slurm's hooks what they must know without asking the daemon."""

from collections.abc import Collection, Iterable, Mapping

from gpufence_hooks.slurm import NUMBERINGS, OTHER_GRES

from ... import files, gpulist
from ...model import Gpu, Lease
from .gres import Place
from .setup import Setup


def write(lease: Lease, by_place: Mapping[Place, Gpu], setup: Setup, style: str) -> None:
    """The line from which TaskProlog makes a job's CUDA_VISIBLE_DEVICES."""
    # Slurm has one list for all makers' variables, so a job that has both gets NVIDIA's right.
    gpus = [gpu for gpu in lease.gpus if not gpu.amd] or list(lease.gpus)
    visible = gpulist.visible_devices(gpus, style)
    names = dict(zip((gpu.key for gpu in gpus), visible.split(","), strict=False))
    # Slurm counts only gres/gpu, and CUDA every GPU that it can open.
    has_others = any(kind != "gpu" for kind, _ in by_place)
    is_right = setup.constrains_devices and not visible.startswith("GPU-") and not has_others
    words = ["step" if setup.constrains_devices else "host"]
    words.append(gpulist.ROCM if any(gpu.amd for gpu in gpus) else gpulist.CUDA)
    for (kind, position), gpu in by_place.items() if lease.enforced and not is_right else ():
        if gpu.key in names and kind == "gpu":
            words.append(f"{gpu.device if setup.constrains_devices else position}={names[gpu.key]}")
    NUMBERINGS.mkdir(exist_ok=True)
    NUMBERINGS.chmod(0o755)
    files.replace(NUMBERINGS / _name_for(lease), " ".join(words) + "\n", 0o644)


def list_other_gres(node: str, kinds: Collection[str]) -> None:
    """Tells Prolog the GRES for which a job needs a lease, though it has no SLURM_JOB_GPUS."""
    if kinds:
        OTHER_GRES.mkdir(exist_ok=True)
        files.replace(OTHER_GRES / node, " ".join(sorted(kinds)) + "\n", 0o644)
    else:
        (OTHER_GRES / node).unlink(missing_ok=True)


def keep_only(leases: Iterable[Lease]) -> None:
    for name in set(files.names_in(NUMBERINGS)).difference(map(_name_for, leases)):
        (NUMBERINGS / name).unlink(missing_ok=True)


def _name_for(lease: Lease) -> str:
    *_, scope, job = lease.cgroups[0].path.split("/")
    return f"{job}@{scope}"
