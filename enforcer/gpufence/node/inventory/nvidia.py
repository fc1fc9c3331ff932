"""NVIDIA's whole GPUs, from procfs. NVML fills in only what that lacks."""

import contextlib
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ... import files
from ...gpu import Gpu, pci_address
from ..nvml import Survey
from . import drm

DEFAULT_MAJOR = 195  # reserved for NVIDIA, so it can be fenced before the driver loads
LAST_GPU_MINOR = 253  # 254 and 255 are nvidia-modeset and nvidiactl, which everyone shares

_GPUS = "{}/proc/driver/nvidia/gpus"
_DRIVER_NAMES = ("nvidia", "nvidia-frontend")  # from driver 545 on, and before
_MINOR = re.compile(r"[0-9]{1,7}")
_UUID = re.compile(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)


def character_majors(root: Path) -> dict[str, int]:
    """By whole names: nvidia-caps-imex-channels can come before nvidia-caps."""
    section = files.read_text(f"{root}/proc/devices").partition("Block devices:")[0]
    found = re.findall(r"^ *([0-9]{1,4})[ \t]+(nvidia\S*)[ \t]*$", section, re.M)
    return {name: int(number) for number, name in reversed(found)}


def gpu_major(root: Path) -> int:
    majors = character_majors(root)
    return next((majors[name] for name in _DRIVER_NAMES if name in majors), DEFAULT_MAJOR)


def addresses(root: Path) -> list[str]:
    """In PCI order."""
    found = filter(pci_address, files.names_in(_GPUS.format(root)))
    return sorted(found, key=lambda each: pci_address(each) or ())


def identities(root: Path) -> list[tuple[str, int]]:
    """A GPU that is bound again gets a new folder."""
    found = []
    for address in addresses(root):
        with contextlib.suppress(OSError):
            found.append((address, os.stat(f"{_GPUS.format(root)}/{address}").st_ino))
    return found


def read_gpus(root: Path, adapters: list[drm.Adapter], survey: Survey) -> list[Gpu]:
    major = gpu_major(root)
    gpus: list[Gpu] = []
    for address in addresses(root):
        gpu = _read_gpu(root, address, major, sum(gpu.index is not None for gpu in gpus), survey)
        gpus.append(replace(gpu, drm=drm.files_at(gpu.address, adapters)))

    minors = Counter(gpu.minor for gpu in gpus if gpu.minor is not None)
    uuids = Counter(gpu.uuid for gpu in gpus)
    return [
        replace(
            gpu,
            uuid=gpu.uuid if uuids[gpu.uuid] == 1 else None,
            problem="the driver gives another GPU the same minor"
            if minors[gpu.minor or 0] > 1 and gpu.minor is not None
            else gpu.problem,
        )
        for gpu in gpus
    ]


def _read_gpu(root: Path, address: str, major: int, index: int, survey: Survey) -> Gpu:
    path = f"{_GPUS.format(root)}/{address}/information"
    try:
        text = files.read_text(path)
    except OSError as error:
        # It keeps its index, or every later GPU would answer to the wrong one.
        return Gpu(address, index, None, major, None, f"cannot read {path}: {error.strerror}")

    lines = (line.partition(":") for line in text.splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    uuid = fields["GPU UUID"] if _UUID.fullmatch(fields.get("GPU UUID", "")) else None
    number = _MINOR.fullmatch(fields.get("Device Minor", ""))
    minor = int(number[0]) if number else None
    if card := survey.card(address, uuid, minor):
        uuid, minor = card.uuid, card.minor
    if "Yes" in (fields.get("GPU Excluded"), fields.get("Blacklisted")):
        return Gpu(address, None, uuid, major, None, "the driver excludes it")
    if minor is None or minor > LAST_GPU_MINOR:
        return Gpu(address, index, uuid, major, None, f"{path} gives no usable Device Minor")
    return Gpu(address, index, uuid, major, minor)
