"""Asks the startd about the job that follows a GPU job, while its starter is still setting up.

A query takes about as long as a starter needs before it runs the wrapper. Jobs on one claim come
back to back, so the sign is the next execution of the starter's program after a GPU job's end.
"""

import asyncio
import contextlib
import os
from pathlib import Path

from ...background import in_background, in_thread
from ...model import ProcessId
from ...node import linux, processes
from ...node.exits import exit_of
from .startd import Startd


class Successors:
    """Costs one query at most for each GPU job, and nothing for any other."""

    def __init__(self) -> None:
        self._followed: set[ProcessId] = set()
        self._expecting: set[Startd] = set()
        self._inotify: int | None = None

    def expect_after(self, starter: ProcessId, startd: Startd) -> None:
        if starter not in self._followed and (program := processes.program(starter)):
            self._followed.add(starter)
            in_background(self._watch_after_exit(starter, startd, program))

    async def _watch_after_exit(self, starter: ProcessId, startd: Startd, program: Path) -> None:
        try:
            await exit_of(starter)
        finally:
            self._followed.remove(starter)
        self._expecting.add(startd)
        with contextlib.suppress(OSError):  # the next job then only takes longer to start
            if self._inotify is None:
                self._inotify = linux.inotify_init()
                asyncio.get_running_loop().add_reader(self._inotify, self._ask, self._inotify)
            # Only once, since anyone may open that file. It can be on a slow file server.
            once = linux.IN_OPEN | linux.IN_ONESHOT
            await in_thread(linux.inotify_add_watch, self._inotify, program, once)

    def _ask(self, inotify: int) -> None:
        os.read(inotify, 1 << 12)
        while self._expecting:
            self._expecting.pop().ask_ahead()
