"""A process's mount table."""

import os
import re
from pathlib import Path
from typing import NamedTuple


class Mount(NamedTuple):
    """One line of a mount table."""

    id: int
    device: str
    root: str  # the part of the filesystem that it shows
    point: Path
    kind: str


def table(pid: int | str = "self") -> list[Mount]:
    mounts = []
    for line in os.fsdecode(Path(f"/proc/{pid}/mountinfo").read_bytes()).split("\n")[:-1]:
        fields = [_unescape(field) for field in line.split(" ")]
        kind = fields[fields.index("-", 6) + 1]
        mounts.append(Mount(int(fields[0]), fields[2], fields[3], Path(fields[4]), kind))
    return mounts


def visible(kind: str) -> list[Mount]:
    """The mounts of one kind that no later mount covers."""
    return [mount for mount in table() if mount.kind == kind and _id_at(mount.point) == mount.id]


def _id_at(path: Path) -> int | None:
    try:
        fd = os.open(path, os.O_PATH)
    except OSError:
        return None
    try:
        match = re.search(r"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{fd}").read_text())
        return int(match[1]) if match else None
    finally:
        os.close(fd)


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
