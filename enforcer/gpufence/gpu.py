"""A GPU, or the part of one that a job can lease: a MIG instance, or an AMD partition."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

_PCI_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}):([0-9a-f]{2})\.([0-7])", re.I)

EXCLUDED = "the driver excludes it"
_LOST = "it has left the node"

Device = tuple[int, int]  # major and minor
DMA_BUF: Device = (4096, 0)  # stands for any buffer that a driver exported; no major is as high


@functools.lru_cache(maxsize=1024)
def pci_address(text: str) -> tuple[int, ...] | None:
    """Domain, bus, device and function. Tools disagree on width and case, so compare these."""
    match = _PCI_ADDRESS.fullmatch(text)
    return tuple(int(part or "0", 16) for part in match.groups()) if match else None


class DeviceFile(NamedTuple):
    """A device node's path and numbers."""

    path: str
    major: int
    minor: int

    @property
    def device(self) -> Device:
        return self.major, self.minor

    @property
    def is_display(self) -> bool:
        return self.path.startswith("/dev/dri/card")


class Mig(NamedTuple):
    """Names a MIG instance: its GPU, its GPU instance and its compute instance."""

    parent_uuid: str | None
    gi: int
    ci: int


class Amd(NamedTuple):
    """How ROCm sees an AMD GPU or partition."""

    partition: int
    ordinal: int  # ROCm's, outside any fence
    unfenced_before: int  # the adapters that ROCm counts ahead of it inside every fence


@dataclass(frozen=True)
class Gpu:
    """A MIG instance has its parent's address, index and minor."""

    address: str  # on the PCI bus
    index: int | None  # nvidia-smi's, if it has one and that is certain; AMD's GPUs follow
    uuid: str | None
    major: int
    minor: int | None  # of /dev/nvidiaN, or of an AMD GPU's render node
    problem: str | None = None  # why it cannot be leased
    drm: tuple[DeviceFile, ...] = ()
    # An instance's own two, or those of all of a GPU's instances. None if nothing has told.
    capabilities: tuple[DeviceFile, ...] | None = None
    mig: Mig | None = None
    amd: Amd | None = None

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Gpu":
        tuples: dict[str, Any] = {
            name: tuple(DeviceFile(*each) for each in record[name])
            for name in ("drm", "capabilities")
            if record.get(name) is not None
        }
        for name, kind in (("mig", Mig), ("amd", Amd)):
            tuples[name] = None if record.get(name) is None else kind(*record[name])
        gpu = cls(**(record | tuples))
        if not gpu._is_well_typed():
            raise TypeError("a GPU has a field of the wrong type")
        return gpu

    def _is_well_typed(self) -> bool:
        """Admins mend quarantines.json by hand."""
        files = (*self.drm, *(self.capabilities or ()))
        texts: list[object] = [self.address, *(each.path for each in files)]
        numbers: list[object] = [self.major, *(number for each in files for number in each.device)]
        numbers += (*(self.mig or ())[1:], *(self.amd or ()))
        texts_or_none = (self.uuid, self.problem, self.mig and self.mig.parent_uuid)
        return (
            all(isinstance(each, str) for each in texts)
            and all(isinstance(each, int) for each in numbers)
            and all(isinstance(each, str | None) for each in texts_or_none)
            and all(isinstance(each, int | None) for each in (self.index, self.minor))
        )

    @property
    def id(self) -> str:
        if self.mig and not self.uuid:
            return f"MIG-{self.mig.parent_uuid or self.address}/{self.mig.gi}/{self.mig.ci}"
        return self.uuid or self.key

    @property
    def short_id(self) -> str:
        return self.uuid[: None if self.amd else len("GPU-12345678")] if self.uuid else self.key

    @functools.cached_property
    def key(self) -> str:
        """Names the GPU by its place on the node, which needs no UUID."""
        if self.mig:
            return f"{self.address}/{self.mig.gi}/{self.mig.ci}"
        return f"{self.address}/{self.amd.partition}" if self.amd and self.amd[0] else self.address

    @functools.cached_property
    def files(self) -> tuple[DeviceFile, ...]:
        """What a lease on it opens."""
        if self.minor is None:
            return ()
        own = [] if self.amd else [DeviceFile(f"/dev/nvidia{self.minor}", self.major, self.minor)]
        return (*own, *self.drm, *(self.capabilities or ()))

    @functools.cached_property
    def device(self) -> str | None:
        """The file that tells it from all others."""
        if self.mig and self.capabilities:
            return self.capabilities[-1].path
        return next((each.path for each in self.files if each.minor == self.minor), None)

    @property
    def numbers(self) -> Device | None:
        return next((each.device for each in self.files if each.path == self.device), None)

    @functools.cached_property
    def devices(self) -> frozenset[Device]:
        return frozenset(each.device for each in self.files)

    @functools.cached_property
    def marks(self) -> frozenset[Device]:
        """The devices that make whoever opens one a holder. For an instance, not its parent's."""
        if self.mig:
            return frozenset(each.device for each in self.capabilities or ())
        others = self.capabilities or ()
        return frozenset(f.device for f in self.files if not f.is_display and f not in others)

    def is_same(self, other: "Gpu") -> bool:
        if not (self.mig and other.mig):
            return not (self.mig or other.mig) and self._is_on_card_of(other)
        if self.uuid and other.uuid:
            return self.uuid == other.uuid
        is_lost = not (self.capabilities and other.capabilities) and self != other
        return not is_lost and self._is_on_card_of(other) and self.mig[1:] == other.mig[1:]

    def overlaps(self, other: "Gpu") -> bool:
        if self.mig and other.mig:
            return self.is_same(other) or (self.device == other.device and bool(self.marks))
        return self._is_on_card_of(other) or not self.devices.isdisjoint(other.devices)

    def followed(self, present: Sequence["Gpu"]) -> "Gpu":
        """Returns this GPU as it is now. Its numbers can change, and pass to another GPU."""
        found = next(filter(self.is_same, present), None)
        if found and found.minor is not None:
            return replace(found, uuid=found.uuid or self.uuid)
        # What cannot be read takes no GPU from a running job.
        if any(not self.marks.isdisjoint(each.marks) for each in present):
            return self.lost()
        if found or any(each.problem and each.drm and each.drm == self.drm for each in present):
            return self
        parents = (each for each in present if not each.mig and self._is_on_card_of(each))
        unsure = (each for each in parents if each.capabilities is None)
        is_unsure = any(each.minor in (None, self.minor) for each in unsure)
        return self if self.mig and is_unsure else self.lost()

    def lost(self) -> "Gpu":
        return replace(self, minor=None, drm=(), capabilities=(), problem=_LOST)

    def _is_on_card_of(self, other: "Gpu") -> bool:
        """Compares cards by UUID where both have one, and otherwise by PCI address."""
        own, its = (gpu.mig.parent_uuid if gpu.mig else gpu.uuid for gpu in (self, other))
        if own and its:
            return own == its
        if (own and self.problem == _LOST) or (its and other.problem == _LOST):
            return False  # whatever is in its slot now must prove that it is the same
        return self.key == other.key if self.amd or other.amd else self.address == other.address

    @property
    def in_full(self) -> str:
        """For a message about broken hardware. Index, minor and Slurm's IDX can all differ."""
        return str(self) if self.address in str(self) else f"{self} at {self.address}"

    def __str__(self) -> str:
        if self.index is None:
            return f"GPU {self.short_id}"
        instance = f" instance {self.mig.gi}/{self.mig.ci}" if self.mig else ""
        return f"GPU {self.index}{instance} ({self.short_id})"
