"""From Slurm's GPU numbers to GPUs. Each is a position in slurmd's merged list, not a minor."""

import os
import re
import stat
from collections.abc import Sequence
from typing import NamedTuple

from ...errors import NeedsNvmlError, SchedulerError, UnusableGpuError
from ...gpu import Device, Gpu
from ...node import inventory
from . import hostlist

SHARED_KINDS = ("shard", "mps")

_RECORD = re.compile(r"\bGres Name=(\S+)(.*)")
_FIELDS = re.compile(r" Type=\S+ Count=([0-9]{1,20})(?: (?:.*?\bFile=(\S+))?|$)")


class DeviceList(NamedTuple):
    files: list[list[str]]  # by position. Shards and MPS use the same positions.
    can_share: bool


def parse(output: str) -> DeviceList:
    """What `slurmd -G` prints. Its Index= is only the end of a file's name."""
    positions: list[list[str]] = []
    can_share = False
    for kind, rest in _RECORD.findall(output):
        if kind.lower() not in ("gpu", *SHARED_KINDS):
            continue
        # To pass over it would give its position to the next GPU.
        if not (fields := _FIELDS.match(rest)):
            raise SchedulerError(f"cannot read slurmd -G's record {(kind + rest)[:200]!r}")
        count, pattern = fields.groups()
        can_share = can_share or (kind.lower() in SHARED_KINDS and int(count) > 0)
        if kind.lower() != "gpu" or not pattern:
            continue
        if "\0" in pattern:
            raise SchedulerError(f"slurmd -G names the file {pattern[:200]!r}")
        files = hostlist.expand(pattern)
        if int(count) == len(files):
            positions += ([file] for file in files)
        elif int(count) == 1:
            positions.append(files)  # MultipleFiles
        else:
            raise SchedulerError(f"slurmd -G counts {count} GPUs in {pattern}")
    return DeviceList(positions, can_share)


def resolve(position: int, devices: DeviceList, gpus: Sequence[Gpu]) -> Gpu | None:
    """None for a GPU that the guard leaves alone."""
    if position >= len(devices.files):
        raise UnusableGpuError(
            f"Slurm names GPU {position}, and slurmd -G lists {len(devices.files)} with a file"
        )
    files = devices.files[position]
    name = f"Slurm's GPU {position} ({', '.join(files)})"
    numbers = {_device_numbers(file, name) for file in files}
    found = [gpu for gpu in gpus if not gpu.mig and (gpu.major, gpu.minor) in numbers]
    found = found or [gpu for gpu in gpus if gpu.amd and numbers & {f.device for f in gpu.drm}]
    if not found and not inventory.names_a_gpu(numbers):
        return None
    if len(found) != 1:
        kind = NeedsNvmlError if any(gpu.minor is None for gpu in gpus) else UnusableGpuError
        raise kind(f"{name} is not one GPU of /proc/driver/nvidia/gpus")
    [gpu] = found
    if capabilities := {_device_numbers(file, name) for file in files if "nvidia-cap" in file}:
        gpu = _instance(gpu, capabilities, gpus, name)
    if gpu.problem:
        raise UnusableGpuError(f"cannot lease {name}, which is {gpu}: {gpu.problem}")
    return gpu


def _instance(parent: Gpu, capabilities: set[Device], gpus: Sequence[Gpu], name: str) -> Gpu:
    for gpu in gpus:
        if gpu.mig and gpu.marks == capabilities and gpu.overlaps(parent):
            return gpu
    # Some releases of Slurm looked capabilities up by the GPU's index.
    raise NeedsNvmlError(
        f"{name} has the capabilities of no MIG instance of {parent}: they go by its minor, "
        "and slurmd must be restarted after a change to MIG"
    )


def leasable(devices: DeviceList, gpus: Sequence[Gpu]) -> list[Gpu | None]:
    """By position."""

    def at(position: int) -> Gpu | None:
        try:
            return resolve(position, devices, gpus)
        except UnusableGpuError:
            return None

    return [at(position) for position in range(len(devices.files))]


def _device_numbers(file: str, name: str) -> Device:
    try:
        status = os.stat(file)
    except OSError as error:
        raise UnusableGpuError(f"cannot find {name}: {error.strerror}") from error
    if not stat.S_ISCHR(status.st_mode):
        raise UnusableGpuError(f"{name} is not a character device")
    return os.major(status.st_rdev), os.minor(status.st_rdev)
