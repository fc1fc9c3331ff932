"""Appends to a log that keeps within a size by dropping its oldest part."""

import contextlib
import os
from pathlib import Path

from . import PARTS, part


def append(path: Path, line: bytes, most_bytes: int | None = None) -> bool:
    """Returns whether the line began a new part.

    The file is opened each time, so anyone may move or delete it.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if most_bytes and path.exists() and path.stat().st_size + len(line) > most_bytes // PARTS:
        for age in reversed(range(1, PARTS)):
            with contextlib.suppress(FileNotFoundError):
                part(path, age - 1).replace(part(path, age))
    with open(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
        size = os.fstat(file.fileno()).st_size
        # A full disk or a power cut can leave half a line, which must not spoil this one.
        is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" * is_torn + line)
    return size == 0
