"""Questions for the user directory, which can hang."""

import asyncio
import bisect
import contextlib
import functools
import re
import time
from collections.abc import Sequence

from .. import files
from ..node import exemptions, processes
from .events import SlowCall

DIRECTORY_SECONDS = 2

_NAME_SECONDS = 60
_MOST_NAMES = 1024


class _Name:
    def __init__(self, uid: int) -> None:
        self._look_up = SlowCall(lambda: processes.user_name(uid))
        self._name = self._number = str(uid)
        self._expires = 0.0

    async def get(self) -> str:
        """While the directory hangs, the last answer stands."""
        if time.monotonic() >= self._expires or self._name == self._number:
            with contextlib.suppress(asyncio.TimeoutError):
                self._name = await self._look_up.result(DIRECTORY_SECONDS)
            self._expires = time.monotonic() + _NAME_SECONDS
        return self._name


_name_of = functools.lru_cache(_MOST_NAMES)(_Name)


async def user_name(uid: int) -> str:
    return await _name_of(uid).get()


class Subordinates:
    """A user with rootless containers can act under each uid of a range."""

    def __init__(self) -> None:
        self._text = ""
        self._ranges: list[tuple[int, int, str]] = []  # first, count and owner

    def refresh(self) -> None:
        with contextlib.suppress(OSError):
            if self._text != (text := files.read_text("/etc/subuid")):
                lines = re.findall(r"^([^:\n]+):([1-9]\d{0,9}):(\d{1,10})$", text, re.M)
                self._ranges = sorted(
                    (int(first), int(count), user) for user, first, count in lines
                )
                self._text = text

    def first_of(self, uid: int) -> int:
        """It stands for the whole range. Any other uid stands for itself."""
        return found[0] if (found := self._range_of(uid)) else uid

    def owner_of(self, uid: int) -> str | None:
        return found[2] if (found := self._range_of(uid)) else None

    def _range_of(self, uid: int) -> tuple[int, int, str] | None:
        at = bisect.bisect(self._ranges, (uid + 1,))
        found = self._ranges[at - 1] if at else None
        return found if found and uid < found[0] + found[1] else None


subordinates = Subordinates()  # a process has one /etc/subuid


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
