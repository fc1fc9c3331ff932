"""Questions for the user directory, which can hang."""

import asyncio
import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from ..node import exemptions, processes
from .events import SlowCall

DIRECTORY_SECONDS = 2

_SUBUID = Path("/etc/subuid")


async def user_name(uid: int) -> str:
    try:
        return await SlowCall(lambda: processes.user_name(uid)).result(DIRECTORY_SECONDS)
    except asyncio.TimeoutError:
        return str(uid)


def subordinate_ranges() -> list[tuple[range, str]]:
    """A user with rootless containers can act under each of these uids."""
    with contextlib.suppress(OSError):
        lines = re.findall(r"^([^:\n]+):(\d+):(\d+)$", _SUBUID.read_text(errors="replace"), re.M)
        return [(range(int(first), int(first) + int(count)), user) for user, first, count in lines]
    return []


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
