"""Gives a simulated node its own /dev, /proc, /run, /etc, stored state, cgroup2 and bpffs.

Nothing here writes to the host: a directory that needs a new entry is covered first.
"""

import os
import stat
from pathlib import Path

from .. import paths
from ..node import linux, mounts

_CGROUP = Path("/sys/fs/cgroup")
_DEV = Path("/dev")
_DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
}
_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}


def replace_all() -> None:
    """Call it as pid 1, in new mount and cgroup namespaces."""
    linux.mount("none", Path("/"), flags=linux.MS_REC | linux.MS_PRIVATE)
    linux.mount("proc", Path("/proc"), "proc")
    _replace_cgroups()
    linux.mount("bpf", paths.PINS.parent, "bpf", options="mode=700")
    cover(Path("/run"))
    _overlay_etc()
    _cover_state()
    _replace_dev()


def cover(directory: Path, mode: str = "755") -> None:
    linux.mount("tmpfs", directory, "tmpfs", linux.MS_NOSUID, f"mode={mode}")


def _replace_cgroups() -> None:
    # Unmounted, not just covered: nothing on the node may reach the host's hierarchy.
    while hosts := mounts.visible("cgroup2") + mounts.visible("cgroup"):
        linux.unmount(hosts[0].point)
    linux.mount("cgroup2", _CGROUP, "cgroup2")


def _overlay_etc() -> None:
    scratch = Path("/run/.etc")
    upper, work = scratch / "upper", scratch / "work"
    upper.mkdir(parents=True)
    work.mkdir()
    options = f"lowerdir=/etc,upperdir={upper},workdir={work}"
    linux.mount("overlay", Path("/etc"), "overlay", options=options)
    paths.CONFIG.parent.mkdir(exist_ok=True)
    cover(paths.CONFIG.parent)  # the host's configuration is not the node's


def _cover_state() -> None:
    if not paths.STATE.is_dir():
        _make_room_in(paths.STATE.parent)
        paths.STATE.mkdir()
    cover(paths.STATE, "700")


def _make_room_in(directory: Path) -> None:
    """Covers it, and brings each entry back. An overlay would hide the mounts below it."""
    original = os.open(directory, os.O_PATH)
    cover(directory)
    for entry in Path(f"/proc/self/fd/{original}").iterdir():
        copy = directory / entry.name
        if entry.is_symlink():
            copy.symlink_to(entry.readlink())
            continue
        if entry.is_dir():
            copy.mkdir()
        else:
            copy.touch()
        linux.mount(str(entry), copy, flags=linux.MS_BIND | linux.MS_REC)
    os.close(original)


def _replace_dev() -> None:
    cover(_DEV)
    for name, numbers in _DEVICES.items():
        os.mknod(_DEV / name, stat.S_IFCHR, os.makedev(*numbers))
        (_DEV / name).chmod(0o666)
    for name, target in _LINKS.items():
        (_DEV / name).symlink_to(target)
    (_DEV / "shm").mkdir()
    cover(_DEV / "shm", "1777")
    (_DEV / "pts").mkdir()
    linux.mount("devpts", _DEV / "pts", "devpts", options="newinstance,ptmxmode=666,mode=620")
