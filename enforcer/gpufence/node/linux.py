"""System calls that Python 3.10 lacks. Each raises OSError."""

import os
from pathlib import Path

from ._linux import ffi, lib

MS_NOSUID, MS_BIND, MS_REC, MS_PRIVATE = 0x2, 0x1000, 0x4000, 0x40000
CLONE_NEWNS, CLONE_NEWCGROUP, CLONE_NEWPID = 0x20000, 0x2000000, 0x20000000
IN_CREATE, IN_DELETE = 0x100, 0x200
_MNT_DETACH = 2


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


def effective_access(path: str, mode: int) -> None:
    """access(2) with the ids that open(2) would use."""
    _checked(lib.effective_access(os.fsencode(path), mode), path)


def character_device(directory: int, name: bytes) -> tuple[int, int] | None:
    """Major and minor. Unlike stat(2), it does not wait for the server of a dead mount."""
    number = _checked(lib.cached_character_device(directory, name), name)
    return divmod(number, 1 << 32) if number else None


def pidfd_open(pid: int) -> int:
    return _checked(lib.open_process(pid), f"pid {pid}")


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _checked(lib.signal_process(pidfd, number), "pidfd_send_signal")


def open_cgroup(mount: int, cgroup_id: int) -> int:
    return _checked(lib.open_cgroup(mount, cgroup_id), f"cgroup id {cgroup_id}")


def share_descriptors(thread: int, other: int) -> bool:
    """False also where the kernel cannot say."""
    return bool(lib.compare_descriptor_tables(thread, other) == 0)
