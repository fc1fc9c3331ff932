"""Carries out the ledger: saves it, writes it into the guard, and ends leases whose jobs ended."""

import asyncio
import logging
import os
from collections.abc import Callable

from .. import store
from ..config import Config
from ..errors import GpufenceError, describe
from ..fence import Fence, remove_guard
from ..fence.rules import Exemptions
from ..ledger import Ledger
from ..model import Cgroup, Holder, Lease, ProcessId, State
from ..node import processes
from ..node.cgroups import Hierarchy, lineage
from ..node.exemptions import existing_cgroups
from .chronicle import chronicle
from .events import DirectoryWatch, exit_of, in_background, logging_errors
from .hardware import hardware

log = logging.getLogger(__name__)


class Keeper:
    def __init__(self, config: Config, hierarchy: Hierarchy, fence: Fence, ledger: Ledger) -> None:
        self.ledger = ledger
        self.config = config  # a reload replaces it, so nobody keeps a copy
        self.exempt_uids = fence.rules().exemptions.uids
        self.exempt_cgroups: list[Cgroup] = []
        self.failure: str | None = None  # of the last commit: while it lasts, nobody gets a lease
        self._hierarchy = hierarchy
        self._fence = fence
        self._directories = DirectoryWatch(self._on_cgroup_change)
        self._cannot_arm = False
        self._owner_watches: dict[ProcessId, asyncio.Task[None]] = {}
        self._listeners: list[Callable[[], None]] = []

    @property
    def enforcing(self) -> bool:
        return self.config.mode == "enforce" and not store.is_disarmed()

    def kills(self, lease: Lease) -> bool:
        return lease.enforced and self.enforcing

    def is_exempt(self, holder: Holder) -> bool:
        in_cgroup = any(cgroup.contains(holder.cgroup) for cgroup in self.exempt_cgroups)
        return in_cgroup or self.exempt_uids.issuperset(holder.uids)

    def after_each_commit(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def start(self) -> None:
        """Arms the guard, or raises."""
        self._end_finished_leases()
        self.commit()
        hardware.after_each_change(self.reconcile)

    def reconcile(self) -> None:
        """Catches up with the node. It can be repeated, so the next call mends a failure."""
        self._end_finished_leases()
        with logging_errors():
            self.commit()

    def catch_up(self) -> None:
        """Before a request is judged: an event may still be on its way."""
        if self._end_finished_leases():
            self.reconcile()

    def end(self, lease: Lease, why: str) -> None:
        if (current := self.ledger.get(lease.name)) and current.state is State.LEASED:
            chronicle.ended(self.ledger.end(lease.name), why)

    def commit(self) -> None:
        """File first, kernel second: after a crash the ledger explains every grant."""
        try:
            self._save_and_apply()
            self.failure = None
        except (GpufenceError, OSError) as error:
            self.failure = describe(error)
            raise
        finally:
            self._watch_owners()
            for listener in self._listeners:
                asyncio.get_running_loop().call_soon(listener)

    def _follow_hardware(self) -> None:
        before = {lease.name: lease for lease in self.ledger}
        self.ledger.follow(hardware.last_seen)
        for lease in self.ledger:
            for old, new in zip(before[lease.name].gpus, lease.gpus, strict=True):
                if old.device != new.device:
                    log.warning("%s of %s: %s", old, lease, new.problem or f"now {new.device}")

    def _save_and_apply(self) -> None:
        if hardware.has_been_seen:
            self._follow_hardware()
        try:
            store.save_ledger(self.ledger)
        except OSError:
            self._apply(only_revoke=True)  # a full disk must not keep a finished job's GPUs open
            raise
        self._apply()

    def _apply(self, only_revoke: bool = False) -> None:
        self._watch_cgroups()
        self.exempt_cgroups = existing_cgroups(self._hierarchy, self.config.exempt_cgroups)
        exempt_ids = frozenset(cgroup.id for cgroup in self.exempt_cgroups)
        self._fence.apply(self.ledger, Exemptions(self.exempt_uids, exempt_ids), only_revoke)
        # The maps are filled before the program is attached, so arming denies no leased job.
        if not store.is_disarmed():
            self._cannot_arm = True
            self._fence.arm(hardware.fenced, audit=self.config.mode == "audit")
        self._cannot_arm = False
        # Asked again, because `gpufence disarm` takes no lock: it has to work while we hang.
        if store.is_disarmed():
            self._fence.detach()
            remove_guard()

    def _on_cgroup_change(self) -> None:
        # Arming makes a trial cgroup, so a failure would wake us again for ever.
        if not self._cannot_arm:
            self.reconcile()

    def _watch_cgroups(self) -> None:
        leased = (cgroup.path for lease in self.ledger.live() for cgroup in lease.cgroups)
        parents = {os.path.dirname(path) for path in leased}
        parents.update(each for path in self.config.exempt_cgroups for each in lineage(path)[:-1])
        self._directories.watch_only(map(self._hierarchy.directory, parents))

    def _watch_owners(self) -> None:
        async def watch(owner: ProcessId) -> None:
            await exit_of(owner)
            self.reconcile()

        owners = {lease.owner for lease in self.ledger.live() if lease.owner}
        for owner in self._owner_watches.keys() - owners:
            self._owner_watches.pop(owner).cancel()
        for owner in owners - self._owner_watches.keys():
            self._owner_watches[owner] = in_background(watch(owner))

    def _end_finished_leases(self) -> bool:
        """An empty cgroup is no end: a scheduler's job can sit idle between steps.

        Nor is a removed one, for a starter's job: it gets a new one to restart from a checkpoint.
        """
        live = self.ledger.live()
        for lease in live:
            has_starter = lease.owner and lease.slot
            with logging_errors():
                if lease.owner and not processes.is_alive(lease.owner):
                    self.end(lease, f"its owner, pid {lease.owner.pid}, exited")
                elif not has_starter and not any(map(self._hierarchy.exists, lease.cgroups)):
                    self.end(lease, "its cgroup was removed")
        return len(self.ledger.live()) < len(live)
