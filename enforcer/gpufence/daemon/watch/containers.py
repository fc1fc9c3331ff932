"""Follows the exempt containers, and those that still have a user's exemption."""

import asyncio
import contextlib
import json
import os
import re
from collections.abc import Callable, Collection, Sequence

from ... import files, paths
from ...background import in_background, in_thread
from ...coalesce import SharedCall
from ...config import MAX_EXEMPTIONS
from ...fence.rules import Exemptions
from ...model import Cgroup
from ...node import containers, linux
from ...node.cgroups import Hierarchy
from ...node.engines import Container, Engines
from ...schedulers.api import Jobs
from ...timeouts import wait_for

_EVENTS = linux.IN_CREATE | linux.IN_DELETE | linux.IN_MOVED_TO
_NAME_SECONDS = 2


class ExemptContainers:
    """Turns the names in exempt_containers into ids, as soon as an engine creates a container.

    That comes before the container's start, so its first open already finds the exemption. A job
    that began unfenced has it too, until the daemon has found its container and watches it.
    """

    def __init__(self, schedulers: Collection[Jobs], in_force: Exemptions) -> None:
        self.ids = in_force.container_ids
        self.on_change: Callable[[], None] = lambda: None
        self._schedulers = schedulers
        self._entries: Sequence[str] = ()
        self._engines = Engines()
        self._readings = SharedCall(self._read)
        self._watches: set[int] = set()
        self._inotify = linux.inotify_init()
        asyncio.get_running_loop().add_reader(self._inotify, self._read_events)

    async def refresh(self, entries: Sequence[str], seconds: float) -> None:
        """Waits that long at most. Until a reading ends, the last ids stay in force."""
        if entries or self._entries or self.ids or self._unfenced():
            self._entries = entries
            await asyncio.wait([in_background(self._readings.result())], timeout=seconds)

    async def entry_for(self, cgroup_path: str) -> str | None:
        """Returns what would exempt the container around a cgroup, unless that is a job's."""
        with contextlib.suppress(asyncio.TimeoutError):
            if containers.ids_in(cgroup_path):
                found = await wait_for(in_thread(self._engines.around, cgroup_path), _NAME_SECONDS)
                return found.entry if found and not self._is_a_job(found) else None
        return None

    def _is_a_job(self, container: Container) -> bool:
        """A job chooses its image, and so must gain nothing by it."""
        return any(jobs.runs_container(container.name) for jobs in self._schedulers)

    def _unfenced(self) -> list[re.Pattern[str]]:
        return list(filter(None, (jobs.unfenced_containers() for jobs in self._schedulers)))

    async def _read(self) -> None:
        entries, unfenced = self._entries, self._unfenced()
        found, has_new_watch = await in_thread(self._read_and_watch, bool(entries or unfenced))
        exempt = (each.id for each in found if each.is_among(entries) and not self._is_a_job(each))
        of_jobs = (each.id for each in found if any(p.fullmatch(each.name) for p in unfenced))
        self.ids = frozenset((*exempt, *of_jobs))
        self.on_change()
        if has_new_watch:  # for what came before it
            in_background(self._readings.result())

    def _read_and_watch(self, is_wanted: bool) -> tuple[list[Container], bool]:
        """Without a watch the timer still notices, so no failure here is fatal."""
        found = self._engines.containers() if is_wanted else []
        before, self._watches = self._watches, set()
        for folder in self._engines.folders if is_wanted else ():
            with contextlib.suppress(OSError):
                self._watches.add(linux.inotify_add_watch(self._inotify, folder, _EVENTS))
        for watch in before - self._watches:
            with contextlib.suppress(OSError):
                linux.inotify_remove_watch(self._inotify, watch)
        return found, bool(self._watches - before)

    def _read_events(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._inotify, 1 << 16)
            in_background(self._readings.result())


class SparedContainers:
    """The containers in which exempt users stay exempt.

    They are the daemon's own, and those that ran when users' exemptions stopped at containers: a
    container that works must not lose its GPUs to an upgrade, nor have them quarantined.
    """

    def __init__(self, hierarchy: Hierarchy, in_force: Exemptions) -> None:
        self._hierarchy = hierarchy
        ids = set(in_force.spared_ids)
        with contextlib.suppress(OSError, ValueError, TypeError):
            ids.update(map(int, json.loads(files.read(paths.SPARED_CONTAINERS))))
        found = {Cgroup(each, path) for each in ids if (path := hierarchy.path_of(each))}
        self._cgroups = found | containers.around_us(hierarchy)

    @property
    def cgroups(self) -> frozenset[Cgroup]:
        self._cgroups = set(filter(self._hierarchy.exists, self._cgroups))
        return frozenset(sorted(self._cgroups)[:MAX_EXEMPTIONS])

    async def add_running(self) -> None:
        found = await in_thread(containers.running, self._hierarchy)
        self._cgroups |= found
        with contextlib.suppress(OSError):  # the guard's map has them too, unless it is disarmed
            ids = sorted(each.id for each in self._cgroups)
            files.replace(paths.SPARED_CONTAINERS, f"{json.dumps(ids)}\n", 0o600)
