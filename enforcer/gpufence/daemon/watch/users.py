"""Users' names and subordinate uids. The user directory can hang, and nothing may wait for it."""

import asyncio
import bisect
import contextlib
import functools
import re

from ... import files
from ...background import SlowCall
from ...node import processes
from ...timeouts import now

_PASSWD, _SUBUID = "/etc/passwd", "/etc/subuid"
_BRIEF_SECONDS = 0.1  # a directory that is well answers within this
_FILE_SECONDS = 2
_NAME_SECONDS = 60
_MOST_NAMES = 1024


class _DirectoryName:
    """The directory's last good answer about one uid."""

    def __init__(self, uid: int) -> None:
        self.name: str | None = None
        self.expires = 0.0
        self.look_up = SlowCall(lambda: self._look_up(uid))

    def _look_up(self, uid: int) -> None:
        if (name := processes.user_name(uid)) != str(uid):
            self.name = name


class Users:
    """Names users from /etc/passwd at once, and from the directory when it has answered."""

    def __init__(self) -> None:
        self.local_uids: dict[str, int] = {}  # of the accounts in /etc/passwd
        self.local_names: dict[int, str] = {}
        self.subordinates = Subordinates("")
        self._in_directory = functools.lru_cache(_MOST_NAMES)(_DirectoryName)
        self._changes: dict[str, int] = {_PASSWD: -1, _SUBUID: -1}
        self._reading = SlowCall(self._read_files)

    async def read_files(self) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await self._reading.result(_FILE_SECONDS)

    def known_name(self, uid: int) -> str:
        """Never waits. The number stands in for a name that is not known."""
        entry = self._in_directory(uid)
        if now() >= entry.expires:
            entry.expires = now() + _NAME_SECONDS
            entry.look_up.start()
        return entry.name or self.local_names.get(uid) or str(uid)

    async def name(self, uid: int, seconds: float = _BRIEF_SECONDS) -> str:
        """Like `known_name`, but gives the directory a moment over a name that is not known."""
        if self.known_name(uid) == str(uid):
            with contextlib.suppress(asyncio.TimeoutError):
                await self._in_directory(uid).look_up.result(seconds)
        return self.known_name(uid)

    def _read_files(self) -> None:
        if not files.have_changed(self._changes):
            return
        self._changes = {path: files.changed_at(path) for path in self._changes}
        with contextlib.suppress(OSError):
            self.subordinates = Subordinates(files.read_text(_SUBUID))
        with contextlib.suppress(OSError):
            lines = re.findall(
                r"^([^:\n#+-][^:\n]*):[^:\n]*:(\d{1,10}):", files.read_text(_PASSWD), re.M
            )
            # The first line for a name or a uid counts.
            self.local_uids = {name: int(uid) for name, uid in reversed(lines)}
            self.local_names = {int(uid): name for name, uid in reversed(lines)}


class Subordinates:
    """The ranges in /etc/subuid. A user with rootless containers can act under each such uid."""

    def __init__(self, text: str) -> None:
        lines = re.findall(r"^([^:\n]+):([1-9]\d{0,9}):(\d{1,10})$", text, re.M)
        self._ranges = sorted((int(first), int(count), user) for user, first, count in lines)

    def first_of(self, uid: int) -> int:
        """Returns the first uid of a subordinate uid's range, and any other uid as it is."""
        return found[0] if (found := self._range_of(uid)) else uid

    def owner_of(self, uid: int) -> str | None:
        return found[2] if (found := self._range_of(uid)) else None

    def _range_of(self, uid: int) -> tuple[int, int, str] | None:
        at = bisect.bisect(self._ranges, (uid + 1,))
        found = self._ranges[at - 1] if at else None
        return found if found and uid < found[0] + found[1] else None
