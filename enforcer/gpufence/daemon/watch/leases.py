"""Notices the events that end a lease or start an exemption: exits, and changes to cgroups."""

import asyncio
import contextlib
import os
import struct
from collections.abc import Callable, Iterable

from ...background import in_background
from ...model import Lease, ProcessId
from ...node import linux
from ...node.cgroups import Hierarchy, lineage
from ...node.exits import exit_of

_INOTIFY_EVENT = struct.Struct("=iIII")  # a name follows, padded to a multiple of this


class LeaseWatch:
    """Calls back when a lease's owner exits, or a leased or exempt cgroup comes or goes."""

    def __init__(self, hierarchy: Hierarchy, on_news: Callable[[], None]) -> None:
        self._hierarchy = hierarchy
        self._on_news = on_news
        self._owners: dict[ProcessId, asyncio.Task[None]] = {}
        self._watches: set[int] = set()
        self._inotify = linux.inotify_init()
        asyncio.get_running_loop().add_reader(self._inotify, self._read_events)

    def follow(self, leases: list[Lease], exempt_paths: Iterable[str]) -> None:
        self._watch_owners({lease.owner for lease in leases if lease.owner})
        # A cgroup's making and its removal show only in its parent.
        parents = {os.path.dirname(cgroup.path) for lease in leases for cgroup in lease.cgroups}
        self._watch_cgroups(parents.union(*(lineage(path)[:-1] for path in exempt_paths)))

    def _watch_owners(self, owners: set[ProcessId]) -> None:
        async def watch(owner: ProcessId) -> None:
            await exit_of(owner)
            self._on_news()

        for owner in self._owners.keys() - owners:
            self._owners.pop(owner).cancel()
        for owner in owners - self._owners.keys():
            self._owners[owner] = in_background(watch(owner))

    def _watch_cgroups(self, paths: set[str]) -> None:
        # Without a watch the timer still notices, so no failure here is fatal.
        current, events = set(), linux.IN_CREATE | linux.IN_DELETE
        for directory in map(self._hierarchy.directory, paths):
            with contextlib.suppress(OSError):
                current.add(linux.inotify_add_watch(self._inotify, directory, events))
        for watch in self._watches - current:
            with contextlib.suppress(OSError):
                linux.inotify_remove_watch(self._inotify, watch)
        if current - self._watches:
            asyncio.get_running_loop().call_soon(self._on_news)  # for what came before the watch
        self._watches = current

    def _read_events(self) -> None:
        with contextlib.suppress(BlockingIOError):
            events = os.read(self._inotify, 1 << 16)
            # The kernel also reports each watch that we remove. Those events have no name.
            if any(each[1] != linux.IN_IGNORED for each in _INOTIFY_EVENT.iter_unpack(events)):
                self._on_news()
