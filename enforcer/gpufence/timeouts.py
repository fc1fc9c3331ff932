"""The daemon's clock, time limits that lose no cancellation, and pauses that grow."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


def now() -> float:
    """Seconds on the event loop's clock. A test passes in a loop with a clock of its own."""
    return asyncio.get_running_loop().time()


async def wait_for(work: Awaitable[T], seconds: float) -> T:
    """Like asyncio.wait_for, which before Python 3.12 can ignore a cancellation."""
    inner = asyncio.ensure_future(work)
    inner.add_done_callback(dismiss)
    try:
        await asyncio.wait([inner], timeout=seconds)
    finally:
        if is_late := inner.cancel():
            await asyncio.wait([inner])  # it may be watching a descriptor that our caller closes
    if is_late and inner.cancelled():
        raise asyncio.TimeoutError
    return inner.result()


async def is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(asyncio.TimeoutError):
        await wait_for(event.wait(), seconds)
    return event.is_set()


def dismiss(future: "asyncio.Future[T]") -> None:
    """A done callback that keeps asyncio from logging a failure that nobody waited for."""
    if not future.cancelled():
        future.exception()


class Backoff:
    """Gives ever longer pauses between tries, up to a limit."""

    def __init__(self, first: float, longest: float, factor: float = 2) -> None:
        self._first = self._next = first
        self._longest = longest
        self._factor = factor

    @property
    def has_begun(self) -> bool:
        return self._next != self._first

    def next_seconds(self) -> float:
        seconds, self._next = self._next, min(self._factor * self._next, self._longest)
        return seconds

    def reset(self) -> None:
        self._next = self._first
