"""Takes requests through the ledger's queue, and carries out what it decides."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from .. import trail
from ..errors import (
    GpufenceError,
    JobEndedError,
    NodeError,
    RefusedError,
    UnusableGpuError,
    describe,
)
from ..ledger import obstacles
from ..ledger.obstacles import Obstacle
from ..ledger.waiters import Admitted, Ended, Evicting, Refused, Waiter
from ..model import Cgroup, Lease, ProcessId
from ..node import processes
from ..node.cgroups import Hierarchy
from ..schedulers import Scheduler, lease_members
from ..timeouts import dismiss
from .admission import admit, check_leasable
from .chronicle import chronicle
from .events import exit_of, first_exit_of, in_background
from .keeper import Keeper
from .teardown import longest_seconds

_START_POLL_SECONDS = 0.05


class BlockedError(RefusedError):
    """Other leases, requests or quarantines were in the way."""

    def __init__(self, found: Sequence[Obstacle], advice: str = "") -> None:
        super().__init__(f"{found[0].message}{advice}")
        self.obstacles = found


@dataclass
class _Request:
    outcome: "asyncio.Future[Lease]"
    callers: Sequence[ProcessId]
    asked_at: float
    has_begun: bool  # the job did not wait for its lease


class Handovers:
    def __init__(
        self,
        hierarchy: Hierarchy,
        keeper: Keeper,
        schedulers: Mapping[str, Scheduler],
    ) -> None:
        self._hierarchy = hierarchy
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._schedulers = schedulers
        self._requests: dict[Waiter, _Request] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self._is_closed = self._is_paused = False
        self.now = asyncio.get_running_loop().time
        keeper.after_each_commit(self.advance)

    def close(self) -> None:
        """Before waiters are dropped: one that left would let in another that gets no answer."""
        self._is_closed = True

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Requests wait meanwhile, and none is refused for it."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False
            self.advance()

    def waiter(self, lease: Lease, wait: float) -> Waiter:
        """It waits that long for live holders, and in any case for a teardown under way."""
        return Waiter(lease, self.now() + wait, longest_seconds(self._keeper.config))

    async def acquire(
        self,
        waiter: Waiter,
        callers: Sequence[ProcessId],
        negotiate: Callable[[], Awaitable[None]] | None = None,
        has_begun: bool = False,
    ) -> Lease:
        """It stops waiting when a caller exits, or if `negotiate`, which runs meanwhile, raises."""
        self._check_leasable(waiter.lease, *waiter.lease.cgroups)
        if self._ledger.is_blocked_by_a_lease(waiter):
            self._keeper.catch_up()
        self._ledger.enqueue(waiter)
        outcome = asyncio.get_running_loop().create_future()
        self._requests[waiter] = _Request(outcome, callers, self.now(), has_begun)
        escorts: list[asyncio.Future[None]] = []
        try:
            self._drop_ended_ahead_of(waiter)  # before anyone else can advance the queue
            await asyncio.sleep(0)  # requests that come together are committed together
            self.advance()
            if not outcome.done():
                escorts.append(asyncio.ensure_future(first_exit_of(callers)))
                escorts += [asyncio.ensure_future(negotiate())] if negotiate else []
                await asyncio.wait([outcome, *escorts], return_when=asyncio.FIRST_COMPLETED)
            if outcome.done():
                lease: Lease = outcome.result()
                return lease
            for escort in escorts:
                if escort.done():
                    escort.result()
            raise _ended_early(waiter.lease)
        finally:
            for each in (outcome, *escorts):
                each.cancel()
                each.add_done_callback(dismiss)
            del self._requests[waiter]
            self._ledger.withdraw(waiter)
            self.advance()

    def attach(self, lease: Lease, cgroup: Cgroup, has_begun: bool = False) -> Lease:
        """Adds a cgroup to a live lease, as for a restart from a checkpoint. The caller commits."""
        if cgroup not in lease.cgroups:
            self._check_leasable(lease, cgroup)
            leftovers = self._admitted(lease, cgroup, has_begun).leftovers
            lease = self._ledger.add_cgroup(lease.name, cgroup)
            lease = self._ledger.put(replace(lease, leftovers=leftovers))
        return lease

    def watch(self, wanted: Lease) -> Lease:
        """Records a job that is not fenced. It opens every GPU, so it waits for none."""
        [cgroup] = wanted.cgroups
        self._check_leasable(wanted, cgroup)
        self._keeper.catch_up()
        if clashes := [
            each for other in self._ledger for each in obstacles.nesting([cgroup], other)
        ]:
            raise BlockedError(clashes)
        names = (wanted.name, f"{wanted.name}@{wanted.slot}", f"adopted-{cgroup.id}")
        name = next(name for name in names if not self._ledger.get(name))
        lease = replace(wanted, name=name, enforced=False, began=time.time())
        lease = self._ledger.put(self._admitted(lease, cgroup, has_begun=True))
        self._keeper.reconcile()
        chronicle.adopted(lease)
        return lease

    def enlarge(self, lease: Lease, more: Lease) -> Lease:
        """Adds the GPUs of `more` to a live lease. Raises BlockedError if they are not free."""
        missing = tuple(gpu for gpu in more.gpus if not any(map(gpu.is_same, lease.gpus)))
        wanted = replace(lease, gpus=missing, shared=more.shared)
        others = [each for each in self._ledger if each.name != lease.name]
        quarantined = obstacles.among_quarantines(wanted, self._ledger.quarantines)
        if found := [*quarantined, *obstacles.among_leases(wanted, others)]:
            raise BlockedError(found)
        # In the node's order, as `more` has them. A GPU that only the lease has comes last.
        gpus = (*more.gpus, *(g for g in lease.gpus if not any(map(g.is_same, more.gpus))))
        shared = tuple(dict.fromkeys((*lease.shared, *more.shared)))
        lease = self._ledger.put(replace(lease, gpus=gpus, shared=shared))
        self._keeper.reconcile()
        chronicle.adopted(lease)
        return lease

    def _drop_ended_ahead_of(self, waiter: Waiter) -> None:
        """The news of a caller's exit may still be on its way, and must cost nobody a refusal."""
        ahead = {id(each.waiter) for each in self._ledger.obstacles_to(waiter) if each.waiter}
        for other in (each for each in self._ledger.waiters if id(each.lease) in ahead):
            if any(map(processes.is_dying, self._requests[other].callers)):
                self._ledger.withdraw(other)
                self._requests[other].outcome.set_exception(_ended_early(other.lease))

    def advance(self) -> None:
        if self._is_closed or self._is_paused or not self._ledger.waiters:
            return
        decisions = self._ledger.advance(self.now(), self._keeper.enforcing)
        admitted = []
        for decision in decisions:
            match decision:
                case Admitted(waiter, lease):
                    admitted.append((self._requests[waiter], lease))
                case Refused(waiter, causes):
                    self._requests[waiter].outcome.set_exception(BlockedError(causes))
                case Evicting(waiter, victim):
                    chronicle.evicting(victim, waiter.lease)
                    in_background(self._evict(victim, waiter))
                case Ended(waiter, victim):
                    chronicle.ended(victim, f"evicted for {waiter.lease}")
        if admitted:
            self._grant(admitted)
        elif any(isinstance(decision, Ended) for decision in decisions):
            self._keeper.reconcile()

        if self._alarm:
            self._alarm.cancel()
        if (deadline := self._ledger.next_deadline()) is not None:
            self._alarm = asyncio.get_running_loop().call_at(deadline, self.advance)

    def _grant(self, admitted: list[tuple[_Request, Lease]]) -> None:
        checked = []
        for request, lease in admitted:
            try:
                checked.append((request, self._ledger.put(self._checked(lease, request))))
            except (GpufenceError, OSError) as error:
                self._ledger.forget(lease.name)
                request.outcome.set_exception(error)
        try:
            self._keeper.commit()
        except (GpufenceError, OSError) as error:
            for request, lease in checked:
                self._ledger.forget(lease.name)
                problem = f"cannot fence job {lease.name}: {describe(error)}"
                request.outcome.set_exception(NodeError(problem))
            self._keeper.reconcile()
            return
        for request, lease in checked:
            request.outcome.set_result(lease)
            if spared := self._ledger.spared_obstacle(lease):
                chronicle.refused(spared.message, trail.of_lease(lease), really=False)
            chronicle.leased(lease, self.now() - request.asked_at)

    def _checked(self, lease: Lease, request: _Request) -> Lease:
        """Much can change during a wait. Returns the lease with its leftovers."""
        [cgroup] = lease.cgroups
        if not all(map(processes.is_alive, request.callers)):
            raise _ended_early(lease)
        if lease.enforced and (lost := next((gpu for gpu in lease.gpus if gpu.problem), None)):
            raise UnusableGpuError(f"cannot lease {lost} to job {lease.name}: {lost.problem}")
        return replace(self._admitted(lease, cgroup, request.has_begun), began=time.time())

    def _check_leasable(self, lease: Lease, cgroup: Cgroup) -> None:
        check_leasable(self._hierarchy, cgroup, lease, self._schedulers.get(lease.origin))

    def _admitted(self, lease: Lease, cgroup: Cgroup, has_begun: bool) -> Lease:
        scheduler = self._schedulers.get(lease.origin) if self._keeper.enforcing else None
        return admit(self._hierarchy, self._ledger, cgroup, lease, scheduler, has_begun)

    async def _evict(self, victim: Lease, waiter: Waiter) -> None:
        """Tells the victim to go, and cuts its grace short once it has."""

        def is_still_on() -> bool:
            return waiter in self._requests and victim.name in waiter.evictions

        # Its owner may be about to start it.
        while is_still_on() and victim.owner and not self._processes(victim):
            await asyncio.sleep(_START_POLL_SECONDS)
        if is_still_on():
            for process in self._processes(victim):
                processes.kill(process, signal.SIGTERM)
                processes.kill(process, signal.SIGCONT)  # or a stopped one would never hear it
        while is_still_on() and (remaining := self._processes(victim)):
            await exit_of(remaining[0])
        if is_still_on():
            waiter.evictions[victim.name] = self.now()
            self.advance()

    def _processes(self, victim: Lease) -> list[ProcessId]:
        lease = self._ledger.get(victim.name) or victim  # a restart gives it a new cgroup
        return lease_members(self._hierarchy, lease, self._schedulers.get(lease.origin))


def _ended_early(lease: Lease) -> JobEndedError:
    return JobEndedError(f"job {lease.name} ended before it got its lease")
