"""Carries out the ledger: saves it, writes it into the guard, and ends leases whose jobs ended."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from .. import store
from ..config import Config
from ..errors import GpufenceError, NodeError, RefusedError, describe
from ..fence import Exemptions, Fence, remove_guard
from ..ledger import Ledger
from ..model import Cgroup, Lease, State
from ..node import inventory, processes
from ..node.cgroups import Hierarchy, lineage
from ..schedulers import Scheduler
from . import teardown
from .events import DirectoryWatch, exit_of, is_set_within
from .exemptions import existing_cgroups

RUN_CGROUP_PREFIX = "gpufence-"
# With kill_seconds = 0, a process that dies at once must not pass for unkillable.
_LEAST_KILL_SECONDS = 0.2

log = logging.getLogger(__name__)


class Keeper:
    def __init__(
        self,
        config: Config,
        hierarchy: Hierarchy,
        fence: Fence,
        ledger: Ledger,
        schedulers: Mapping[str, Scheduler],
    ) -> None:
        self.ledger = ledger
        self.exempt_uids: frozenset[int] = frozenset()
        self._config = config
        self._hierarchy = hierarchy
        self._fence = fence
        self._schedulers = schedulers
        self._kill_seconds = max(config.kill_seconds, _LEAST_KILL_SECONDS)
        self._directories = DirectoryWatch(self._on_cgroup_change)
        self._cannot_arm = False
        self._owner_watches: dict[str, asyncio.Task[None]] = {}
        self._teardowns: dict[str, asyncio.Task[None]] = {}
        self._spent_cgroups: set[Cgroup] = set()  # ours to remove, once they are empty
        self._changed = asyncio.Event()

    @property
    def enforcing(self) -> bool:
        return self._config.mode == "enforce" and not store.is_disarmed()

    def kills(self, lease: Lease) -> bool:
        return lease.enforced and self.enforcing

    def start(self, exempt_uids: frozenset[int]) -> None:
        """Arms the guard, or raises."""
        self.exempt_uids = exempt_uids
        self._end_finished_leases()
        self._commit()
        self._start_teardowns()
        for lease in self.ledger.live():
            self._watch_owner(lease)

    def reconcile(self) -> None:
        """Catches up with the node. It can be repeated, so the next call mends a failure."""
        self._end_finished_leases()
        for cgroup in list(self._spent_cgroups):
            with _logging_errors():
                if not self._hierarchy.is_populated(cgroup) and self._hierarchy.remove(cgroup):
                    self._spent_cgroups.remove(cgroup)
        with _logging_errors():
            self._commit()
        self._start_teardowns()

    async def acquire(
        self, wanted: Lease, wait: float, is_wanted: Callable[[], bool], alias: str | None = None
    ) -> Lease:
        """Waits that long for live holders, and in any case for a teardown under way."""
        now = asyncio.get_running_loop().time
        began = now()
        self.reconcile()
        while is_wanted():
            name = alias if alias and self.ledger.get(wanted.name) else wanted.name
            lease = replace(wanted, name=name, enforced=self.enforcing)
            conflicts = self.ledger.conflicts(lease)
            if not conflicts:
                return self._admit(lease)
            lasting = [each for each in conflicts if each.holder.state is not State.CLEARING]
            if hopeless := [each for each in lasting if not each.over_gpu]:
                raise RefusedError(hopeless[0].message)
            remaining = began + (wait if lasting else wait + self._kill_seconds + 1) - now()
            if remaining <= 0:
                raise RefusedError((lasting or conflicts)[0].message)
            await is_set_within(self._changed, remaining)
        raise RefusedError(f"job {wanted.name} ended before it got its lease")

    def extend(self, lease: Lease, cgroup: Cgroup) -> Lease:
        lease = self.ledger.add_cgroup(lease.name, cgroup)
        self._commit()
        return lease

    async def release(self, ending: Lease) -> Lease | None:
        """Returns after teardown: None, or the lease if it is left in quarantine."""
        self._end(ending.name, "released")
        self.reconcile()
        while (lease := self.ledger.get(ending.name)) and lease.cgroups == ending.cgroups:
            if lease.state is not State.CLEARING:
                return lease if lease.state is State.QUARANTINED else None
            await self._changed.wait()
        return None

    def _admit(self, lease: Lease) -> Lease:
        for cgroup in lease.cgroups:
            if not self._hierarchy.exists(cgroup):
                raise RefusedError(f"cgroup {cgroup.path} is gone")
        self.ledger.admit(lease)
        try:
            self._commit()
        except (GpufenceError, OSError) as error:
            self.ledger.forget(lease.name)
            self.reconcile()
            raise NodeError(f"cannot fence job {lease.name}: {describe(error)}") from error
        self._watch_owner(lease)
        gpus = ", ".join(map(str, lease.gpus)) or "no GPU"
        log.info("leased %s to %s%s", gpus, lease, "" if lease.enforced else ", only watched")
        return lease

    def _commit(self) -> None:
        """File first, kernel second: after a crash the ledger explains every grant."""
        try:
            store.save_ledger(self.ledger)
        except OSError:
            self._apply(only_revoke=True)  # a full disk must not keep a finished job's GPUs open
            raise
        else:
            self._apply()
        finally:
            self._changed.set()
            self._changed = asyncio.Event()

    def _apply(self, only_revoke: bool = False) -> None:
        self._watch_cgroups()
        exempt = existing_cgroups(self._hierarchy, self._config.exempt_cgroups)
        exemptions = Exemptions(self.exempt_uids, frozenset(cgroup.id for cgroup in exempt))
        self._fence.apply(self.ledger, exemptions, only_revoke)
        # The maps are filled before the program is attached, so arming denies no leased job.
        if not store.is_disarmed():
            self._cannot_arm = True
            self._fence.arm(inventory.gpu_major(), audit=self._config.mode == "audit")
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
        parents = {str(PurePosixPath(path).parent) for path in leased}
        parents.update(each for path in self._config.exempt_cgroups for each in lineage(path)[:-1])
        self._directories.watch_only(map(self._hierarchy.directory, parents))

    def _watch_owner(self, lease: Lease) -> None:
        async def watch() -> None:
            if lease.owner:
                await exit_of(lease.owner)
                self.reconcile()

        self._owner_watches[lease.name] = asyncio.create_task(watch())

    def _end_finished_leases(self) -> None:
        """An empty cgroup is no end: a scheduler's job can sit idle between steps."""
        for lease in self.ledger.live():
            with _logging_errors():
                if lease.owner and not processes.is_alive(lease.owner):
                    self._end(lease.name, f"its owner, pid {lease.owner.pid}, exited")
                elif not any(map(self._hierarchy.exists, lease.cgroups)):
                    self._end(lease.name, "its cgroup was removed")

    def _end(self, name: str, why: str) -> None:
        if (lease := self.ledger.get(name)) and lease.state is State.LEASED:
            log.info("ending the lease of %s: %s", self.ledger.end(name), why)
        if watch := self._owner_watches.pop(name, None):
            watch.cancel()

    def _start_teardowns(self) -> None:
        for lease in self.ledger:
            if lease.state is not State.LEASED and lease.name not in self._teardowns:
                self._teardowns[lease.name] = asyncio.create_task(self._tear_down(lease))

    async def _tear_down(self, lease: Lease) -> None:
        try:
            if self.kills(lease):
                await self._kill_and_wait(lease)
            if lease.origin == "run":
                self._spent_cgroups.add(lease.cgroups[0])
        except (GpufenceError, OSError) as error:
            self._quarantine(lease, f"the teardown of {lease} failed: {describe(error)}")
            await asyncio.sleep(self._kill_seconds)  # then reconcile() tries again
        else:
            self.ledger.forget(lease.name)
            log.info("tore down %s", lease)
        finally:
            del self._teardowns[lease.name]
        self.reconcile()

    async def _kill_and_wait(self, lease: Lease) -> None:
        if lease.killed is None:
            doomed = teardown.kill(self._hierarchy, lease, self._schedulers.get(lease.origin))
            lease = self.ledger.record_kill(lease.name, doomed)
            if doomed:
                with _logging_errors():
                    self._commit()
        try:
            await asyncio.wait_for(teardown.until_gone(self._hierarchy, lease), self._kill_seconds)
        except asyncio.TimeoutError:
            self._quarantine(lease, teardown.name_holders(lease))
            await teardown.until_gone(self._hierarchy, lease)

    def _quarantine(self, lease: Lease, reason: str) -> None:
        self.ledger.quarantine(lease.name, reason)
        log.error("quarantined %s: %s", ", ".join(map(str, lease.gpus)) or "no GPU", reason)
        with _logging_errors():
            self._commit()


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except (GpufenceError, OSError) as error:
        log.error("%s", describe(error))
