"""The cgroups that we make, for `gpufence run` and ahead of a scheduler, and so must remove."""

import asyncio
import contextlib
import json
from collections import Counter
from collections.abc import AsyncIterator, Collection

from ... import files, paths
from ...background import in_background, in_thread
from ...errors import RefusedError
from ...ledger import Ledger
from ...model import Lease, is_within
from ...node.cgroups import Hierarchy
from ...schedulers.api import Jobs


class OwnCgroups:
    """Keeps a list of them on file, and removes each once it is empty and has no lease."""

    def __init__(self, hierarchy: Hierarchy, ledger: Ledger, schedulers: Collection[Jobs]) -> None:
        self._hierarchy = hierarchy
        self._ledger = ledger
        self._schedulers = schedulers
        self._in_the_making: Counter[str] = Counter()
        self._removals: dict[str, asyncio.Task[None]] = {}
        self._paths: set[str] = set()
        with contextlib.suppress(OSError, ValueError, TypeError):  # at worst, empty ones remain
            self._paths = set(map(str, json.loads(paths.RUN_CGROUPS.read_bytes())))

    @contextlib.asynccontextmanager
    async def making(self, path: str) -> AsyncIterator[None]:
        """Make the cgroup and lease it inside this block. It is not removed meanwhile."""
        self._in_the_making[path] += 1
        try:
            await self.until_removed(path)  # an earlier cgroup of that name
            self._save(self._paths | {path})  # first, so that no crash can leave one behind
            yield
        finally:
            self._in_the_making -= Counter([path])
            self.follow()

    def has(self, path: str) -> bool:
        return path in self._paths

    async def until_removed(self, path: str) -> None:
        """Waits for any removal under way that takes this cgroup with it."""
        if tasks := [task for top, task in self._removals.items() if is_within(path, top)]:
            await asyncio.wait(tasks)

    def follow(self) -> None:
        """Starts to remove those that are spent, unless they have come to hold another lease's."""
        leases = filter(self._keeps_an_empty_cgroup, self._ledger)
        needed = {*self._in_the_making, *(c.path for lease in leases for c in lease.cgroups)}
        for path in self._paths - needed - self._removals.keys():
            if not any(is_within(each, path) for each in needed) and not self._is_populated(path):
                self._removals[path] = in_background(self._remove(path))

    def _keeps_an_empty_cgroup(self, lease: Lease) -> bool:
        """A rebuilt lease has lost its owner, so only its cgroup can show that `run` is over."""
        if lease.origin != "recovered":
            return True
        path = lease.cgroups[0].path
        can_idle = path not in self._paths or self._scheduler_of(path) is not None
        return bool(lease.gpus) and can_idle

    def _scheduler_of(self, path: str) -> Jobs | None:
        return next((each for each in self._schedulers if each.is_job_cgroup(path)), None)

    def _is_populated(self, path: str) -> bool:
        with contextlib.suppress(RefusedError, OSError):
            return self._hierarchy.is_populated(self._hierarchy.look_up(path))
        return False

    async def _remove(self, path: str) -> None:
        """Removes a cgroup in a thread, because a job can leave thousands below its own."""
        jobs, is_gone = self._scheduler_of(path), True
        try:
            with contextlib.suppress(RefusedError):
                cgroup = self._hierarchy.look_up(path)
                remove = jobs.remove_cgroup if jobs else self._hierarchy.remove
                is_gone = await in_thread(remove, cgroup)
            if is_gone:
                self._save(self._paths - {path})
        finally:
            del self._removals[path]

    def _save(self, cgroups: set[str]) -> None:
        files.replace(paths.RUN_CGROUPS, json.dumps(sorted(cgroups)) + "\n", 0o600)
        self._paths = cgroups
