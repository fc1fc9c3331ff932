"""From Slurm's GPU numbers to GPUs. Each is a position in slurmd's merged list, not a minor."""

import os
import re
import stat
from collections.abc import Sequence
from typing import NamedTuple

from ...errors import SchedulerError, UnusableGpuError
from ...model import Gpu
from ...node import inventory
from . import hostlist

SHARED_KINDS = ("shard", "mps")

_RECORD = re.compile(r"\bGres Name=(\S+) Type=\S+ Count=(\d+) (?:.*?\bFile=(\S+))?")


class DeviceList(NamedTuple):
    files: list[list[str]]  # by position. Shards and MPS use the same positions.
    can_share: bool


def parse(output: str) -> DeviceList:
    """What `slurmd -G` prints. Its Index= is only the end of a file's name."""
    positions: list[list[str]] = []
    can_share = False
    for kind, count, pattern in _RECORD.findall(output):
        can_share = can_share or (kind.lower() in SHARED_KINDS and int(count) > 0)
        if kind.lower() != "gpu" or not pattern:
            continue
        files = hostlist.expand(pattern)
        if int(count) == len(files):
            positions += ([file] for file in files)
        elif int(count) == 1:
            positions.append(files)  # MultipleFiles
        else:
            raise SchedulerError(f"slurmd -G counts {count} GPUs in {pattern}")
    return DeviceList(positions, can_share)


def resolve(position: int, devices: DeviceList, gpus: Sequence[Gpu]) -> Gpu | None:
    """None for another maker's GPU, which the guard leaves alone."""
    if position >= len(devices.files):
        raise UnusableGpuError(
            f"Slurm names GPU {position}, and slurmd -G lists {len(devices.files)} with a file"
        )
    files = devices.files[position]
    name = f"Slurm's GPU {position} ({', '.join(files)})"
    if any("nvidia-cap" in file for file in files):
        raise UnusableGpuError(f"{name} is a MIG instance, and gpufence leases whole GPUs only")
    major = inventory.gpu_major()
    numbers = {_device_numbers(file, name) for file in files}
    minors = [each for kind, each in numbers if kind == major and each <= inventory.LAST_GPU_MINOR]
    if not minors:
        return None
    found = [gpu for gpu in gpus if gpu.minor in minors]
    if len(minors) > 1 or not found:
        raise UnusableGpuError(f"{name} is not one GPU of /proc/driver/nvidia/gpus")
    if found[0].problem:
        raise UnusableGpuError(f"cannot lease {name}, which is {found[0]}: {found[0].problem}")
    return found[0]


def leasable(devices: DeviceList, gpus: Sequence[Gpu]) -> list[Gpu | None]:
    """By position."""

    def at(position: int) -> Gpu | None:
        try:
            return resolve(position, devices, gpus)
        except UnusableGpuError:
            return None

    return [at(position) for position in range(len(devices.files))]


def _device_numbers(file: str, name: str) -> tuple[int, int]:
    try:
        status = os.stat(file)
    except OSError as error:
        raise UnusableGpuError(f"cannot find {name}: {error.strerror}") from error
    if not stat.S_ISCHR(status.st_mode):
        raise UnusableGpuError(f"{name} is not a character device")
    return os.major(status.st_rdev), os.minor(status.st_rdev)
