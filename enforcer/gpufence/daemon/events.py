"""Things for the event loop to wait on: exits, cgroup changes, and calls that can hang."""

import asyncio
import contextlib
import logging
import os
import struct
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Generic, TypeVar

from ..errors import GpufenceError, describe
from ..model import ProcessId
from ..node import linux, processes
from ..timeouts import wait_for

T = TypeVar("T")

_INOTIFY_EVENT = struct.Struct("=iIII")  # a name follows, padded to a multiple of this

log = logging.getLogger(__name__)
_background: set["asyncio.Task[None]"] = set()


async def is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(asyncio.TimeoutError):
        await wait_for(event.wait(), seconds)
    return event.is_set()


async def exit_of(process: ProcessId) -> None:
    pidfd = processes.open_pidfd(process)
    if pidfd is None:
        return
    loop, exited = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pidfd, exited.set)
    try:
        await exited.wait()
    finally:
        loop.remove_reader(pidfd)
        os.close(pidfd)


async def first_exit_of(watched: Iterable[ProcessId]) -> None:
    """With nobody to watch, it waits for ever."""
    exits: list[asyncio.Future[None]] = [asyncio.ensure_future(exit_of(each)) for each in watched]
    try:
        done, _ = await asyncio.wait(
            exits or [asyncio.Future()], return_when=asyncio.FIRST_COMPLETED
        )
        done.pop().result()  # a watch that failed is no exit
    finally:
        for each in exits:
            each.cancel()


def in_background(work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
    """Keeps the task alive, and its failure from passing unseen."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_finish)
    return task


def _finish(task: "asyncio.Task[None]") -> None:
    _background.discard(task)
    if not task.cancelled():
        with logging_errors():
            task.result()


@contextlib.contextmanager
def logging_errors() -> Iterator[None]:
    """For work that the timer repeats."""
    try:
        yield
    except (GpufenceError, OSError) as error:
        log.error("%s", describe(error))


class DirectoryWatch:
    """Calls back when an entry comes or goes. A cgroup's removal shows only in its parent."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._fd = linux.inotify_init()
        self._watches: set[int] = set()
        asyncio.get_running_loop().add_reader(self._fd, self._drain)

    def watch_only(self, directories: Iterable[Path]) -> None:
        # Without a watch the timer still notices, so no failure here is fatal.
        current = set()
        for directory in directories:
            with contextlib.suppress(OSError):
                events = linux.IN_CREATE | linux.IN_DELETE
                current.add(linux.inotify_add_watch(self._fd, directory, events))
        for watch in self._watches - current:
            with contextlib.suppress(OSError):
                linux.inotify_remove_watch(self._fd, watch)
        self._watches = current

    def _drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            events = os.read(self._fd, 1 << 16)
            # The kernel also reports each watch that we remove. Those events have no name.
            if any(each[1] != linux.IN_IGNORED for each in _INOTIFY_EVENT.iter_unpack(events)):
                self._on_change()


class SlowCall(Generic[T]):
    """A call that may never return. It costs one thread at most, and never delays our exit."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._pending: Future[T] | None = None

    @property
    def is_under_way(self) -> bool:
        return self._pending is not None and not self._pending.done()

    async def result(self, timeout: float) -> T:
        """Raises asyncio.TimeoutError."""
        if self._pending is None or self._pending.done():
            self._pending = Future()
            self._pending.set_running_or_notify_cancel()  # one caller's timeout cancels nothing
            threading.Thread(target=self._run, args=(self._pending,), daemon=True).start()
        return await wait_for(asyncio.wrap_future(self._pending), timeout)

    async def settled(self, timeout: float) -> None:
        """Waits out a call under way, so that the next result is from a new one."""
        if self.is_under_way:
            with contextlib.suppress(Exception):
                await self.result(timeout)

    def _run(self, future: "Future[T]") -> None:
        try:
            future.set_result(self._function())
        except Exception as error:
            future.set_exception(error)
