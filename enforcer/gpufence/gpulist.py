"""From the names that people and schedulers give GPUs, to the GPUs."""

import re
from collections.abc import Iterable, Sequence

from .errors import RefusedError, UnusableGpuError
from .model import Gpu, pci_address

_INDEX = re.compile(r"(?:cuda)?([0-9]{1,4})")
_NODE = re.compile(r"(?:/dev/)?nvidia([0-9]{1,4})")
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
    """One that can be leased."""
    gpu = find(entry, gpus)
    if gpu.problem:
        raise UnusableGpuError(f"cannot lease {entry!r}, which is {gpu}: {gpu.problem}")
    return gpu


def find(entry: str, gpus: Sequence[Gpu]) -> Gpu:
    if "," in entry:
        raise UnusableGpuError(f"name one GPU at a time, not {entry!r}")
    if is_mig(entry):
        raise UnusableGpuError(f"{entry!r} is a MIG instance, and gpufence leases whole GPUs only")
    found = matches(entry, gpus)
    if not found:
        known = ", ".join(map(str, gpus)) or "no NVIDIA GPU, or its driver is not loaded"
        raise UnusableGpuError(f"unknown GPU {entry!r}: this node has {known}")
    if len(found) > 1:
        raise UnusableGpuError(
            f"ambiguous GPU {entry!r}: it matches {' and '.join(map(str, found))}"
        )
    return found[0]


def is_mig(entry: str) -> bool:
    return entry.lower().startswith(("mig-", "gpu-mig-"))


def matches(entry: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    entry = entry.lower()
    if match := _INDEX.fullmatch(entry):
        return [gpu for gpu in gpus if gpu.index == int(match[1])]
    if match := _NODE.fullmatch(entry):
        return [gpu for gpu in gpus if gpu.minor == int(match[1])]
    if address := pci_address(entry):
        return [gpu for gpu in gpus if pci_address(gpu.address) == address]
    if match := _UUID_PREFIX.fullmatch(entry):
        return [gpu for gpu in gpus if (gpu.uuid or "").lower().startswith(f"gpu-{match[1]}")]
    return []


def visible_devices(gpus: Sequence[Gpu], style: str) -> str:
    """CUDA_VISIBLE_DEVICES inside a fence, where CUDA numbers what it can open from 0."""
    if style == "uuid" and all(gpu.uuid for gpu in gpus):
        return ",".join(gpu.id for gpu in gpus)
    return ",".join(str(ordinal) for ordinal in range(len(gpus)))


def unfenced_devices(gpus: Sequence[Gpu]) -> str:
    """CUDA_VISIBLE_DEVICES where every GPU can be opened."""
    if all(gpu.uuid for gpu in gpus):
        return ",".join(gpu.id for gpu in gpus)
    return ",".join(str(gpu.index) for gpu in gpus)
