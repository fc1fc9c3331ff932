"""From Slurm's GPU numbers to GPUs. Each is a position in slurmd's merged list, not a minor."""

import contextlib
import os
import re
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import NeedsNvmlError, SchedulerError, UnusableGpuError
from ...gpu import Device, Gpu
from ...node import inventory
from . import hostlist

SHARED_KINDS = ("shard", "mps")

_RECORD = re.compile(r"\bGres Name=(\S+)(.*)")
_FIELDS = re.compile(r" Type=(\S+) Count=([0-9]{1,20})(?: (?:.*?\bFile=(\S+))?|$)")

Files = list[str]  # those of one position
Place = tuple[str, int]  # a GRES name, and a position in its list


class DeviceList(NamedTuple):
    """The devices that one slurmd hands out."""

    files: list[Files]  # of gres/gpu, by position. Shards and MPS use the same positions.
    can_share: bool
    types: Sequence[str] = ()  # by position
    others: Mapping[str, list[Files]] = {}  # of each other GRES that has files, by its name

    @property
    def has_one_type(self) -> bool:
        return len(set(self.types)) == 1

    def places(self) -> list[Place]:
        lists = {"gpu": self.files, **self.others}
        return [(kind, at) for kind, listed in lists.items() for at in range(len(listed))]


def parse(output: str) -> DeviceList:
    """What `slurmd -G` prints. Its Index= is only the end of a file's name."""
    lists: dict[str, list[Files]] = {"gpu": []}
    types: list[str] = []
    can_share = False
    for name, rest in _RECORD.findall(output):
        kind = name.lower() if name.lower() in ("gpu", *SHARED_KINDS) else name
        # To pass over it would give its position to the next GPU.
        if not (fields := _FIELDS.match(rest)):
            raise SchedulerError(f"cannot read slurmd -G's record {(name + rest)[:200]!r}")
        model, count, pattern = fields.groups()
        if kind in SHARED_KINDS:
            can_share = can_share or int(count) > 0
        elif pattern and pattern != "(null)":
            positions = _positions_in(pattern, int(count), kind)
            lists.setdefault(kind, []).extend(positions)
            types += [model] * len(positions) if kind == "gpu" else []
    return DeviceList(lists.pop("gpu"), can_share, types, lists)


def _positions_in(pattern: str, count: int, kind: str) -> list[Files]:
    if "\0" in pattern:
        raise SchedulerError(f"slurmd -G names the file {pattern[:200]!r}")
    files = hostlist.expand(pattern)
    if count == 1:
        return [files]  # perhaps MultipleFiles
    if count != len(files) and kind == "gpu":
        raise SchedulerError(f"slurmd -G counts {count} GPUs in {pattern}")
    return [[file] for file in files]


def resolve(place: Place, devices: DeviceList, gpus: Sequence[Gpu]) -> Gpu | None:
    """The GPU or instance at a position. None if the guard leaves all of its files alone."""
    kind, position = place
    listed = devices.files if kind == "gpu" else devices.others.get(kind, [])
    label = "GPU" if kind == "gpu" else kind
    if position >= len(listed):
        raise UnusableGpuError(
            f"Slurm names {label} {position}, and slurmd -G lists {len(listed)} with a file"
        )
    name = f"Slurm's {label} {position} ({', '.join(listed[position])})"
    numbers = set()
    for file in listed[position]:
        # Another GRES can have any kind of file, such as a disk.
        if kind == "gpu" or Path(file).is_char_device():
            numbers.add(_device_numbers(file, name))
    if not (fenced := inventory.fenced_among(numbers, gpus)):
        return None
    gpu = _owner_of(fenced, gpus, name)
    if gpu.problem:
        raise UnusableGpuError(f"cannot lease {name}, which is {gpu}: {gpu.problem}")
    return gpu


def _owner_of(fenced: set[Device], gpus: Sequence[Gpu], name: str) -> Gpu:
    """The one GPU that has all of these files, or its instance if they include a capability."""
    whole = [gpu for gpu in gpus if not gpu.mig]
    is_unsure = any(gpu.minor is None or gpu.capabilities is None for gpu in whole)
    error = NeedsNvmlError if is_unsure else UnusableGpuError
    own_files = {g: g.devices - {f.device for f in g.capabilities or ()} for g in whole}
    cards = [gpu for gpu in whole if fenced & own_files[gpu]]
    capabilities = fenced.difference(*own_files.values())
    if len(cards) == 1 and not capabilities:
        return cards[0]
    instances = [gpu for gpu in gpus if gpu.mig and capabilities and capabilities <= gpu.marks]
    if len(instances) == 1 and all(map(instances[0].overlaps, cards)):
        return instances[0]
    if len(cards) == 1 and len(instances) < 2:
        # Some releases of Slurm looked capabilities up by the GPU's index.
        raise error(
            f"{name} has the capabilities of no MIG instance of {cards[0]}: they go by its minor, "
            "and slurmd must be restarted after a change to MIG"
        )
    raise error(f"{name} is not one GPU of /proc/driver/nvidia/gpus, nor one MIG instance")


def leasable(devices: DeviceList, gpus: Sequence[Gpu]) -> dict[Place, Gpu]:
    """The GPU at each position that has one which can be leased."""
    found = {}
    for place in devices.places():
        with contextlib.suppress(UnusableGpuError):
            if gpu := resolve(place, devices, gpus):
                found[place] = gpu
    return found


def other_kinds_with_gpus(devices: DeviceList, gpus: Sequence[Gpu]) -> set[str]:
    """The GRES besides gpu that hand out a fenced device, whether or not it can be leased."""

    def is_fenced(place: Place) -> bool:
        try:
            return resolve(place, devices, gpus) is not None
        except UnusableGpuError:
            return True

    return {place[0] for place in devices.places() if place[0] != "gpu" and is_fenced(place)}


def _device_numbers(file: str, name: str) -> Device:
    try:
        status = os.stat(file)
    except OSError as error:
        raise UnusableGpuError(f"cannot find {name}: {error.strerror}") from error
    if not stat.S_ISCHR(status.st_mode):
        raise UnusableGpuError(f"{name} is not a character device")
    return os.major(status.st_rdev), os.minor(status.st_rdev)
