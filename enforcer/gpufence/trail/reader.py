"""Reads the audit trail back, and picks from it."""

import contextlib
import functools
import heapq
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .. import gpulist, paths
from ..errors import GpufenceError, UnusableGpuError, warn
from ..gpu import Gpu, Mig
from ..names import Names
from . import FORMAT, MOST_LINE_BYTES, PARTS, Record, moment, part

_TEXT_OR_NONE = (str, type(None))
_TYPES: dict[str, tuple[type, ...]] = {
    "format": (int,),
    "time": (str,),
    "event": (str,),
    "message": (str,),
    "gpus": (list,),
    "quarantined": (list,),
    "count": (int,),
    "seconds": (float,),
    "by_admin": (bool,),
    "job": _TEXT_OR_NONE,
    "user": _TEXT_OR_NONE,
    "since": _TEXT_OR_NONE,
    "node": (str,),
    "began": (str,),
    "sampled_seconds": (float,),
    "held_seconds": (list,),
    **dict.fromkeys(Names._fields, _TEXT_OR_NONE),
}
_NEEDED = {"format", "time", "event", "message"}
_MIG_KEYS = set(Mig._fields)
# As `stamp` writes it, so that it sorts as text, and in years that every time zone can show.
_STAMP = re.compile(r"[1-8]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z", re.ASCII)
_START = re.compile(
    rb'\{"format": 1, "time": "(' + _STAMP.pattern.encode() + rb')", "event": "(\w+)"'
)
_MOST_SECONDS = 1e9
_JSON = json.JSONDecoder(parse_constant=int)  # which refuses NaN: `log --json` must print JSON


class Line(NamedTuple):
    """A record that is not yet decoded, which takes most of the time of reading."""

    time: bytes
    event: bytes
    text: bytes

    def record(self) -> Record | None:
        return decode(self.text, "the audit trail")


def read(since: str = "", with_denials: bool = True) -> Iterator[Record]:
    """Yields the records, oldest first."""

    def of(path: Path) -> Iterator[Record]:
        return (each for file in _parts(path, since) for each in read_file(file, file.name))

    files = [paths.AUDIT_LOG, *([paths.DENIAL_LOG] if with_denials else [])]
    merged = heapq.merge(*map(of, files), key=lambda r: r["time"])
    return (record for record in merged if record["time"] >= since)


def lines(warns: bool = True) -> Iterator[Line]:
    """Yields all but the denials, in the order of their writing."""
    for file in _parts(paths.AUDIT_LOG, ""):
        damaged = 0
        for text in iter(functools.partial(file.readline, MOST_LINE_BYTES), b""):
            if text.endswith(b"}\n") and (start := _START.match(text)):
                yield Line(start[1], start[2], text)
            elif record := decode(text, file.name):
                yield Line(record["time"].encode(), ascii(record["event"])[1:-1].encode(), text)
            else:
                damaged += 1
        _warn_of_damage(file.name, damaged * warns)


def _parts(path: Path, since: str) -> Iterator[BinaryIO]:
    with contextlib.ExitStack() as stack:
        # All are opened first, newest first: a rotation then shows one twice, and hides none.
        files: dict[int, BinaryIO] = {}
        for age in range(PARTS):
            with contextlib.suppress(FileNotFoundError):
                file = stack.enter_context(part(path, age).open("rb"))
                files.setdefault(os.fstat(file.fileno()).st_ino, file)
        for each in reversed(files.values()):
            if not since or os.fstat(each.fileno()).st_mtime + 1 >= moment(since).timestamp():
                yield each


def read_file(file: BinaryIO, name: str) -> Iterator[Record]:
    damaged = 0
    for line in iter(lambda: file.readline(MOST_LINE_BYTES), b""):
        if record := decode(line, name):
            yield record
        else:
            damaged += 1
    _warn_of_damage(name, damaged)


def _warn_of_damage(name: str, lines: int) -> None:
    if lines:
        warn(f"{name} has {lines} damaged line{'s' * (lines > 1)}")


def decode(line: bytes, name: str) -> Record | None:
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        record: Record = _JSON.decode(line.decode())
        if record["format"] > FORMAT:
            raise GpufenceError(
                f"{name} has format {record['format']}, from a newer gpufence; this one reads "
                f"format {FORMAT}"
            )
        if _is_sound(record):
            return record
    return None


def _is_sound(record: Record) -> bool:
    """Checks every field that `log` computes with. It may raise in place of returning False."""
    stamps = [record["time"], *([] if record.get("since") is None else [record["since"]])]
    spans = [record.get("seconds", 0), record.get("sampled_seconds", 0)]
    spans += record.get("held_seconds", ())
    return (
        record.keys() >= _NEEDED
        and all(type(record[key]) in _TYPES[key] for key in _TYPES.keys() & record.keys())
        and all(_STAMP.fullmatch(each) and moment(each) for each in stamps)
        and 0 <= record.get("count", 0) < 2**64
        and all(0 <= each < _MOST_SECONDS for each in spans)
        and all(map(_names_a_gpu, record.get("gpus", ())))
    )


def _names_a_gpu(gpu: Record) -> bool:
    if type(gpu["id"]) is not str:
        return False
    if "mig" not in gpu:
        return True
    return "pci_address" in gpu and type(gpu["mig"]) is dict and gpu["mig"].keys() >= _MIG_KEYS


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
