"""Questions for the user directory, which can hang."""

import asyncio
import contextlib
from collections.abc import Sequence

from ..node import exemptions, processes
from .events import SlowCall

DIRECTORY_SECONDS = 2


async def user_name(uid: int) -> str:
    try:
        return await SlowCall(lambda: processes.user_name(uid)).result(DIRECTORY_SECONDS)
    except asyncio.TimeoutError:
        return str(uid)


class ExemptUsers:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self.missing: list[str] = []
        self._look_up = SlowCall(self._existing_uids)

    async def resolve(self) -> frozenset[int] | None:
        """None while the directory service hangs."""
        with contextlib.suppress(asyncio.TimeoutError):
            return await self._look_up.result(DIRECTORY_SECONDS)
        return None

    def _existing_uids(self) -> frozenset[int]:
        uids = exemptions.existing_users(self._names)
        self.missing = [name for name in self._names if name not in uids]
        return frozenset(uids.values())
