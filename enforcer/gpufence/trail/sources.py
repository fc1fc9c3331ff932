"""Finds the trails in the files and folders that an admin has copied from many nodes."""

import contextlib
import functools
import gzip
import hashlib
import os
import re
import socket
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from .. import paths
from ..errors import GpufenceError, describe, warn
from . import MOST_LINE_BYTES, PARTS, Record, moment, part, reader

_PART = re.compile(r"(.*?)(?:\.(\d{1,4}))?(?:\.gz)?", re.S)
_OWN_NAMES = (paths.AUDIT_LOG.name, paths.DENIAL_LOG.name)
_USUAL_FOLDERS = paths.LOGS.parts
_LINES_TO_TRY = 3  # a power cut can tear the first
_UNREADABLE = (OSError, EOFError, zlib.error, GpufenceError)


class Trail(NamedTuple):
    """The parts of one node's audit.jsonl or denials.jsonl, oldest first."""

    node: str  # for the records that do not name it
    files: list[Path]
    begins: str
    ends: str


def local() -> list[Trail]:
    """This node's own."""
    logs = (paths.AUDIT_LOG, paths.DENIAL_LOG)
    files = (part(log, age) for log in logs for age in range(PARTS))
    found = _trails([each for each in files if each.exists() and each.stat().st_size])
    return [each._replace(node=socket.gethostname()) for each in found]


def among(places: Sequence[Path]) -> list[Trail]:
    files: list[Path] = []
    for place in places:
        if not place.is_dir():
            files.append(place)
        for folder, folders, names in os.walk(place, onerror=lambda error: warn(describe(error))):
            folders.sort()
            files += (Path(folder, name) for name in sorted(names))
    if not (found := _trails(files)):
        raise GpufenceError(f"there is no audit trail in {', '.join(map(str, places))}")
    return found


def size(trails: Sequence[Trail]) -> int:
    return sum(_size(file) for each in trails for file in each.files)


def last_time(trails: Sequence[Trail]) -> float:
    """When the latest of them ends."""
    return moment(max(each.ends for each in trails)).timestamp()


def records(trail: Trail, on_progress: Callable[[int], object]) -> Iterator[Record]:
    """Yields them in the order of their writing, each with its node."""
    for path in trail.files:
        try:
            with _open(path) as file:
                for record in reader.read_file(file, str(path)):
                    record.setdefault("node", trail.node)
                    yield record
        except _UNREADABLE as error:
            warn(f"skipping the rest of {path}: {_cause(error)}")
        on_progress(_size(path))


def _trails(files: Sequence[Path]) -> list[Trail]:
    """Two copies of one part begin with the same record, and the longer one counts."""
    longest: dict[bytes, tuple[Path, Record]] = {}
    for path in files:
        if first := _first_record(path):
            key = hashlib.sha256(
                repr((first, first.get("node") or _node_of(path))).encode()
            ).digest()
            if key not in longest or _plain_size(path) > _plain_size(longest[key][0]):
                longest[key] = path, first
    parts = defaultdict(list)
    for path, first in longest.values():
        named = _PART.fullmatch(path.name)
        assert named
        parts[path.parent, named[1]].append((-int(named[2] or 0), path, first))
    found, nodes = [], {}
    for (folder, name), own in parts.items():
        own.sort()
        place = folder if name in _OWN_NAMES else folder / name
        last = _last_records(own[-1][1])
        for record in last:
            if "node" in record:
                nodes[place] = record["node"]
        _, oldest, first = own[0]
        ends = max(record["time"] for record in (first, *last))
        found.append((place, Trail(_node_of(oldest), [p for _, p, _ in own], first["time"], ends)))
    # The first release's records take the name that later ones beside them have.
    return [each._replace(node=nodes.get(place, each.node)) for place, each in found]


def _first_record(path: Path) -> Record | None:
    """Names a file that is no trail. An empty one is just empty."""
    try:
        if not path.is_file():
            raise GpufenceError("it is no regular file")
        with _open(path) as file:
            lines = list(
                filter(None, (file.readline(MOST_LINE_BYTES) for _ in range(_LINES_TO_TRY)))
            )
        first = next(filter(None, (reader.decode(line, "it") for line in lines)), None)
        if lines and not first:
            raise GpufenceError("it is no audit trail of gpufence")
    except _UNREADABLE as error:
        warn(f"skipping {path}: {_cause(error)}")
        return None
    return first


def _node_of(path: Path) -> str:
    """As in NODE/audit.jsonl, NODE/var/log/gpufence/audit.jsonl or NODE.jsonl."""
    if not path.name.startswith(_OWN_NAMES):
        return re.split(r"[-_.]?(?:audit|denials)?\.jsonl", path.name)[0] or path.name
    folders = (
        name for name in reversed(path.absolute().parent.parts) if name not in _USUAL_FOLDERS
    )
    return next(folders, socket.gethostname())


def _open(path: Path) -> BinaryIO:
    return cast(BinaryIO, gzip.open(path)) if path.suffix == ".gz" else path.open("rb")


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_size
    return 0


def _plain_size(path: Path) -> int:
    """A gzip file ends in the size of its content."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if path.suffix == ".gz":
            file.seek(-4, os.SEEK_END)
            return int.from_bytes(file.read(), "little")
    return _size(path)


def _last_records(path: Path) -> list[Record]:
    with contextlib.suppress(*_UNREADABLE), _open(path) as file:
        file.seek(max(_plain_size(path) - 2 * MOST_LINE_BYTES, 0))
        last = deque(iter(functools.partial(file.readline, MOST_LINE_BYTES), b""), 2)
        return list(filter(None, (reader.decode(line, "it") for line in last)))
    return []


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
