"""What a bug report needs to show of the driver."""

import contextlib
import os
import stat
from pathlib import Path

from .. import files

_TEXTS = (
    "proc/devices",
    "proc/driver/nvidia/version",
    "proc/driver/nvidia/params",
    "proc/driver/nvidia/gpus/*/information",
    "proc/driver/nvidia/gpus/*/numa_status",
    "proc/driver/nvidia/capabilities/gpu*/mig/gi*/access",
    "proc/driver/nvidia/capabilities/gpu*/mig/gi*/ci*/access",
    "proc/driver/nvidia-caps/mig-minors",
    "sys/class/drm/*/dev",
    "sys/class/kfd/kfd/topology/nodes/*/properties",
)
_NODES = ("dev/nvidia*", "dev/nvidia*/*", "dev/dri/*", "dev/kfd")
_MOST_CHARACTERS = 4096
_PTY_MAJORS = range(136, 144)


def read() -> dict[str, str]:
    """Maps each path to the start of its text, or for a device to its mode and numbers."""
    found = {}
    for path in _matching(_TEXTS):
        with contextlib.suppress(OSError):
            found[str(path)] = files.read_text(path)[:_MOST_CHARACTERS]
    for name, status in _devices().items():
        numbers = f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
        found[name] = f"{stat.filemode(status.st_mode)} {status.st_uid}:{status.st_gid} {numbers}"
    return found


def are_stand_ins() -> bool:
    return any(os.major(each.st_rdev) in _PTY_MAJORS for each in _devices().values())


def _devices() -> dict[str, os.stat_result]:
    return {str(path): path.stat() for path in _matching(_NODES) if path.is_char_device()}


def _matching(patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(Path("/").glob(pattern))]
