"""The node's whole GPUs, from procfs. It is read afresh each time: the driver may load late."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ..model import Gpu, pci_address

DEFAULT_MAJOR = 195  # reserved for NVIDIA, so it can be fenced before the driver loads
LAST_GPU_MINOR = 253  # 254 and 255 are nvidia-modeset and nvidiactl, which everyone shares

_PROC = Path("/proc")
_DRIVER_NAMES = ("nvidia", "nvidia-frontend")  # from driver 545 on, and before
_UUID = re.compile(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)


def gpu_major(proc: Path = _PROC) -> int:
    character_devices = (proc / "devices").read_text().partition("Block devices:")[0]
    for number, name in re.findall(r"^ *(\d+)\s+(\S+)\s*$", character_devices, re.M):
        if name in _DRIVER_NAMES:
            return int(number)
    return DEFAULT_MAJOR


def read_gpus(proc: Path = _PROC) -> list[Gpu]:
    """In PCI order. It can block for as long as the driver is stuck."""
    major = gpu_major(proc)
    folders = [each for each in (proc / "driver/nvidia/gpus").glob("*") if pci_address(each.name)]
    gpus: list[Gpu] = []
    for folder in sorted(folders, key=lambda each: pci_address(each.name) or ()):
        gpus.append(_read_gpu(folder, major, sum(gpu.index is not None for gpu in gpus)))

    claims = Counter(gpu.minor for gpu in gpus if gpu.minor is not None)
    return [
        replace(gpu, problem="the driver gives another GPU the same minor")
        if gpu.minor is not None and claims[gpu.minor] > 1
        else gpu
        for gpu in gpus
    ]


def _read_gpu(folder: Path, major: int, index: int) -> Gpu:
    path = folder / "information"
    try:
        text = path.read_text(errors="replace")
    except OSError as error:
        # It keeps its index, or every later GPU would answer to the wrong one.
        return Gpu(folder.name, index, None, major, None, f"cannot read {path}: {error.strerror}")

    lines = (line.partition(":") for line in text.splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    uuid = fields["GPU UUID"] if _UUID.fullmatch(fields.get("GPU UUID", "")) else None
    minor = fields.get("Device Minor", "")
    if "Yes" in (fields.get("GPU Excluded"), fields.get("Blacklisted")):
        return Gpu(folder.name, None, uuid, major, None, "the driver excludes it")
    if not minor.isdecimal() or int(minor) > LAST_GPU_MINOR:
        return Gpu(folder.name, index, uuid, major, None, f"{path} gives no usable Device Minor")
    return Gpu(folder.name, index, uuid, major, int(minor))
