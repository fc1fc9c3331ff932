"""Lets a crowd of requests cost one scan, one survey or one query."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from .timeouts import dismiss

T = TypeVar("T")


class SharedCall(Generic[T]):
    """Runs a coroutine function one call at a time. All who wait for the next run share it."""

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self._work = work
        self._next: asyncio.Task[T] | None = None
        self._one_at_a_time = asyncio.Lock()

    async def result(self) -> T:
        """Returns the result of a run that begins after this call."""
        if self._next is None:
            self._next = asyncio.create_task(self._run_in_turn())
            self._next.add_done_callback(dismiss)
        return await asyncio.shield(self._next)

    async def _run_in_turn(self) -> T:
        async with self._one_at_a_time:
            self._next = None
            return await self._work()
