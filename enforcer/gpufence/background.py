"""Work that runs beside its caller: tasks, and threads for calls that can stall."""

import asyncio
import contextlib
import errno
import logging
import os
import queue
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Generic, TypeVar

from .errors import GpufenceError, describe
from .timeouts import dismiss, now

T = TypeVar("T")

_MOST_IDLE_THREADS = 2
_CLEAN_UP_SECONDS = 1

log = logging.getLogger(__name__)
_tasks: set["asyncio.Task[None]"] = set()  # asyncio itself keeps only weak references


def in_background(work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
    """Starts a task that nobody need wait for. Its failure is logged."""
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_finish)
    return task


def _finish(task: "asyncio.Task[None]") -> None:
    _tasks.discard(task)
    if not task.cancelled():
        with logging_errors():
            task.result()


async def cancel_other_tasks() -> None:
    """asyncio.run cancels only once, and a task that is starting a child then waits for ever."""
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_CLEAN_UP_SECONDS)


@contextlib.contextmanager
def logging_errors() -> Iterator[None]:
    """Logs a failure and carries on. Use it for work that a timer will repeat."""
    try:
        yield
    except (GpufenceError, OSError) as error:
        log.error("%s", describe(error))


class _Threads:
    """As many threads as are needed. A few stay for the next call, since starting one is slow."""

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Callable[[], None]]] = []  # each idle thread's inbox
        os.register_at_fork(after_in_child=self._idle.clear)

    def run(self, work: Callable[[], None]) -> None:
        """Call it from the event loop's thread only."""
        if self._idle:
            inbox = self._idle.pop()
        else:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(inbox,), daemon=True).start()
        inbox.put(work)

    def _serve(self, inbox: "queue.SimpleQueue[Callable[[], None]]") -> None:
        while True:
            inbox.get()()
            if len(self._idle) >= _MOST_IDLE_THREADS:
                return
            self._idle.append(inbox)


_threads = _Threads()


def in_thread(
    function: Callable[..., T], *arguments: Any, must_finish: bool = False
) -> "asyncio.Future[T]":
    """Starts a call in a free thread. Only with `must_finish` does the process's exit wait for it.

    This is not asyncio.to_thread, because a few stuck calls would use up its pool.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()
    future.add_done_callback(dismiss)

    def deliver(setter: Callable[[Any], None], outcome: object) -> None:
        if not future.cancelled():
            setter(outcome)

    def run() -> None:
        outcome: tuple[Callable[[Any], None], object]
        try:
            outcome = future.set_result, function(*arguments)
        except Exception as error:
            outcome = future.set_exception, error
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(deliver, *outcome)

    try:
        if must_finish:
            threading.Thread(target=run).start()
        else:
            _threads.run(run)
    except RuntimeError as error:
        future.set_exception(OSError(errno.EAGAIN, str(error)))
    return future


class SlowCall(Generic[T]):
    """A call that may never return. However often it is started, it ties up one thread."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._pending: asyncio.Future[T] | None = None
        self._began = 0.0

    @property
    def is_under_way(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def start(self) -> "asyncio.Future[T]":
        """Returns the call that is under way, or else a new one. Do not cancel it."""
        if self._pending is None or self._pending.done():
            self._pending, self._began = in_thread(self._function), now()
        return self._pending

    async def result(self, seconds: float) -> T:
        """Raises asyncio.TimeoutError once the call is that old, so a stall delays only once."""
        call = self.start()
        if (left := self._began + seconds - now()) > 0:
            await asyncio.wait([call], timeout=left)
        if not call.done():
            raise asyncio.TimeoutError
        return call.result()
