"""bpf(2) as functions that raise BpfError. Objects are plain file descriptors."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ._shim import ffi, lib
from .errors import BpfError

INSTRUCTION_SIZE = 8
# The kernel offers probe_read_kernel only to programs that declare a GPL-compatible licence.
_LICENSE = b"Dual BSD/GPL"
_VERIFIER_LOG_SIZE = 1 << 22
_MAX_PROGRAMS_IN_EFFECT = 1024
_MAX_MAPS_OF_A_PROGRAM = 64


class MapShape(NamedTuple):
    """What must match for a pinned map to be reused."""

    type: int
    key_size: int
    value_size: int


class ProgramType(NamedTuple):
    """What a program is for, which decides what the verifier lets it do."""

    type: int
    attach_type: int = 0
    target: int = 0  # for an iterator, the type id of its kernel function


DEVICE = ProgramType(lib.BPF_PROG_TYPE_CGROUP_DEVICE, lib.BPF_CGROUP_DEVICE)
ITERATOR = ProgramType(lib.BPF_PROG_TYPE_TRACING, lib.BPF_TRACE_ITER)
ON_DEMAND = ProgramType(lib.BPF_PROG_TYPE_RAW_TRACEPOINT)  # the kind that program_run can run


class ProgramInfo(NamedTuple):
    """What the kernel says of a loaded program."""

    id: int
    name: str
    map_ids: frozenset[int]


class Attached(NamedTuple):
    """The device programs on one cgroup."""

    program_ids: list[int]
    allows_others: bool  # a link may join them, and they stay in effect


class LinkInfo(NamedTuple):
    """Which program a link attaches to which cgroup."""

    program_id: int
    cgroup_id: int  # 0 once detached


@contextlib.contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def _checked(result: int, action: str) -> int:
    if result < 0:
        raise BpfError(f"bpf(2) cannot {action}: {os.strerror(ffi.errno)}", ffi.errno)
    return result


def _found(result: int, action: str) -> bool:
    if result < 0 and ffi.errno == errno.ENOENT:
        return False
    _checked(result, action)
    return True


def map_create(name: str, shape: MapShape, max_entries: int) -> int:
    return _checked(lib.map_create(name.encode(), *shape, max_entries), f"create the map {name}")


def _map_info(fd: int) -> Any:
    info = ffi.new("struct bpf_map_info *")
    _checked(lib.object_info(fd, info, ffi.sizeof(info[0])), "describe a map")
    return info


def map_shape(fd: int) -> MapShape:
    info = _map_info(fd)
    return MapShape(info.type, info.key_size, info.value_size)


def map_id(fd: int) -> int:
    return int(_map_info(fd).id)


def map_lookup(fd: int, key: bytes, value_size: int) -> bytes | None:
    value = ffi.new("char[]", value_size)
    found = _found(lib.map_element(lib.BPF_MAP_LOOKUP_ELEM, fd, key, value), "read a map")
    return bytes(ffi.buffer(value)) if found else None


def map_update(fd: int, key: bytes, value: bytes) -> None:
    _checked(lib.map_element(lib.BPF_MAP_UPDATE_ELEM, fd, key, value), "add to a map")


def map_delete(fd: int, key: bytes) -> None:
    """Deleting what is already gone succeeds."""
    _found(lib.map_element(lib.BPF_MAP_DELETE_ELEM, fd, key, ffi.NULL), "delete from a map")


def map_next_key(fd: int, key: bytes | None, key_size: int) -> bytes | None:
    following = ffi.new("char[]", key_size)
    result = lib.map_element(lib.BPF_MAP_GET_NEXT_KEY, fd, key or ffi.NULL, following)
    return bytes(ffi.buffer(following)) if _found(result, "list a map") else None


def program_load(name: str, code: bytes, kind: ProgramType = DEVICE) -> int:
    arguments = (name.encode(), *kind, code, len(code) // INSTRUCTION_SIZE, _LICENSE)
    fd: int = lib.program_load(*arguments, ffi.NULL, 0)
    if fd >= 0:
        return fd
    # Logging slows the verifier and can itself fail a load, so ask only after a failure.
    cause = ffi.errno
    log = ffi.new("char[]", _VERIFIER_LOG_SIZE)
    retried: int = lib.program_load(*arguments, log, len(log))
    if retried >= 0:
        return retried
    lines = ffi.string(log).decode(errors="replace").splitlines()
    complaints = [line for line in lines if line and not line.startswith("processed ")]
    detail = f" (verifier: {complaints[-1]})" if complaints else ""
    raise BpfError(f"bpf(2) cannot load the program {name}: {os.strerror(cause)}{detail}", cause)


def program_run(fd: int, first: int, second: int) -> int:
    result = ffi.new("uint32_t *")
    _checked(lib.program_run(fd, first, second, result), "run a program")
    return int(result[0])


def iterator_open(program_fd: int, thread: int = 0) -> int:
    """Returns a file that runs the program as it is read: for one thread, or with 0 for all."""
    link = _checked(lib.iterator_link_create(program_fd, thread), "link an iterator")
    with closing(link):
        return _checked(lib.iterator_create(link), "open an iterator")


def program_open(program_id: int) -> int | None:
    fd: int = lib.program_open(program_id)
    return fd if _found(fd, f"open program {program_id}") else None


def program_info(fd: int) -> ProgramInfo:
    """Describes a program. It asks for no instructions, which JIT hardening can forbid."""
    maps = ffi.new("uint32_t[]", _MAX_MAPS_OF_A_PROGRAM)
    room = {"nr_map_ids": len(maps), "map_ids": int(ffi.cast("uintptr_t", maps))}
    info = ffi.new("struct bpf_prog_info *", room)
    _checked(lib.object_info(fd, info, ffi.sizeof(info[0])), "describe a program")
    name = ffi.string(info.name).decode(errors="replace")
    return ProgramInfo(info.id, name, frozenset(maps[0 : min(info.nr_map_ids, len(maps))]))


def programs_in_effect(cgroup_fd: int) -> list[int]:
    """The ids of the device programs that run for a cgroup, its ancestors' included."""
    return _query(cgroup_fd, lib.BPF_F_QUERY_EFFECTIVE).program_ids


