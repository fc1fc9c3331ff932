"""The only writer of the ledger and of the guard's maps. Every change ends in the same step."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from gpufence_hooks import modes

from ... import store, trail
from ...background import logging_errors
from ...config import Config
from ...errors import GpufenceError, NodeError, describe
from ...fence.rules import Exemptions
from ...fence.writer import FenceWriter
from ...ledger import Ledger
from ...ledger.obstacles import BlockedError
from ...ledger.waiters import Admitted, Decision, Due, Ended, Evicting, Refused, Waiter
from ...ledger.writable import WritableLedger
from ...model import Cgroup, Gpu, Holder, Lease, ProcessId, Quarantine, State
from ...node import containers
from ...node.cgroups import Hierarchy
from ...node.exemptions import existing_cgroups
from ...timeouts import now
from ..audit.log import AuditLog
from ..watch.gpus import GpuWatch
from .processes import JobProcesses

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ticket:
    """How a request in the queue hears of its turn, and of its outcome."""

    is_due: asyncio.Event
    outcome: "asyncio.Future[Lease]"
    asked_at: float


class LeaseState:
    """Owns the ledger, the settings in force and the guard. None of its methods waits."""

    def __init__(
        self,
        config: Config,
        stored: Ledger,
        fence: FenceWriter,
        hierarchy: Hierarchy,
        gpus: GpuWatch,
        processes: JobProcesses,
        audit_log: AuditLog,
    ) -> None:
        self._ledger = WritableLedger(stored, stored.quarantines)
        self.ledger: Ledger = self._ledger
        self.config = config  # a reload replaces it, so nobody keeps a copy
        self.exempt_uids: frozenset[int] = frozenset()
        self.exempt_cgroups: list[Cgroup] = []
        self.exempt_containers: frozenset[str] = frozenset()
        self.spared_containers: frozenset[Cgroup] = frozenset()
        self.failure: str | None = None  # of the last write: while it lasts, nobody gets a lease
        self._fence = fence
        self._hierarchy = hierarchy
        self._gpus = gpus
        self._processes = processes
        self._audit_log = audit_log
        self._after_change: Callable[[], None] | None = None
        self._tickets: dict[Waiter, Ticket] = {}
        self._last_written: object = None
        self._next_step: asyncio.Handle | None = None
        self._is_stepping = self._is_paused = self._is_stopped = False

    @property
    def enforcing(self) -> bool:
        return self.config.mode == "enforce" and not store.is_disarmed()

    @property
    def is_off(self) -> bool:
        """Until its last fenced job has ended, a node that is switched off is in audit mode."""
        return self.config.mode == "off" and not any(lease.enforced for lease in self._ledger)

    def fences(self, lease: Lease) -> bool:
        return lease.enforced and not store.is_disarmed()

    def kills(self, lease: Lease) -> bool:
        return lease.enforced and self.enforcing

    def is_exempt(self, holder: Holder) -> bool:
        path = holder.cgroup
        if any(cgroup.contains(path) for cgroup in self.exempt_cgroups):
            return True
        if not holder.in_container:
            return self.exempt_uids.issuperset(holder.uids)
        if not self.exempt_containers.isdisjoint(containers.genuine_ids_in(self._hierarchy, path)):
            return True
        users_count = self.config.exempt_users_in_containers or not self._fence.sees_containers
        is_spared = any(cgroup.contains(path) for cgroup in self.spared_containers)
        return (users_count or is_spared) and self.exempt_uids.issuperset(holder.uids)

    # The whole

    def start(self, after_change: Callable[[], None]) -> None:
        """Arms the guard, or raises. Until now, changes were only in memory."""
        self.catch_up()
        self._after_change = after_change
        self.commit()

    def stop(self) -> None:
        """Grants nothing more. A waiter that left would let in another, which gets no answer."""
        self._is_stopped = True

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Requests wait inside this block, and none is refused for that."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
            self._changed()

    def commit(self) -> None:
        """Writes the file and the maps even if nothing has changed. Raises if that fails."""
        self._last_written = None
        self._step()

    def catch_up(self) -> None:
        """Ends the leases whose jobs are gone, and follows the GPUs and the exempt cgroups."""
        for lease in self._ledger.live():
            with logging_errors():
                if why := self._processes.why_finished(lease):
                    self.end(lease, why)
        self._changed()

    def repair(self) -> None:
        """Catches up, and writes everything again. That mends a failed write or deleted pins."""
        self._last_written = None
        self.catch_up()

    def configure(self, config: Config, exempt_uids: frozenset[int]) -> None:
        """Raises if they do not reach the kernel. They stay, and the timer tries again."""
        self.config, self.exempt_uids = config, exempt_uids
        self.commit()

    def exempt(self, uids: frozenset[int]) -> None:
        if uids != self.exempt_uids:
            self.exempt_uids = uids
            self._changed()

    def note_containers(self, exempt: frozenset[str], spared: frozenset[Cgroup]) -> None:
        if (exempt, spared) != (self.exempt_containers, self.spared_containers):
            self.exempt_containers, self.spared_containers = exempt, spared
            self._changed()

    # The queue. Its steps are put off by a turn of the loop, so that a crowd shares one.

    def enqueue(self, waiter: Waiter) -> Ticket:
        self._ledger.enqueue(waiter)
        outcome = asyncio.get_running_loop().create_future()
        self._tickets[waiter] = Ticket(asyncio.Event(), outcome, now())
        self.advance()
        return self._tickets[waiter]

    def approve(self, waiter: Waiter, leftovers: tuple[ProcessId, ...]) -> None:
        """A request that was due has passed its last check."""
        waiter.lease = replace(waiter.lease, leftovers=leftovers, began=time.time())
        waiter.is_checked = waiter.is_due
        self.advance()

    def withdraw(self, waiter: Waiter, error: Exception | None = None) -> None:
        if ticket := self._tickets.pop(waiter, None):
            self._ledger.withdraw(waiter)
            if error:
                ticket.outcome.set_exception(error)
            self.advance()

    def advance(self) -> None:
        """Serves the queue soon. Call it after changing a waiter's deadline or its evictions."""
        self._step_at(0)

    # Leases

    def put(self, lease: Lease, instead_of: Lease | None = None) -> Lease:
        """Records a fact, such as an adopted job. A request goes through the queue."""
        if instead_of:
            self._ledger.forget(instead_of.name)
        self._ledger.put(lease)
        self._changed()
        return lease

    def attach(
        self, name: str, cgroup: Cgroup, leftovers: tuple[ProcessId, ...], instead_of: Lease | None
    ) -> Lease:
        """Adds a cgroup to a lease. `instead_of` is a rebuilt lease that had that cgroup."""
        if instead_of:
            self._ledger.forget(instead_of.name)
        lease = self._ledger.put(
            replace(self._ledger.add_cgroup(name, cgroup), leftovers=leftovers)
        )
        self.commit()
        return lease

    def name_users(self, name_of: Callable[[int], str]) -> None:
        """Fills in the names that the directory gave too late for the grant."""
        for lease in self._ledger:
            if lease.user == str(lease.uid) and (name := name_of(lease.uid)) != lease.user:
                self._ledger.put(replace(lease, user=name))
                self.advance()

    def forget(self, lease: Lease) -> None:
        """Drops a lease with no teardown."""
        self._ledger.forget(lease.name)
        self._changed()

    def end(self, lease: Lease, why: str, kills: bool = True) -> None:
        """Revokes a lease's grants, and so starts its teardown."""
        if (current := self._ledger.get(lease.name)) and current.state is State.LEASED:
            ended = self._ledger.end(lease.name)
            if not kills:
                self._ledger.record_kill(lease.name, ())
            self._changed()
            self._audit_log.ended(ended, why)

    def record_kill(self, lease: Lease, dying: Sequence[ProcessId]) -> Lease:
        lease = self._ledger.record_kill(lease.name, dying)
        if dying or self._ledger.waiters:  # or else the end of the teardown is soon enough
            self._changed()
        return lease

    def clear(self, lease: Lease, holders: Sequence[Holder], doubts: Sequence[Quarantine]) -> None:
        """Ends a teardown. The GPUs that these holders keep are quarantined."""
        self._ledger.clear(lease.name, holders, self.is_exempt, self._gpus.last_seen, doubts)
        self._changed()

    # Quarantines

    def judge(
        self, holders: Sequence[Holder], gpus: Iterable[Gpu], doubts: Sequence[Quarantine]
    ) -> None:
        """Makes the automatic quarantines agree with a scan of the whole node."""
        before = self._ledger.quarantines
        self._ledger.judge(holders, gpus, self.is_exempt, doubts)
        if self._ledger.quarantines != before:
            self._changed()

    def doubt(self, gpus: Iterable[Gpu], reason: str) -> None:
        self._ledger.doubt(gpus, reason)
        self._changed()

    def settle(self, gpu: Gpu, quarantine: Quarantine | None) -> None:
        """Replaces a GPU's automatic quarantine, or with None lifts it."""
        before = self._ledger.quarantines
        if quarantine:
            self._ledger.quarantine(quarantine)
        else:
            self._ledger.lift(gpu, by_admin=False)
        if self._ledger.quarantines != before:
            self._changed()

    def lift_automatic_quarantines(self) -> None:
        self._ledger.lift_automatic()
        self._changed()

    def quarantine(self, quarantine: Quarantine) -> None:
        self._ledger.quarantine(quarantine)
        self._changed()

    def resume(self, gpu: Gpu) -> None:
        self._ledger.lift(gpu, by_admin=True)
        self._changed()

    # The step

    def _changed(self) -> None:
        with logging_errors():
            self._step()

    def _step(self) -> None:
        """Serves the queue, saves, writes the maps, answers, and then tells the other parts."""
        if self._after_change is None:
            return
        assert not self._is_stepping, "after_change must not change the state"
        self._is_stepping = True
        try:
            self._serve_and_write()
        finally:
            try:
                self._after_change()
            finally:
                self._is_stepping = False

    @property
    def _serves_queue(self) -> bool:
        return not (self._is_paused or self._is_stopped)

    @property
    def _lets_hooks_pass(self) -> bool:
        """While the queue is paused, the mode may be about to change."""
        return self.is_off and not self._is_paused

    def _serve_and_write(self) -> None:
        self._follow_gpus()
        is_served = self._ledger.waiters and self._serves_queue
        decisions = self._ledger.advance(now(), self.enforcing) if is_served else []
        try:
            self._write()
        except (GpufenceError, OSError) as error:
            decisions = self._without_grants(decisions, error)
            raise
        finally:
            for decision in decisions:
                self._carry_out(decision)
            self._step_at(self._ledger.next_deadline() if self._serves_queue else None)

    def _step_at(self, moment: float | None) -> None:
        if self._next_step:
            self._next_step.cancel()
        loop = asyncio.get_running_loop()
        self._next_step = None if moment is None else loop.call_at(moment, self._changed)

    def _follow_gpus(self) -> None:
        if not self._gpus.has_been_seen:
            return
        before = {lease.name: lease for lease in self._ledger}
        self._ledger.follow(self._gpus.last_seen)
        for lease in self._ledger:
            for old, new in zip(before[lease.name].gpus, lease.gpus, strict=True):
                if old.device != new.device:
                    log.warning("%s of %s: %s", old, lease, new.problem or f"now {new.device}")

    def _write(self) -> None:
        """Writes what differs from the last try, so that a failure cannot keep waking us."""
        self.exempt_cgroups = existing_cgroups(self._hierarchy, self.config.exempt_cgroups)
        exempt = Exemptions(
            self.exempt_uids,
            frozenset(each.id for each in self.exempt_cgroups),
            self.exempt_containers,
            frozenset(each.id for each in self.spared_containers),
            stop_at_containers=not self.config.exempt_users_in_containers,
        )
        policy = (self._gpus.fenced, self.config.mode, store.is_disarmed(), self._lets_hooks_pass)
        wanted = (list(self._ledger), self._ledger.quarantines, exempt, policy)
        if wanted == self._last_written:
            return
        self._last_written = wanted
        try:
            self._save_and_apply(exempt)
            self.failure = None
        except (GpufenceError, OSError) as error:
            self.failure = describe(error)
            raise

    def _save_and_apply(self, exempt: Exemptions) -> None:
        """The file comes first, so that after a crash the ledger explains every grant."""
        try:
            store.save_ledger(self._ledger)
        except OSError:
            self._apply(exempt, only_revoke=True)  # a full disk must keep no ended job's GPUs open
            raise
        self._apply(exempt, only_revoke=False)

    def _apply(self, exempt: Exemptions, only_revoke: bool) -> None:
        # The maps are filled before the program is attached, so arming denies no leased job.
        self._fence.apply(self._ledger, exempt, only_revoke)
        if not (store.is_disarmed() or self.is_off):
            is_audit = self.config.mode != "enforce"
            self._fence.arm(self._gpus.fenced, is_audit, exempt.stop_at_containers)
        # Asked again, because `gpufence disarm` takes no lock: it has to work while we hang.
        if store.is_disarmed() or self.is_off:
            self._fence.disarm()
        if self._lets_hooks_pass and modes.current() not in (modes.OFF, modes.DISARMED):
            store.write_mode(modes.OFF)

    def _without_grants(self, decisions: list[Decision], error: Exception) -> list[Decision]:
        """Takes back the leases that could not be written. Returns the other decisions."""
        admitted = [each for each in decisions if isinstance(each, Admitted)]
        for waiter, lease in admitted:
            self._ledger.forget(lease.name)
            problem = NodeError(f"cannot fence job {lease.name}: {describe(error)}")
            self._tickets.pop(waiter).outcome.set_exception(problem)
        if admitted:
            asyncio.get_running_loop().call_soon(
                self._changed
            )  # others may have waited behind them
            with logging_errors():
                self._write()
        return [each for each in decisions if not isinstance(each, Admitted)]

    def _carry_out(self, decision: Decision) -> None:
        match decision:
            case Due(waiter):
                self._tickets[waiter].is_due.set()
            case Admitted(waiter, lease):
                ticket = self._tickets.pop(waiter)
                ticket.outcome.set_result(lease)
                if spared := self._ledger.spared_obstacle(lease):
                    self._audit_log.refused(spared.message, trail.of_lease(lease), really=False)
                self._audit_log.leased(lease, now() - ticket.asked_at)
            case Refused(waiter, causes):
                self._tickets.pop(waiter).outcome.set_exception(BlockedError(causes))
            case Evicting(waiter, victim):
                self._audit_log.evicting(victim, waiter.lease)
            case Ended(waiter, victim):
                self._audit_log.ended(victim, f"evicted for {waiter.lease}")
