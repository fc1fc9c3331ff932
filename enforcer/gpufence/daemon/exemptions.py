"""From the names in the configuration to the ids that the guard compares."""

import asyncio
import contextlib
import pwd
from collections.abc import Iterable, Sequence

from ..config import Config
from ..errors import RefusedError
from ..model import Cgroup
from ..node.cgroups import Hierarchy
from .events import SlowCall
from .users import DIRECTORY_SECONDS


class ExemptUsers:
    def __init__(self, names: Sequence[str], last_known: frozenset[int]) -> None:
        self._names = names
        self._uids = last_known
        self.missing: list[str] = []
        self._look_up = SlowCall(self._existing_uids)

    async def resolve(self) -> frozenset[int]:
        """While the directory service hangs, the last answer stands."""
        with contextlib.suppress(asyncio.TimeoutError):
            self._uids = await self._look_up.result(DIRECTORY_SECONDS)
        return self._uids

    def _existing_uids(self) -> frozenset[int]:
        uids = {}
        for name in self._names:
            with contextlib.suppress(KeyError):
                uids[name] = pwd.getpwnam(name).pw_uid
        self.missing = [name for name in self._names if name not in uids]
        return frozenset(uids.values())


def existing_cgroups(hierarchy: Hierarchy, paths: Iterable[str]) -> list[Cgroup]:
    found = []
    for path in paths:
        with contextlib.suppress(RefusedError):
            found.append(hierarchy.look_up(path))
    return found


def doubts(config: Config, users: ExemptUsers, hierarchy: Hierarchy) -> list[str]:
    """Exemptions that are allowed, and probably not meant."""
    found = [
        f"the exempt user {name} does not exist"
        for name in users.missing
        if name not in Config.exempt_users
    ]
    if "root" not in config.exempt_users:
        found.append("root is not in exempt_users, so nvidia-smi and GPU discovery see no GPU")
    for path in config.exempt_cgroups:
        cgroups = existing_cgroups(hierarchy, [path])
        if not cgroups:
            found.append(f"the exempt cgroup {path} does not exist")
        elif cgroups[0].path == "/":
            found.append("the root cgroup is exempt, so everyone outside a lease opens every GPU")
    return found
