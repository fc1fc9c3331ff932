"""From the names in the configuration to the ids that the guard compares."""

import asyncio
import contextlib
import pwd
from collections.abc import Iterable, Sequence

from ..errors import RefusedError
from ..model import Cgroup
from ..node.cgroups import Hierarchy
from .events import SlowCall
from .lookups import DIRECTORY_SECONDS


class ExemptUsers:
    def __init__(self, names: Sequence[str], last_known: frozenset[int]) -> None:
        self._names = names
        self._uids = last_known
        self._look_up = SlowCall(self._existing_uids)

    async def resolve(self) -> frozenset[int]:
        """While the directory service hangs, the last answer stands."""
        with contextlib.suppress(asyncio.TimeoutError):
            self._uids = await self._look_up.result(DIRECTORY_SECONDS)
        return self._uids

    def _existing_uids(self) -> frozenset[int]:
        uids = set()
        for name in self._names:
            with contextlib.suppress(KeyError):
                uids.add(pwd.getpwnam(name).pw_uid)
        return frozenset(uids)


def existing_cgroups(hierarchy: Hierarchy, paths: Iterable[str]) -> list[Cgroup]:
    found = []
    for path in paths:
        with contextlib.suppress(RefusedError):
            found.append(hierarchy.look_up(path))
    return found
