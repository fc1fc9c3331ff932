"""From the names that people and schedulers give GPUs, to the GPUs."""

import re
from collections.abc import Iterable, Sequence

from .errors import NeedsNvmlError, RefusedError, UnusableGpuError
from .gpu import Gpu, pci_address

CUDA, ROCM = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
# With ROCm's variable set, a scheduler's values in these would pick among the wrong GPUs.
STALE_BESIDE_ROCM = ("HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")

_INDEX = re.compile(r"(?:cuda)?([0-9]{1,4})")
_NODE = re.compile(r"(?:/dev/)?nvidia([0-9]{1,4})")
_DRM_NODE = re.compile(r"(?:/dev/dri/)?((?:renderd|card)[0-9]{1,7})")
_CAPABILITY = re.compile(r"(?:/dev/nvidia-caps/)?(nvidia-cap[0-9]{1,7})")
_MIG_BY_IDS = re.compile(r"(?:mig-)?([^/]+)/([0-9]{1,4})/([0-9]{1,4})")
_MIG_PREFIX = re.compile(r"(?:gpu-)?(mig-[0-9a-f][0-9a-f-]*)")
_UUID_PREFIX = re.compile(r"(?:gpu-)?([0-9a-f][0-9a-f-]*)")


def resolve_list(text: str, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """The GPUs of a LIST, each once, in PCI order."""
    if text.strip().lower() == "none":
        return ()
    entries = [entry.strip() for entry in text.split(",")]
    if not all(entries):
        raise RefusedError(f"the GPU list {text!r} has an empty entry; for no GPU, say 'none'")
    return in_pci_order((resolve(entry, gpus) for entry in entries), gpus)


def in_pci_order(chosen: Iterable[Gpu], gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    return tuple(sorted(set(chosen), key=gpus.index))


def resolve(entry: str, gpus: Sequence[Gpu]) -> Gpu:
    """Finds the GPU that an entry names, and raises unless it can be leased."""
    gpu = find(entry, gpus)
    if gpu.problem:
        kind = NeedsNvmlError if gpu.minor is None and not gpu.amd else UnusableGpuError
        raise kind(f"cannot lease {entry!r}, which is {gpu}: {gpu.problem}")
    return gpu


def find(entry: str, gpus: Sequence[Gpu]) -> Gpu:
    if "," in entry:
        raise UnusableGpuError(f"name one GPU at a time, not {entry!r}")
    found = matches(entry, gpus)
    if not found and is_mig(entry):
        count = sum(bool(gpu.mig) for gpu in gpus)
        raise NeedsNvmlError(f"unknown MIG instance {entry!r}: this node has {count} of them")
    if not found and _INDEX.fullmatch(entry.lower()) and any(map(_has_unknown_index, gpus)):
        unsure = next(filter(_has_unknown_index, gpus))
        raise NeedsNvmlError(
            f"cannot tell which GPU has nvidia-smi's index {entry!r}, because NVML has not listed "
            f"the one at {unsure.address}: name it by its UUID or its device file"
        )
    if not found:
        whole = [gpu for gpu in gpus if not gpu.mig]
        known = ", ".join(map(str, whole)) or "no GPU to fence, or its driver is not loaded"
        lacks_uuid = _UUID_PREFIX.fullmatch(entry.lower()) and not _INDEX.fullmatch(entry)
        lacks_uuid = lacks_uuid and any(not gpu.uuid and not gpu.amd for gpu in whole)
        kind = NeedsNvmlError if lacks_uuid else UnusableGpuError
        hint = "; amd_gpus says which of AMD's count" if any(gpu.amd for gpu in gpus) else ""
        raise kind(f"unknown GPU {entry!r}: this node has {known}{hint}")
    if len(found) > 1:
        raise UnusableGpuError(
            f"ambiguous GPU {entry!r}: it matches {' and '.join(map(str, found))}"
        )
    return found[0]


def _has_unknown_index(gpu: Gpu) -> bool:
    return gpu.index is None and not gpu.problem


def is_mig(entry: str) -> bool:
    return entry.lower().startswith(("mig-", "gpu-mig-")) or bool(_MIG_BY_IDS.fullmatch(entry))


def matches(entry: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    entry = entry.lower()
    if match := _MIG_BY_IDS.fullmatch(entry):
        parents, ids = matches(match[1], gpus), (int(match[2]), int(match[3]))
        return [g for g in gpus if g.mig and g.mig[1:] == ids and any(map(g.overlaps, parents))]
    if match := _MIG_PREFIX.fullmatch(entry):
        return [gpu for gpu in gpus if (gpu.uuid or "").lower().startswith(match[1])]
    if match := _CAPABILITY.fullmatch(entry):
        return [g for g in gpus if g.mig and (g.device or "").endswith(f"/{match[1]}")]
    gpus = [gpu for gpu in gpus if not gpu.mig]
    if match := _DRM_NODE.fullmatch(entry):
        return [g for g in gpus if any(f.path.lower().endswith(f"/{match[1]}") for f in g.drm)]
    if match := _INDEX.fullmatch(entry):
        return [gpu for gpu in gpus if gpu.index == int(match[1])]
    if match := _NODE.fullmatch(entry):
        return [gpu for gpu in gpus if gpu.minor == int(match[1]) and not gpu.amd]
    if "/" in entry:
        card, _, partition = entry.partition("/")
        return [gpu for gpu in at_address(card, gpus) if gpu.amd and str(gpu.amd[0]) == partition]
    if pci_address(entry):
        return at_address(entry, gpus)[:1]  # an AMD card's first partition goes by its address
    if match := _UUID_PREFIX.fullmatch(entry):
        return [gpu for gpu in gpus if (gpu.uuid or "").lower().startswith(f"gpu-{match[1]}")]
    return []


def at_address(text: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPU at a PCI address, or all the partitions of an AMD card."""
    address = pci_address(text)
    return [gpu for gpu in gpus if address and not gpu.mig and pci_address(gpu.address) == address]


def visible_devices(gpus: Sequence[Gpu], style: str) -> str:
    """Lists one maker's GPUs for a fenced job, whose runtime counts them from 0."""
    # CUDA reaches a MIG instance only by name, and ROCm counts unfenced adapters too.
    by_name = style == "uuid" or any(gpu.amd and gpu.amd.unfenced_before for gpu in gpus)
    if any(gpu.mig for gpu in gpus) or (by_name and all(gpu.uuid for gpu in gpus)):
        return ",".join(gpu.id for gpu in gpus)
    skipped = (gpu.amd.unfenced_before if gpu.amd else 0 for gpu in gpus)
    return ",".join(str(ordinal + more) for ordinal, more in enumerate(skipped))


def unfenced_devices(gpus: Sequence[Gpu]) -> str:
    """Lists one maker's GPUs for a job that can open every GPU."""
    if all(gpu.uuid for gpu in gpus) or any(gpu.mig or gpu.index is None for gpu in gpus):
        return ",".join(gpu.id for gpu in gpus)
    return ",".join(str(gpu.amd.ordinal if gpu.amd else gpu.index) for gpu in gpus)


def variables(gpus: Sequence[Gpu], style: str, fenced: bool = True) -> dict[str, str]:
    """What a job with these GPUs needs in its environment."""

    def listed(chosen: list[Gpu]) -> str:
        return visible_devices(chosen, style) if fenced else unfenced_devices(chosen)

    nvidia, amd = [gpu for gpu in gpus if not gpu.amd], [gpu for gpu in gpus if gpu.amd]
    if not amd:
        return {CUDA: listed(nvidia)}
    # HIP applies CUDA's variable too, to the GPUs that ROCm's has left.
    return {CUDA: listed(nvidia) or ",".join(map(str, range(len(amd)))), ROCM: listed(amd)}
