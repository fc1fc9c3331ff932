"""The cgroup v2 hierarchy.

A path can come to mean another job's cgroup at any moment, so whatever acts on a cgroup first
opens its directory and checks the id.
"""

import contextlib
import errno
import itertools
import os
from collections.abc import Generator, Iterator
from pathlib import Path

from .. import files
from ..errors import NodeError, RefusedError
from ..model import Cgroup
from . import linux, mounts

# Removed under us; or threaded, and then its processes are listed further up.
_NOTHING_TO_READ = (errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP)


class Hierarchy:
    """The cgroup2 mount, and all that gpufence does to the cgroups in it."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @classmethod
    def find(cls) -> "Hierarchy":
        """The cgroup2 mount whose paths are those of /proc/PID/cgroup, unified or hybrid."""
        for mount in mounts.visible("cgroup2"):
            if mount.root == "/":
                return cls(mount.point)
        raise NodeError(
            "cgroup2 is not mounted: boot with systemd.unified_cgroup_hierarchy=1, "
            "or run: mount -t cgroup2 cgroup2 /sys/fs/cgroup"
        )

    def directory(self, path: str) -> Path:
        return self.root / path.lstrip("/")

    def look_up(self, path: str) -> Cgroup:
        parts = [part for part in path.split("/") if part not in ("", ".")]
        if not path.startswith("/") or ".." in parts or "\0" in path:
            raise RefusedError(f"{path!r} is not a cgroup path as in /proc/PID/cgroup")
        try:
            status = os.stat(f"{self.directory(path)}/")
        except (OSError, UnicodeError) as error:
            hint = f"; leave out {self.root}" if path.startswith(f"{self.root}/") else ""
            raise RefusedError(f"there is no cgroup {path}{hint}") from error
        return Cgroup(status.st_ino, "/" + "/".join(parts))

    def down_to(self, path: str) -> list[Cgroup]:
        """Lists a path's cgroups from the root, as far as they exist and can be opened."""
        found = []
        with contextlib.suppress(RefusedError):
            for each in lineage(path):
                found.append(self.look_up(each))
        return found

    def path_of(self, cgroup_id: int) -> str | None:
        """None if it is gone, or lies outside our namespace, or the kernel will not say."""
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, RefusedError):
            stack.callback(os.close, mount := os.open(self.root, os.O_DIRECTORY))
            stack.callback(os.close, fd := linux.open_cgroup(mount, cgroup_id))
            found = self.look_up(os.readlink(f"/proc/self/fd/{fd}")[len(str(self.root)) :] or "/")
            return found.path if found.id == cgroup_id else None
        return None

    def create(self, path: str) -> Cgroup:
        self.directory(path).mkdir()
        self.directory(path).chmod(0o755)  # runtimes read their own limits there
        return self.look_up(path)

    def exists(self, cgroup: Cgroup) -> bool:
        with self._opened(cgroup) as fd:
            return fd is not None

    def owner(self, path: str) -> int:
        return self.directory(path).stat().st_uid

    def descendants(self, path: str, depth: int) -> Iterator[Cgroup]:
        for directory in self.directory(path).glob("*/") if depth else ():
            with contextlib.suppress(RefusedError, OSError):
                child = self.look_up(f"{path}/{directory.name}")
                yield child
                yield from self.descendants(child.path, depth - 1)

    def read(self, cgroup: Cgroup, name: str) -> str:
        """A control file; empty if the cgroup is gone."""
        with self._opened(cgroup) as fd:
            return "" if fd is None else _read(fd, name)

    def write(self, cgroup: Cgroup, name: str, value: str) -> bool:
        """False if the cgroup is gone, or this kernel has no such file."""
        with self._opened(cgroup) as fd:
            if fd is None:
                return False
            try:
                with open(os.open(name, os.O_WRONLY, dir_fd=fd), "wb", buffering=0) as control:
                    control.write(value.encode())
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENODEV):
                    raise
                return False
            return True

    def join(self, cgroup: Cgroup) -> None:
        if not self.write(cgroup, "cgroup.procs", "0"):
            raise NodeError(f"cgroup {cgroup.path} is gone")

    def is_populated(self, cgroup: Cgroup) -> bool:
        return "populated 1" in self.read(cgroup, "cgroup.events")

    def is_frozen(self, cgroup: Cgroup) -> bool:
        return "frozen 1" in self.read(cgroup, "cgroup.events")

    def is_running(self, cgroup: Cgroup) -> bool:
        return self.is_populated(cgroup) and not self.is_frozen(cgroup)

    def pids(self, cgroup: Cgroup) -> set[int]:
        """The processes in a cgroup and below it."""
        with self._opened(cgroup) as top:
            if top is None:
                return set()
            listed = {int(pid) for fd, _ in _walk(top) for pid in _read(fd, "cgroup.procs").split()}
        return listed - {0}  # 0 stands for any process outside our pid namespace

    def remove(self, cgroup: Cgroup) -> bool:
        """Remove a cgroup and those below it. False if some are still in use."""
        with self._opened(cgroup) as top:
            if top is None:
                return True
            try:
                for fd, children in _walk(top):
                    for child in children:
                        os.rmdir(child, dir_fd=fd)
                self.directory(cgroup.path).rmdir()
            except OSError as error:
                if error.errno not in (errno.EBUSY, errno.ENOENT):
                    raise
        return not self.exists(cgroup)

    @contextlib.contextmanager
    def _opened(self, cgroup: Cgroup) -> Iterator[int | None]:
        fd = _open_directory(f"{self.root}{cgroup.path}")
        try:
            yield fd if fd is not None and os.fstat(fd).st_ino == cgroup.id else None
        finally:
            if fd is not None:
                os.close(fd)


def lineage(path: str) -> list[str]:
    """The paths from the root down to this one."""
    names = (f"/{name}" for name in path.split("/") if name not in ("", "."))
    return ["/", *itertools.accumulate(names)]


def _walk(top: int) -> Generator[tuple[int, list[str]], None, None]:
    """Each directory of a tree with its children's names, deepest first.

    A job can nest cgroups past any limit on paths, recursion or descriptors, so this holds one
    descriptor and climbs back through "..". Cgroups cannot be renamed, which makes that safe.
    """
    fd = os.open(".", os.O_DIRECTORY, dir_fd=top)
    try:
        children = _children(fd)
        stack = [(children, iter(children))]
        while stack:
            name = next(stack[-1][1], None)
            if name is None:
                yield fd, stack.pop()[0]
                following = os.open("..", os.O_DIRECTORY, dir_fd=fd)
            elif (child := _open_directory(name, fd)) is not None:
                children = _children(child)
                stack.append((children, iter(children)))
                following = child
            else:
                continue
            os.close(fd)
            fd = following
    finally:
        os.close(fd)


def _children(fd: int) -> list[str]:
    try:
        with os.scandir(fd) as entries:
            return [entry.name for entry in entries if entry.is_dir()]
    except FileNotFoundError:
        return []


def _open_directory(path: str, parent: int | None = None) -> int | None:
    try:
        return os.open(path, os.O_DIRECTORY, dir_fd=parent)
    except OSError as error:
        if error.errno not in _NOTHING_TO_READ:
            raise
        return None


def _read(directory: int, name: str) -> str:
    try:
        return files.read(name, directory).decode()
    except OSError as error:
        if error.errno not in _NOTHING_TO_READ:
            raise
        return ""
