"""Small files, read and replaced whole. pathlib takes several times as long, at every grant."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

_PIECE_BYTES = 1 << 16


def read(path: str | Path, directory: int | None = None) -> bytes:
    fd = os.open(path, os.O_RDONLY, dir_fd=directory)
    try:
        pieces = []
        while piece := os.read(fd, _PIECE_BYTES):
            pieces.append(piece)
        return b"".join(pieces)
    finally:
        os.close(fd)


def read_text(path: str | Path) -> str:
    return read(path).decode(errors="replace")


def names_in(directory: str | Path) -> list[str]:
    """Empty if it cannot be listed."""
    try:
        return os.listdir(directory)
    except OSError:
        return []


def changed_at(path: str) -> int:
    """When a file last changed, in nanoseconds. 0 if there is none."""
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0


def change_times(paths: Iterable[str]) -> dict[str, int]:
    return {path: changed_at(path) for path in paths}


def have_changed(times: Mapping[str, int]) -> bool:
    return any(changed_at(path) != then for path, then in times.items())


def replace(
    path: Path, text: str, mode: int, durable: bool = False, owner: tuple[int, int] | None = None
) -> None:
    """Replaces a file in one step. Only a durable one is sure to outlive a power cut."""
    draft = f"{path.parent}/.{path.name}.{os.getpid()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            if owner:
                os.fchown(file.fileno(), *owner)
            os.fchmod(file.fileno(), mode)
            file.write(text.encode(errors="surrogateescape"))
        if durable:
            _sync(draft)
        os.replace(draft, path)
        if durable:
            _sync(path.parent)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise OSError(error.errno, error.strerror, str(path)) from error


def remove_drafts(directory: Path) -> None:
    """Removes the half-written files of killed writers, which would fill a disk in time."""
    for name in names_in(directory):
        pid = name.rpartition(".")[2]
        if name.startswith(".") and pid.isdecimal() and not os.path.exists(f"/proc/{pid}"):
            (directory / name).unlink(missing_ok=True)


def _sync(path: str | Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