def programs_attached(cgroup_fd: int) -> Attached:
    """To this very cgroup."""
    return _query(cgroup_fd, 0)


def _query(cgroup_fd: int, query_flags: int) -> Attached:
    ids, flags = ffi.new("uint32_t[]", _MAX_PROGRAMS_IN_EFFECT), ffi.new("uint32_t *")
    result = lib.device_programs(cgroup_fd, query_flags, ids, len(ids), flags)
    count = _checked(result, "list programs")
    return Attached(list(ids[0:count]), not count or bool(flags[0] & lib.BPF_F_ALLOW_MULTI))


def link_create(program_fd: int, cgroup_fd: int) -> int:
    return _checked(lib.device_link_create(program_fd, cgroup_fd), "attach the program")


def link_update(link_fd: int, program_fd: int) -> None:
    _checked(lib.link_update(link_fd, program_fd), "swap the program")


def link_detach(link_fd: int) -> None:
    _checked(lib.link_detach(link_fd), "detach the program")


def link_info(link_fd: int) -> LinkInfo:
    program_id, cgroup_id = ffi.new("uint32_t *"), ffi.new("uint64_t *")
    _checked(lib.link_describe(link_fd, program_id, cgroup_id), "describe a link")
    return LinkInfo(program_id[0], cgroup_id[0])


def pin(fd: int, path: Path) -> None:
    _checked(lib.object_pin(fd, bytes(path)), f"pin {path}")


def open_pinned(path: Path) -> int | None:
    fd: int = lib.object_get(bytes(path))
    return fd if _found(fd, f"open {path}") else None
