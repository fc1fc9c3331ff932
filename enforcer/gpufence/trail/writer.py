"""Appends to a log that keeps within a size by dropping its oldest part."""

import contextlib
import os
from pathlib import Path

from . import PARTS, part


def append(path: Path, line: bytes, most_bytes: int | None = None) -> bool:
    """Returns whether the line began a new part.

    The file is opened each time, so anyone may move or delete it.
    """
    fd = _open(path)
    try:
        size = os.fstat(fd).st_size
        if most_bytes and size and size + len(line) > most_bytes // PARTS:
            _rotate(path)
            return append(path, line)
        # A full disk or a power cut can leave half a line, which must not spoil this one.
        is_torn = size > 0 and os.pread(fd, 1, size - 1) != b"\n"
        rest = b"\n" * is_torn + line
        while rest:
            rest = rest[os.write(fd, rest) :]
    finally:
        os.close(fd)
    return size == 0


def _open(path: Path) -> int:
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT
    try:
        return os.open(path, flags, 0o600)
    except FileNotFoundError:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return os.open(path, flags, 0o600)


def _rotate(path: Path) -> None:
    for age in reversed(range(1, PARTS)):
        with contextlib.suppress(FileNotFoundError):
            part(path, age - 1).replace(part(path, age))
