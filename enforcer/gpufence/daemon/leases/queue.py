"""Takes each request through the checks and the ledger's queue."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any

from ... import paths
from ...errors import JobEndedError, UnusableGpuError
from ...ledger import obstacles
from ...ledger.obstacles import BlockedError
from ...ledger.waiters import Waiter
from ...model import Cgroup, Gpu, Lease, ProcessId, State
from ...names import Names
from ...timeouts import dismiss, now
from ..audit.log import AuditLog
from . import patience
from .admission import Admission
from .holders import HolderScans
from .processes import JobProcesses
from .state import LeaseState, Ticket

_OVERTIME_SECONDS = 3600  # a teardown may go on for as long as it makes progress


class LeaseQueue:
    """The ways in which a cgroup or a GPU joins a lease. All of them pass the same checks."""

    def __init__(
        self,
        state: LeaseState,
        admission: Admission,
        processes: JobProcesses,
        scans: HolderScans,
        audit_log: AuditLog,
    ) -> None:
        self._state = state
        self._ledger = state.ledger
        self._admission = admission
        self._processes = processes
        self._scans = scans
        self._audit_log = audit_log
        self._callers: dict[Waiter, Sequence[ProcessId]] = {}

    def waiter(self, lease: Lease, wait: float) -> Waiter:
        """Makes a request that waits that long for live holders, and longer for a teardown."""
        overtime = patience.least_seconds(self._state.config) + _OVERTIME_SECONDS
        return Waiter(lease, now() + wait, overtime)

    async def acquire(
        self,
        waiter: Waiter,
        callers: Sequence[ProcessId],
        negotiate: Callable[[], Coroutine[Any, Any, None]] | None = None,
        has_begun: bool = False,
    ) -> Lease:
        """Gives up when a caller exits, or if `negotiate`, which runs meanwhile, raises.

        `has_begun` is for a job that did not wait for its lease.
        """
        await self._scans.until_decided(waiter.lease.gpus)  # outside the queue, to hold up nobody
        await self._admission.first_check(waiter.lease, *waiter.lease.cgroups)
        self._clear_away_the_dead(waiter.lease)
        ticket = self._state.enqueue(waiter)
        self._callers[waiter] = callers
        work = [
            self._check_when_due(waiter, ticket, has_begun),
            self._processes.first_exit_of(callers),
        ]
        escorts = [
            asyncio.create_task(each) for each in (*work, *([negotiate()] if negotiate else []))
        ]
        awaited: list[asyncio.Future[Any]] = [ticket.outcome, *escorts]
        try:
            await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
            if ticket.outcome.done():
                return ticket.outcome.result()
            for escort in escorts:
                if escort.done():
                    escort.result()
            raise _ended_early(waiter.lease)
        finally:
            del self._callers[waiter]
            self._state.withdraw(waiter)
            for each in awaited:
                each.cancel()
                each.add_done_callback(dismiss)

    async def attach(
        self, lease: Lease, cgroup: Cgroup, has_begun: bool, instead_of: Lease | None = None
    ) -> Lease:
        """Adds a cgroup to a live lease, as for a restart from a checkpoint."""
        if cgroup in lease.cgroups:
            if self._state.failure:
                self._state.commit()
            return lease
        await self._admission.first_check(lease, cgroup)
        leftovers = await self._last_check(lease, cgroup, has_begun)
        current = self._ledger.get(lease.name)
        if not (current and current.identity == lease.identity and current.state is State.LEASED):
            raise _ended_early(lease)
        # A job that has begun anew while its hook let it pass has the host's numbers for its GPUs.
        has_passed = has_begun and not instead_of and current.enforced and paths.UNFENCED.exists()
        if has_passed and not self._processes.is_populated(current):
            self._state.put(replace(current, enforced=False))
        return self._state.attach(lease.name, cgroup, leftovers, instead_of)

    async def watch(self, wanted: Lease) -> Lease:
        """Records a job that is not fenced. It opens every GPU, so it waits for none."""
        [cgroup] = wanted.cgroups
        wanted = replace(wanted, enforced=False)
        await self._admission.first_check(wanted, cgroup)
        self._refuse_nesting(cgroup)
        leftovers = await self._last_check(wanted, cgroup, has_begun=True)
        self._refuse_nesting(cgroup)  # again, as that took time
        names = (wanted.name, f"{wanted.name}@{wanted.slot}", f"adopted-{cgroup.id}")
        name = next(name for name in names if not self._ledger.get(name))
        lease = self._state.put(replace(wanted, name=name, leftovers=leftovers, began=time.time()))
        self._audit_log.adopted(lease)
        return lease

    def enlarge(self, lease: Lease, gpus: Sequence[Gpu], shared: Sequence[str]) -> Lease:
        """Adds GPUs to a live lease. Raises BlockedError if they are not free."""
        missing = tuple(gpu for gpu in gpus if not any(map(gpu.is_same, lease.gpus)))
        wanted = replace(lease, gpus=missing, shared=tuple(shared))
        others = [each for each in self._ledger if each.name != lease.name]
        quarantined = obstacles.among_quarantines(wanted, self._ledger.quarantines)
        if found := [*quarantined, *obstacles.among_leases(wanted, others)]:
            raise BlockedError(found)
        # `gpus` are in the node's order. A GPU that only the lease has comes last.
        every = (*gpus, *(gpu for gpu in lease.gpus if not any(map(gpu.is_same, gpus))))
        all_shared = tuple(dict.fromkeys((*lease.shared, *shared)))
        lease = self._state.put(replace(lease, gpus=every, shared=all_shared))
        self._audit_log.adopted(lease)
        return lease

    def add_names(self, lease: Lease, names: Names) -> None:
        current = self._ledger.get(lease.name)
        if current and current.identity == lease.identity:
            both = Names(*(old or new for old, new in zip(current.known_as, names, strict=True)))
            if both != current.known_as:
                self._audit_log.named(self._state.put(replace(current, known_as=both)))

    def _clear_away_the_dead(self, wanted: Lease) -> None:
        """The news of a rival's exit may still be on its way, and must cost nobody a refusal."""
        if any(obstacles.among_leases(wanted, self._ledger)):
            self._state.catch_up()
        for other in self._ledger.waiters:
            is_rival = any(obstacles.among_waiters(wanted, [other.lease]))
            if is_rival and any(map(self._processes.is_dying, self._callers[other])):
                self._state.withdraw(other, _ended_early(other.lease))

    async def _check_when_due(self, waiter: Waiter, ticket: Ticket, has_begun: bool) -> None:
        """Runs the last check when the way is clear, since much can change during a wait."""
        while await ticket.is_due.wait():
            ticket.is_due.clear()
            await self._scans.until_decided(waiter.lease.gpus)
            leftovers = await self._last_check(waiter.lease, waiter.lease.cgroups[0], has_begun)
            lease = waiter.lease
            if any(map(self._processes.is_dying, self._callers[waiter])):
                raise _ended_early(lease)
            if lease.enforced and (lost := next((gpu for gpu in lease.gpus if gpu.problem), None)):
                raise UnusableGpuError(f"cannot lease {lost} to job {lease.name}: {lost.problem}")
            if not ticket.is_due.is_set():  # or else the mode has changed under this check
                self._state.approve(waiter, leftovers)

    async def _last_check(
        self, lease: Lease, cgroup: Cgroup, has_begun: bool
    ) -> tuple[ProcessId, ...]:
        return await self._admission.last_check(
            lease, cgroup, self._ledger.quarantines, self._state.enforcing, has_begun
        )

    def _refuse_nesting(self, cgroup: Cgroup) -> None:
        self._state.catch_up()
        if found := [each for other in self._ledger for each in obstacles.nesting([cgroup], other)]:
            raise BlockedError(found)


def _ended_early(lease: Lease) -> JobEndedError:
    return JobEndedError(f"job {lease.name} ended before it got its lease")
