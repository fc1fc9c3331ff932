"""Gives a simulated node its own /dev, /proc, /run, /etc, stored state, logs, cgroup2 and bpffs.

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
_GPU_FILES = ("dev/nvidia*", "dev/.sim", "dev/dri", "dev/kfd", "proc/driver", "proc/devices")
_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}


def replace_all(keep_gpus: bool) -> None:
    """Call it as pid 1, in new mount and cgroup namespaces."""
    linux.mount("none", Path("/"), flags=linux.MS_REC | linux.MS_PRIVATE)
    of_gpus = (path for pattern in _GPU_FILES for path in Path("/").glob(pattern))
    kept = {path: os.open(path, os.O_PATH) for path in of_gpus if keep_gpus}
    linux.mount("proc", Path("/proc"), "proc")
    _replace_cgroups()
    linux.mount("bpf", paths.PINS.parent, "bpf", options="mode=700")
    cover(Path("/run"))
    _overlay_etc()
    for directory in (paths.STATE, paths.LOGS):
        _cover_or_make(directory)
    _replace_dev()
    for path, original in kept.items():
        _bring_back(Path(f"/proc/self/fd/{original}"), path)
        os.close(original)
    if not keep_gpus:
        cover_adapters()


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


def _cover_or_make(directory: Path) -> None:
    if not directory.is_dir():
        _make_room_in(directory.parent)
        directory.mkdir()
    cover(directory, "700")


def _make_room_in(directory: Path) -> None:
    """Covers it, and brings each entry back. An overlay would hide the mounts below it."""
    original = os.open(directory, os.O_PATH)
    cover(directory)
    for entry in Path(f"/proc/self/fd/{original}").iterdir():
        copy = directory / entry.name
        if entry.is_symlink():
            copy.symlink_to(entry.readlink())
            continue
        _bring_back(entry, copy)
    os.close(original)


def _bring_back(original: Path, place: Path) -> None:
    if original.is_dir():
        place.mkdir(exist_ok=True)
    elif not place.exists():
        place.touch()
    linux.mount(str(original), place, flags=linux.MS_BIND | linux.MS_REC)


def cover_adapters() -> None:
    classes = [Path("/sys/class", name) for name in ("drm", "kfd")]
    if not all(each.is_dir() for each in classes):
        _make_room_in(Path("/sys/class"))
    for each in classes:
        each.mkdir(exist_ok=True)
        cover(each)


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
