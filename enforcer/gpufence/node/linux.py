"""System calls that Python 3.10 lacks. Each raises OSError."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path

from ._linux import ffi, lib

MS_NOSUID, MS_BIND, MS_REC, MS_PRIVATE = 0x2, 0x1000, 0x4000, 0x40000
CLONE_NEWNS, CLONE_NEWCGROUP, CLONE_NEWPID = 0x20000, 0x2000000, 0x20000000
IN_MOVED_TO, IN_CREATE, IN_DELETE, IN_IGNORED = 0x80, 0x100, 0x200, 0x8000
IN_OPEN, IN_ONESHOT = 0x20, 0x80000000
_MNT_DETACH = 2
_ENTRY_BYTES = 1 << 16
_NO_SUCH_USER = (0, errno.ENOENT, errno.ESRCH)
_PAIRS = f"int64_t[{2 * lib.BATCH}]"


def _checked(result: int, subject: object) -> int:
    if result < 0:
        raise OSError(ffi.errno, os.strerror(ffi.errno), str(subject))
    return result


def mount(source: str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    result = lib.mount(os.fsencode(source), bytes(target), kind.encode(), flags, options.encode())
    _checked(result, f"mount {source} on {target}")


def unmount(target: Path) -> None:
    _checked(lib.umount2(bytes(target), _MNT_DETACH), f"unmount {target}")


def unshare(flags: int) -> None:
    _checked(lib.unshare(flags), "unshare")


def enter_namespace(fd: int) -> None:
    _checked(lib.setns(fd, 0), "setns")


def inotify_init() -> int:
    return _checked(lib.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "inotify")


def inotify_add_watch(fd: int, path: Path, mask: int) -> int:
    return _checked(lib.inotify_add_watch(fd, bytes(path), mask), path)


def inotify_remove_watch(fd: int, watch: int) -> None:
    _checked(lib.inotify_rm_watch(fd, watch), "inotify")


def set_filesystem_ids(uid: int, gid: int) -> None:
    lib.setfsgid(gid)
    lib.setfsuid(uid)


def set_parent_death_signal(number: int) -> None:
    _checked(lib.set_parent_death_signal(number), "prctl")


def drop_capability(number: int) -> None:
    """From the bounding set, so that root loses it at its next exec."""
    _checked(lib.drop_capability(number), "prctl")


def effective_access(path: str, mode: int) -> None:
    """access(2) with the ids that open(2) would use."""
    _checked(lib.effective_access(os.fsencode(path), mode), path)


def character_device(directory: int, name: bytes) -> tuple[int, int] | None:
    """Major and minor, or gpu.DMA_BUF. Unlike stat(2), it does not wait for a dead mount."""
    number = _checked(lib.cached_character_device(directory, name), name)
    return divmod(number, 1 << 32) if number else None


def open_devices(thread: int) -> Iterator[tuple[int, tuple[int, int]]]:
    """Yields the descriptor and the device for each of a thread's devices and dma-bufs."""
    fd = os.open(path := f"/proc/{thread}/fd", os.O_DIRECTORY)
    try:
        pairs, count = ffi.new(_PAIRS), ffi.new("int *")
        while _checked(lib.next_character_devices(fd, pairs, count), path):
            yield from ((pairs[at], divmod(pairs[at + 1], 1 << 32)) for at in range(0, count[0], 2))
    finally:
        os.close(fd)


def pidfd_open(pid: int) -> int:
    return _checked(lib.open_process(pid), f"pid {pid}")


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _checked(lib.signal_process(pidfd, number), "pidfd_send_signal")


def open_cgroup(mount: int, cgroup_id: int) -> int:
    return _checked(lib.open_cgroup(mount, cgroup_id), f"cgroup id {cgroup_id}")


def share_descriptors(thread: int, other: int) -> bool:
    """False also where the kernel cannot say."""
    return bool(lib.compare_descriptor_tables(thread, other) == 0)


def uid_of(name: str) -> int | None:
    """Asks the user directory, which can stall or fail. None means that there is no such user."""
    uid = lib.uid_of_name(os.fsencode(name), ffi.new("char[]", _ENTRY_BYTES), _ENTRY_BYTES)
    return None if uid < 0 and ffi.errno in _NO_SUCH_USER else _checked(uid, f"user {name}")
