"""The cgroups that we make, for `gpufence run` and in Slurm's Prolog, and so must remove."""

import contextlib
import json
from collections.abc import Iterator

from .. import files, paths
from ..errors import RefusedError
from ..model import Lease, is_within
from ..node.cgroups import Hierarchy
from ..schedulers.slurm import steps
from .events import logging_errors
from .keeper import Keeper


class OwnCgroups:
    def __init__(self, hierarchy: Hierarchy, keeper: Keeper) -> None:
        self._hierarchy = hierarchy
        self._ledger = keeper.ledger
        self._requested: set[str] = set()
        self._paths: set[str] = set()
        with contextlib.suppress(OSError, ValueError, TypeError):  # at worst, empty ones remain
            self._paths = set(map(str, json.loads(paths.RUN_CGROUPS.read_bytes())))
        keeper.after_each_commit(self.remove_spent)

    @contextlib.contextmanager
    def making(self, path: str) -> Iterator[None]:
        """It is removed once it is empty, has no lease, and the block has been left."""
        self._save(self._paths | {path})  # first, so that no crash can leave one behind
        self._requested.add(path)
        try:
            yield
        finally:
            self._requested.discard(path)
            self.remove_spent()

    def has(self, path: str) -> bool:
        return path in self._paths

    def remove_spent(self) -> None:
        needed = filter(self._keeps_an_empty_cgroup, self._ledger)
        leased = {cgroup.path for lease in needed for cgroup in lease.cgroups}
        with logging_errors():
            # Deepest first, and none that has come to hold another lease's.
            unused = (
                path
                for path in sorted(self._paths - self._requested, reverse=True)
                if not any(is_within(each, path) for each in leased | self._requested)
            )
            if removed := set(filter(self._remove, unused)):
                self._save(self._paths - removed)

    def _keeps_an_empty_cgroup(self, lease: Lease) -> bool:
        """A rebuilt lease has lost its owner, so only its cgroup can show that `run` is over."""
        if lease.origin != "recovered":
            return True
        path = lease.cgroups[0].path
        can_idle = path not in self._paths or steps.is_job_cgroup(path)
        return bool(lease.gpus) and can_idle

    def _remove(self, path: str) -> bool:
        try:
            cgroup = self._hierarchy.look_up(path)
        except RefusedError:
            return True
        if self._hierarchy.is_populated(cgroup):
            return False
        if steps.is_job_cgroup(path):
            return steps.remove_if_empty(self._hierarchy, cgroup) and not self._hierarchy.exists(
                cgroup
            )
        return self._hierarchy.remove(cgroup)

    def _save(self, cgroups: set[str]) -> None:
        files.replace(paths.RUN_CGROUPS, json.dumps(sorted(cgroups)) + "\n", 0o600)
        self._paths = cgroups
