"""Reads the audit trail back, and picks from it."""

import contextlib
import heapq
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from .. import gpulist, paths
from ..errors import GpufenceError, UnusableGpuError, warn
from ..gpu import Gpu
from . import FORMAT, MOST_LINE_BYTES, PARTS, Record, moment, part

_TYPES = {
    "format": int,
    "time": str,
    "event": str,
    "message": str,
    "gpus": list,
    "quarantined": list,
    "count": int,
    "seconds": float,
}
_NEEDED = {"format", "time", "event", "message"}


def read(since: str = "", with_denials: bool = True) -> Iterator[Record]:
    """Oldest first."""
    files = [paths.AUDIT_LOG, *([paths.DENIAL_LOG] if with_denials else [])]
    merged = heapq.merge(*(_read_parts(path, since) for path in files), key=lambda r: r["time"])
    return (record for record in merged if record["time"] >= since)


def _read_parts(path: Path, since: str) -> Iterator[Record]:
    with contextlib.ExitStack() as stack:
        # All are opened first, newest first: a rotation then shows one twice, and hides none.
        files: dict[int, BinaryIO] = {}
        for age in range(PARTS):
            with contextlib.suppress(FileNotFoundError):
                file = stack.enter_context(part(path, age).open("rb"))
                files.setdefault(os.fstat(file.fileno()).st_ino, file)
        for each in reversed(files.values()):
            if not since or os.fstat(each.fileno()).st_mtime + 1 >= moment(since).timestamp():
                yield from _read_file(each)


def _read_file(file: BinaryIO) -> Iterator[Record]:
    damaged = 0
    for line in iter(lambda: file.readline(MOST_LINE_BYTES), b""):
        if record := _decode(line, file.name):
            yield record
        else:
            damaged += 1
    if damaged:
        warn(f"{file.name} has {damaged} damaged line{'s' * (damaged > 1)}")


def _decode(line: bytes, name: str) -> Record | None:
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        record: Record = json.loads(line)
        if record["format"] > FORMAT:
            raise GpufenceError(
                f"{name} has format {record['format']}, from a newer gpufence; this one reads "
                f"format {FORMAT}"
            )
        is_typed = all(type(record[key]) is _TYPES[key] for key in _TYPES.keys() & record.keys())
        names_gpus = all(type(gpu["id"]) is str for gpu in record.get("gpus", ()))
        if record.keys() >= _NEEDED and is_typed and names_gpus and moment(record["time"]):
            return record
    return None


def concerning(entry: str, present: Sequence[Gpu]) -> Callable[[Record], bool]:
    """A name means what it means now. A GPU that has left the node goes by its UUID."""
    if "," in entry:
        tests = [concerning(each.strip(), present) for each in entry.split(",")]
        return lambda record: any(test(record) for test in tests)
    if gpulist.matches(entry, present):
        wanted = gpulist.find(entry, present)
        return lambda record: any(_overlaps(each, wanted) for each in record.get("gpus", ()))

    def by_uuid(record: Record) -> bool:
        ids = (name for each in record.get("gpus", ()) for name in (each["id"], _card(each)))
        return any(name.lower().startswith(entry.lower()) for name in ids)

    if not entry.lower().startswith(("gpu-", "mig-")) or not any(map(by_uuid, read())):
        raise UnusableGpuError(f"unknown GPU {entry!r}: it is neither on this node nor in the log")
    return by_uuid


def _card(gpu: Record) -> str:
    return str((gpu["mig"]["parent_uuid"] or gpu["pci_address"]) if "mig" in gpu else gpu["id"])


def _overlaps(gpu: Record, wanted: Gpu) -> bool:
    if wanted.mig and "mig" in gpu and (gpu["mig"]["gi"], gpu["mig"]["ci"]) != wanted.mig[1:]:
        return False
    uuid = wanted.mig.parent_uuid if wanted.mig else wanted.uuid
    if uuid and _card(gpu).startswith("GPU-"):
        return _card(gpu) == uuid
    return _card(gpu) == wanted.key if wanted.amd else gpu.get("pci_address") == wanted.address
