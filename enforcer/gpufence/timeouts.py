"""A time limit that loses no cancellation."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def wait_for(work: Awaitable[T], seconds: float) -> T:
    """As asyncio's, which before Python 3.12 ignores a cancellation that meets the work's end."""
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


def dismiss(future: "asyncio.Future[T]") -> None:
    """A done callback, for a future whose failure is no news if nobody waits for it."""
    if not future.cancelled():
        future.exception()
