"""The node's GPUs, from procfs and sysfs. They are read afresh: the hardware can change."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...gpu import EXCLUDED, Device, Gpu, pci_address
from ..nvml import Card, Survey
from . import amd, drm, mig, nvidia

_ROOT = Path("/")

AmdChoice = Collection[str] | str  # as amd_gpus in the configuration


class DeviceRange(NamedTuple):
    """A run of minors under one major, to be fenced."""

    major: int
    first_minor: int
    last_minor: int

    def includes(self, major: int, minor: int) -> bool:
        return major == self.major and self.first_minor <= minor <= self.last_minor


def read_gpus(
    amd_gpus: AmdChoice = "headless",
    survey: Survey | None = None,
    root: Path = _ROOT,
    adapters: list[drm.Adapter] | None = None,
    information: nvidia.Information | None = None,
) -> list[Gpu]:
    """Lists NVIDIA's GPUs in PCI order, each before its instances, and then AMD's.

    Unless `information` is given, it can block for as long as the driver is stuck.
    """
    adapters = drm.read_adapters(root) if adapters is None else adapters
    information = read_information(root) if information is None else information
    whole = nvidia.read_gpus(root, information, adapters, survey or Survey())
    found = mig.with_instances(whole, survey or Survey(), root)
    first = sum(gpu.problem != EXCLUDED for gpu in whole)
    others = amd.read_gpus(root, adapters, amd_gpus)
    return found + [replace(gpu, index=index) for index, gpu in enumerate(others, first)]


def gpu_folders(root: Path = _ROOT) -> list[tuple[str, int]]:
    return nvidia.identities(root)


def read_information(root: Path = _ROOT) -> nvidia.Information:
    return nvidia.read_information(root)


def fenced_ranges(amd_gpus: AmdChoice = "headless", root: Path = _ROOT) -> tuple[DeviceRange, ...]:
    """Lists the devices to fence. It reads no file that a stuck driver would hold up."""
    adapters = drm.read_adapters(root)
    files = [file for address in nvidia.addresses(root) for file in drm.files_at(address, adapters)]
    files += (file for gpu in amd.read_gpus(root, adapters, amd_gpus) for file in gpu.drm)
    ranges = _nvidia_ranges(root)
    for major, minor in sorted({file.device for file in files}):
        if ranges[-1].includes(major, minor - 1):
            ranges[-1] = ranges[-1]._replace(last_minor=max(minor, ranges[-1].last_minor))
        else:
            ranges.append(DeviceRange(major, minor, minor))
    return tuple(ranges)


def fenced_among(devices: Collection[Device], gpus: Iterable[Gpu]) -> set[Device]:
    """Picks the devices that the guard closes: these GPUs' files, and NVIDIA's minors."""
    known = {device for gpu in gpus for device in gpu.devices}
    spans = _nvidia_ranges(_ROOT)
    return {each for each in devices if each in known or any(s.includes(*each) for s in spans)}


def _nvidia_ranges(root: Path) -> list[DeviceRange]:
    ranges = [DeviceRange(nvidia.gpu_major(root), 0, nvidia.LAST_GPU_MINOR)]
    if (major := mig.capability_major(root)) is not None:
        ranges.append(DeviceRange(major, *mig.capability_span(root)))
    return ranges


class Fingerprint(NamedTuple):
    """Shows that the hardware has changed, without waking a GPU. MIG raises no uevent."""

    folders: list[tuple[str, int]]
    instances: list[tuple[int, int, int]]
    adapters: list[drm.Adapter]
    rest: object

    @classmethod
    def take(cls, root: Path = _ROOT) -> "Fingerprint":
        rest = (nvidia.character_majors(root), amd.generation(root))
        return cls(nvidia.identities(root), mig.listing(root), drm.read_adapters(root), rest)

    def of(self, card: Card) -> object:
        """What NVML said of a card holds for as long as this does."""
        folders = [
            each for each in self.folders if pci_address(each[0]) == pci_address(card.address)
        ]
        return folders, [each for each in self.instances if each[0] == card.minor]
