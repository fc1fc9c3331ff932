"""The child that freezes a job's cgroup as soon as its scheduler makes it.

The job's first instruction follows within milliseconds, and the daemon's event loop is often busy
for longer. Each line of input is JSON: new Orders, or the id of a cgroup to thaw. Each line of
output is the id and path of a cgroup that has been frozen. When it ends, it thaws them all.
"""

import contextlib
import json
import os
import resource
import select
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .. import files, paths
from ..model import Cgroup
from . import freezer, linux
from .cgroups import Hierarchy, lineage

_MOST_MICROSECONDS = 1_000_000  # of work without a sleep, after which the kernel ends it
_SILENCE_SECONDS = 8  # the daemon speaks every 2 while a cgroup is frozen, unless it hangs


class Orders(NamedTuple):
    """Which new cgroups to freeze."""

    parents: Sequence[str] = ()  # only those directly below these, which need not exist yet
    seconds: float = 0  # after which it thaws one unasked
    always: bool = False
    name_parts: Sequence[str] = ()  # or else those with one of these in their name
    changes: Mapping[str, int] = {}  # and all, once one of these files has another change time

    def cover(self, cgroup: Cgroup) -> bool:
        is_named = any(part in cgroup.path for part in self.name_parts)
        return self.always or is_named or files.have_changed(self.changes)


class _Pauser:
    def __init__(self) -> None:
        self.inotify = linux.inotify_init()
        self.frozen: dict[int, tuple[float, contextlib.ExitStack]] = {}  # each with when it froze
        self._heard_at = 0.0
        self._hierarchy = Hierarchy.find()
        self._orders = Orders()
        self._watched: set[int] = set()
        self._known: set[Cgroup] = set()

    def obey(self, message: int | list[object]) -> None:
        self._heard_at = time.monotonic()
        if isinstance(message, int):
            self.thaw(message)
            return
        before, self._orders = self._orders, Orders._make(message)
        if self._orders.parents != before.parents:
            self._watch_parents()
            self._known = set(self._children())

    def thaw(self, cgroup_id: int) -> None:
        if cgroup_id in self.frozen:
            self.frozen.pop(cgroup_id)[1].close()

    def thaw_overdue(self) -> float | None:
        """Returns the seconds until the next cgroup is due, if any is frozen."""
        left = {}
        for cgroup_id, (since, _) in list(self.frozen.items()):
            due = min(since + self._orders.seconds, max(since, self._heard_at) + _SILENCE_SECONDS)
            left[cgroup_id] = due - time.monotonic()
            if left[cgroup_id] <= 0:
                self.thaw(cgroup_id)
        return min((seconds for seconds in left.values() if seconds > 0), default=None)

    def look(self) -> None:
        os.read(self.inotify, 1 << 16)
        self._freeze_new_ones()
        if self._watch_parents():
            self._freeze_new_ones()  # one may have come before its parent was watched

    def _freeze_new_ones(self) -> None:
        known, self._known = self._known, set(self._children())
        new = list(filter(self._orders.cover, self._known - known))
        for cgroup in new if new and files.read(paths.MODE).strip() == b"enforce" else ():
            thawing = contextlib.ExitStack()
            thawing.enter_context(freezer.freezing(self._hierarchy, cgroup))
            self.frozen[cgroup.id] = time.monotonic(), thawing
            os.write(1, f"{json.dumps(cgroup)}\n".encode())

    def _watch_parents(self) -> bool:
        """The cgroup above each too, which tells when a parent is made. True if that is news."""
        root, watched = self._hierarchy.root, set()
        for parent in self._orders.parents:
            for path in [each for each in lineage(parent) if os.path.isdir(f"{root}{each}")][-2:]:
                with contextlib.suppress(OSError):
                    directory = self._hierarchy.directory(path)
                    watched.add(linux.inotify_add_watch(self.inotify, directory, linux.IN_CREATE))
        before, self._watched = self._watched, watched
        return watched != before

    def _children(self) -> Iterator[Cgroup]:
        for parent in self._orders.parents:
            directory = f"{self._hierarchy.root}{parent}"
            with contextlib.suppress(OSError), os.scandir(directory) as found:
                yield from (Cgroup(e.inode(), f"{parent}/{e.name}") for e in found if e.is_dir())


def _run_ahead_of_jobs() -> None:
    """Takes real-time priority: on a busy node a job starts before we would get a core."""
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_RTTIME, (_MOST_MICROSECONDS, _MOST_MICROSECONDS))
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    pauser, unread = _Pauser(), b""
    _run_ahead_of_jobs()
    try:
        while True:
            ready = select.select([pauser.inotify, 0], [], [], pauser.thaw_overdue())[0]
            if pauser.inotify in ready:
                pauser.look()
            if 0 in ready:
                if not (piece := os.read(0, 1 << 16)):
                    return
                *lines, unread = (unread + piece).split(b"\n")
                for line in lines:
                    pauser.obey(json.loads(line))
    except BrokenPipeError:
        pass  # the daemon has died
    finally:
        for cgroup_id in list(pauser.frozen):
            pauser.thaw(cgroup_id)
