"""NVIDIA's whole GPUs, from procfs. NVML fills in only what that lacks."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ... import files
from ...gpu import EXCLUDED, Device, Gpu, pci_address
from ..nvml import Survey, Tally
from . import drm

DEFAULT_MAJOR = 195  # reserved for NVIDIA, so it can be fenced before the driver loads
LAST_GPU_MINOR = 253  # 254 and 255 are nvidia-modeset and nvidiactl, which everyone shares

_GPUS = "{}/proc/driver/nvidia/gpus"
_SHARED_MINORS = (254, 255)
_DRIVER_NAMES = ("nvidia", "nvidia-frontend")  # from driver 545 on, and before
_MINOR = re.compile(r"[0-9]{1,7}")
_UUID = re.compile(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
_NOT_STARTED = "NVML does not list it, so the driver has failed to start it"

# The text of each GPU's `information` file, or why it cannot be read, by address in PCI order.
Information = Mapping[str, str | OSError]


class _Entry(NamedTuple):
    """One GPU's folder in procfs."""

    gpu: Gpu
    never_started: bool = False  # the driver knows neither its model nor its UUID


def character_majors(root: Path) -> dict[str, int]:
    """Maps whole names to majors: nvidia-caps-imex-channels can precede nvidia-caps."""
    section = files.read_text(f"{root}/proc/devices").partition("Block devices:")[0]
    found = re.findall(r"^ *([0-9]{1,4})[ \t]+(nvidia\S*)[ \t]*$", section, re.M)
    return {name: int(number) for number, name in reversed(found)}


def gpu_major(root: Path) -> int:
    majors = character_majors(root)
    return next((majors[name] for name in _DRIVER_NAMES if name in majors), DEFAULT_MAJOR)


def shared_devices(root: Path) -> set[Device]:
    """nvidiactl, nvidia-modeset and nvidia-uvm, which belong to no one GPU."""
    found = {(gpu_major(root), minor) for minor in _SHARED_MINORS}
    if (major := character_majors(root).get("nvidia-uvm")) is not None:
        found.add((major, 0))
    return found


def is_numa(root: Path, address: str) -> bool:
    """Whether a GPU's memory is a NUMA node of the machine, as on a GH200."""
    return "numa_status" in files.names_in(f"{_GPUS.format(root)}/{address}")


def addresses(root: Path) -> list[str]:
    """Lists the GPUs' addresses in PCI order."""
    found = filter(pci_address, files.names_in(_GPUS.format(root)))
    return sorted(found, key=lambda each: pci_address(each) or ())


def identities(root: Path) -> list[tuple[str, int]]:
    """A GPU that is bound again gets a new folder."""
    found = []
    for address in addresses(root):
        with contextlib.suppress(OSError):
            found.append((address, os.stat(f"{_GPUS.format(root)}/{address}").st_ino))
    return found


def read_information(root: Path) -> Information:
    """Reads each GPU's file. Before driver 590, that waits for any job's slow exit."""
    found: dict[str, str | OSError] = {}
    for address in addresses(root):
        try:
            found[address] = files.read_text(_information_path(root, address))
        except OSError as error:
            found[address] = error
    return found


def _information_path(root: Path, address: str) -> str:
    return f"{_GPUS.format(root)}/{address}/information"


def read_gpus(
    root: Path, information: Information, adapters: list[drm.Adapter], survey: Survey
) -> list[Gpu]:
    major = gpu_major(root)
    entries = [_parse(root, address, text, major, survey) for address, text in information.items()]
    gpus = [
        replace(gpu, drm=drm.files_at(gpu.address, adapters))
        for gpu in _with_indices(entries, survey.tally, root)
    ]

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


def _with_indices(entries: list[_Entry], tally: Tally | None, root: Path) -> Iterator[Gpu]:
    """Gives each GPU nvidia-smi's index, which counts in PCI order the GPUs that NVML lists.

    After a GPU that NVML may or may not list, no index is certain, and so none is given.
    """
    candidates = [entry.gpu for entry in entries if entry.gpu.problem != EXCLUDED]
    unnamed = [gpu for gpu in candidates if tally and gpu.address in tally.unnamed]
    # NVML also leaves out the GPUs that its caller may not open.
    if any(_is_closed_to_us(gpu, root) for gpu in unnamed):
        tally = None
    index: int | None = 0
    for gpu, never_started in entries:
        if gpu not in candidates:
            yield gpu
        elif tally and gpu in unnamed and not tally.failed:
            yield gpu if gpu.uuid else replace(gpu, problem=_NOT_STARTED)
        else:
            is_in_doubt = gpu in unnamed and tally.failed < len(unnamed) if tally else never_started
            index = None if is_in_doubt else index
            yield replace(gpu, index=index)
            index = None if index is None else index + 1


def _is_closed_to_us(gpu: Gpu, root: Path) -> bool:
    file = root / f"dev/nvidia{gpu.minor}"
    return file.exists() and not os.access(file, os.R_OK | os.W_OK)


def _parse(root: Path, address: str, text: str | OSError, major: int, survey: Survey) -> _Entry:
    path = _information_path(root, address)
    if isinstance(text, OSError):
        return _Entry(Gpu(address, None, None, major, None, f"cannot read {path}: {text.strerror}"))

    lines = (line.partition(":") for line in text.splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    uuid = fields["GPU UUID"] if _UUID.fullmatch(fields.get("GPU UUID", "")) else None
    number = _MINOR.fullmatch(fields.get("Device Minor", ""))
    minor = int(number[0]) if number else None
    if card := survey.card(address, uuid, minor):
        uuid, minor = card.uuid, card.minor
    problem = None
    if "Yes" in (fields.get("GPU Excluded"), fields.get("Blacklisted")):
        minor, problem = None, EXCLUDED
    elif minor is None or minor > LAST_GPU_MINOR:
        minor, problem = None, f"{path} gives no usable Device Minor"
    never_started = not uuid and fields.get("Model") == "Unknown"
    return _Entry(Gpu(address, None, uuid, major, minor, problem), never_started)
