"""From the names in the configuration to the ids that the guard compares."""

import contextlib
import pwd
from collections.abc import Iterable

from ..config import Config
from ..errors import RefusedError
from ..model import Cgroup
from .cgroups import Hierarchy


def existing_users(names: Iterable[str]) -> dict[str, int]:
    """Maps each name that exists to its uid. It can block on a directory service."""
    uids = {}
    for name in names:
        with contextlib.suppress(KeyError):
            uids[name] = pwd.getpwnam(name).pw_uid
    return uids


def existing_cgroups(hierarchy: Hierarchy, paths: Iterable[str]) -> list[Cgroup]:
    found = []
    for path in paths:
        with contextlib.suppress(RefusedError):
            found.append(hierarchy.look_up(path))
    return found


def doubts(config: Config, missing_users: Iterable[str], hierarchy: Hierarchy) -> list[str]:
    """Exemptions that are allowed, and probably not meant."""
    found = [
        f"the exempt user {name} does not exist"
        for name in missing_users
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
