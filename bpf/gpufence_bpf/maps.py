"""The guard's maps. Their names and layouts are a stored format: they outlive the daemon.

A key's presence is the whole fact. The kernel reuses a hash element as soon as it is deleted,
so a value read under churn can belong to another key.
"""

import errno
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from . import syscalls
from .errors import BpfError
from .syscalls import MapShape

_HASH, _LRU_HASH = 1, 9
_VALUE = struct.Struct("=Q")

Key = tuple[Any, ...]


class MapSpec(NamedTuple):
    """A map's name, key layout and size."""

    name: str
    key: struct.Struct
    max_entries: int
    type: int = _HASH


GRANTS = MapSpec("grants", struct.Struct("=QII"), 16384)  # cgroup id, major, minor
LEASED = MapSpec("leased", struct.Struct("=Q"), 4096)  # cgroup id
WATCHED = MapSpec("watched", struct.Struct("=Q"), 4096)  # cgroup id
EXEMPT_CGROUPS = MapSpec("exempt_cgroups", struct.Struct("=Q"), 1024)  # cgroup id
EXEMPT_UIDS = MapSpec("exempt_uids", struct.Struct("=I"), 1024)  # uid
# The lease's cgroup id or else the caller's, major, minor, real uid: a count
DENIALS = MapSpec("denials", struct.Struct("=QIII4x"), 4096, _LRU_HASH)
EXEMPT_CONTAINERS = MapSpec("exempt_ids", struct.Struct("=64s"), 16384)  # a container's id
SPARED = MapSpec("spared", struct.Struct("=Q"), 1024)  # cgroup id
# Every guard reads these. Whether it reads the other two depends on the kernel and the settings.
ALWAYS_READ = (GRANTS, LEASED, WATCHED, EXEMPT_CGROUPS, EXEMPT_UIDS, DENIALS)
SPECS = (*ALWAYS_READ, EXEMPT_CONTAINERS, SPARED)


class Map:
    """The map pinned in a directory, or a new and empty one if there is none."""

    def __init__(self, spec: MapSpec, directory: Path) -> None:
        self.spec = spec
        self.pin_path = directory / spec.name
        shape = MapShape(spec.type, spec.key.size, _VALUE.size)
        fd = syscalls.open_pinned(self.pin_path)
        if fd is not None and syscalls.map_shape(fd) != shape:
            os.close(fd)
            raise BpfError(f"{self.pin_path} has a layout that this version does not know")
        self.fd = syscalls.map_create(spec.name, shape, spec.max_entries) if fd is None else fd

    def keys(self) -> set[Key]:
        return set(self.walk())

    def walk(self) -> Iterator[Key]:
        """Yields the keys. While the kernel changes the map, a key can come twice or not at all."""
        raw = None
        # Bounded, because an eviction sends the kernel's iterator back to the start.
        for _ in range(self.spec.max_entries):
            raw = syscalls.map_next_key(self.fd, raw, self.spec.key.size)
            if raw is None:
                break
            yield self.spec.key.unpack(raw)

    def value(self, key: Key) -> int | None:
        raw = syscalls.map_lookup(self.fd, self.spec.key.pack(*key), _VALUE.size)
        return None if raw is None else _VALUE.unpack(raw)[0]

    def add(self, keys: Iterable[Key]) -> None:
        try:
            for key in keys:
                syscalls.map_update(self.fd, self.spec.key.pack(*key), _VALUE.pack(1))
        except BpfError as error:
            if error.errno != errno.E2BIG:
                raise
            problem = f"the guard's map {self.spec.name} is full, with {len(self.keys())} entries"
            raise BpfError(problem, error.errno) from error

    def discard(self, keys: Iterable[Key]) -> None:
        for key in keys:
            syscalls.map_delete(self.fd, self.spec.key.pack(*key))
