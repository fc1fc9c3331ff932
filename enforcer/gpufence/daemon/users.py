"""Questions for the user directory, which can hang."""

import asyncio

from ..node import processes
from .events import SlowCall

DIRECTORY_SECONDS = 2


async def user_name(uid: int) -> str:
    try:
        return await SlowCall(lambda: processes.user_name(uid)).result(DIRECTORY_SECONDS)
    except asyncio.TimeoutError:
        return str(uid)
