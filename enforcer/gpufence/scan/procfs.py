"""Reads which devices a thread has from /proc, for kernels that lack the iterators."""

import contextlib
import os
import re
from collections.abc import Collection

from .. import files
from ..gpu import Device
from ..node import linux
from .findings import Found

_MAPPED_FILE = re.compile(rb"000 (\w+:\w+ [1-9].*)")  # after the offset: filesystem, inode, path
_MAPPING = re.compile(rb"^(\w+)-(\w+) \S+ \w+" + _MAPPED_FILE.pattern, re.M)
_OPEN_FLAGS = re.compile(rb"^flags:\s*(\d+)", re.M)
_GONE = (FileNotFoundError, ProcessLookupError)


class ProcReader:
    """Make one for each scan: it remembers what each mapped file is, as most are mapped often."""

    def __init__(self, wanted: Collection[Device]) -> None:
        self._wanted = wanted
        self._files: dict[bytes, Device | None] = {}

    def descriptors(self, thread: int) -> Found:
        found = Found()
        with contextlib.suppress(*_GONE):
            for fd, device in linux.open_devices(thread):
                is_new = device in self._wanted and device not in found.devices
                if is_new and not _is_path_only(thread, fd):
                    found.devices.add(device)
        return found

    def mappings(self, thread: int) -> Found:
        try:
            text = files.read(f"/proc/{thread}/maps")
            mapped = set(_MAPPED_FILE.findall(text))
            if unknown := mapped.difference(self._files):
                self._identify(thread, text, unknown)
        except _GONE:
            return Found()
        devices = filter(None, map(self._files.get, mapped))
        return Found({device for device in devices if device in self._wanted})

    def _identify(self, thread: int, maps: bytes, unknown: set[bytes]) -> None:
        spans = {file: f"{int(a, 16):x}-{int(b, 16):x}" for a, b, file in _MAPPING.findall(maps)}
        directory = os.open(f"/proc/{thread}/map_files", os.O_DIRECTORY)
        try:
            for file in unknown & spans.keys():
                with contextlib.suppress(OSError):  # unmapped since: another process may still tell
                    self._files[file] = linux.character_device(directory, spans[file].encode())
        finally:
            os.close(directory)


def _is_path_only(thread: int, descriptor: int) -> bool:
    """O_PATH never reached the driver."""
    with contextlib.suppress(*_GONE):
        flags = _OPEN_FLAGS.search(files.read(f"/proc/{thread}/fdinfo/{descriptor}"))
        return bool(flags and int(flags[1], 8) & os.O_PATH)
    return False
