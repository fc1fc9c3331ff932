"""Freezes a cgroup for a moment. Were it left so, a job that joins it would never run."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from .. import files, paths
from ..model import Cgroup
from .cgroups import Hierarchy

_FREEZE_SECONDS = 0.1  # a process that is stuck in the kernel never freezes
_DEEPEST = 64
_MARK = "frozen-"


@contextlib.contextmanager
def frozen(hierarchy: Hierarchy, cgroup: Cgroup) -> Iterator[None]:
    """Freezes a cgroup for the block, and first waits for its processes to stop."""
    with freezing(hierarchy, cgroup):
        deadline = time.monotonic() + _FREEZE_SECONDS
        while hierarchy.is_running(cgroup) and time.monotonic() < deadline:
            time.sleep(0.001)
        yield


@contextlib.contextmanager
def freezing(hierarchy: Hierarchy, cgroup: Cgroup) -> Iterator[None]:
    """Does not wait. A process that joins the cgroup meanwhile stops too."""
    with contextlib.suppress(OSError):
        _mark_of(cgroup).touch()  # an empty file needs no room on a full /run
    hierarchy.write(cgroup, "cgroup.freeze", "1")
    try:
        yield
    finally:
        thaw(hierarchy, cgroup)


def thaw(hierarchy: Hierarchy, cgroup: Cgroup) -> None:
    hierarchy.write(cgroup, "cgroup.freeze", "0")
    with contextlib.suppress(OSError):
        _mark_of(cgroup).unlink()


def _mark_of(cgroup: Cgroup) -> Path:
    return paths.RUN / f"{_MARK}{cgroup.id}"


def thaw_after_crash(hierarchy: Hierarchy) -> None:
    """Thaws only the cgroups that we froze, since a scheduler suspends its jobs in the same way."""
    marks = {name for name in files.names_in(paths.RUN) if name.startswith(_MARK)}
    for cgroup in hierarchy.descendants("/", _DEEPEST) if marks else ():
        if f"{_MARK}{cgroup.id}" in marks:
            hierarchy.write(cgroup, "cgroup.freeze", "0")
    for name in marks:
        (paths.RUN / name).unlink(missing_ok=True)
