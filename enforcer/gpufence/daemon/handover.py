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
from ..fence import MAX_LEASE_DEPTH
from ..ledger.obstacles import Obstacle
from ..ledger.waiters import Admitted, Ended, Evicting, Refused, Waiter
from ..model import Cgroup, Lease, ProcessId
from ..node import processes
from ..node.cgroups import Hierarchy
from ..node.members import find_daemon, find_stranger, members
from ..schedulers import Scheduler, lease_members
from ..timeouts import dismiss
from .chronicle import chronicle
from .events import exit_of, first_exit_of, in_background
from .keeper import Keeper
from .teardown import longest_seconds

_START_POLL_SECONDS = 0.05


class BlockedError(RefusedError):
    """Other leases, requests or quarantines were in the way."""

    def __init__(self, obstacles: Sequence[Obstacle], advice: str = "") -> None:
        super().__init__(f"{obstacles[0].message}{advice}")
        self.obstacles = obstacles


@dataclass
class _Request:
    outcome: "asyncio.Future[Lease]"
    callers: Sequence[ProcessId]
    asked_at: float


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
    ) -> Lease:
        """It stops waiting when a caller exits, or if `negotiate`, which runs meanwhile, raises."""
        if self._ledger.is_blocked_by_a_lease(waiter):
            self._keeper.catch_up()
        self._ledger.enqueue(waiter)
        outcome = asyncio.get_running_loop().create_future()
        self._requests[waiter] = _Request(outcome, callers, self.now())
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
                case Refused(waiter, obstacles):
                    self._requests[waiter].outcome.set_exception(BlockedError(obstacles))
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
                checked.append((request, self._ledger.put(self._checked(lease, request.callers))))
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

    def _checked(self, lease: Lease, callers: Sequence[ProcessId]) -> Lease:
        """Much can change during a wait. Returns the lease with its leftovers."""
        [cgroup] = lease.cgroups
        if not all(map(processes.is_alive, callers)):
            raise _ended_early(lease)
        if not self._hierarchy.exists(cgroup):
            raise RefusedError(f"cgroup {cgroup.path} is gone")
        if lease.enforced and (lost := next((gpu for gpu in lease.gpus if gpu.problem), None)):
            raise UnusableGpuError(f"cannot lease {lost} to job {lease.name}: {lost.problem}")
        scheduler = self._schedulers.get(lease.origin)
        if scheduler and lease.owner and lease.enforced and lease.gpus:
            owner_of = scheduler.owner_of
            if who := find_stranger(self._hierarchy, cgroup, lambda p: owner_of(p) == lease.owner):
                raise RefusedError(
                    f"{who}, which is no part of {lease}, is in its cgroup {cgroup.path} and "
                    "would get its GPUs"
                )
        leftovers = set(filter(processes.is_dying, members(self._hierarchy, cgroup)))
        stuck = (holder for each in self._ledger.quarantines for holder in each.holders)
        leftovers.update(h.process for h in stuck if h.dying and cgroup.contains(h.cgroup))
        return replace(lease, leftovers=tuple(sorted(leftovers)), began=time.time())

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


def check_leasable(hierarchy: Hierarchy, cgroup: Cgroup) -> None:
    """Whatever is in a leased cgroup is killed when the lease ends."""
    if cgroup.path == "/":
        problem = "it is the root, and holds the daemons"
    elif cgroup.path.count("/") > MAX_LEASE_DEPTH:
        problem = f"it lies more than {MAX_LEASE_DEPTH} levels deep"
    elif hierarchy.read(cgroup, "cgroup.type").strip() == "threaded":
        problem = "it is threaded, so it holds only parts of processes"
    elif daemon := find_daemon(members(hierarchy, cgroup)):
        problem = f"it holds a daemon, {daemon}"
    else:
        return
    raise RefusedError(f"cannot lease cgroup {cgroup.path}: {problem}")


def _ended_early(lease: Lease) -> JobEndedError:
    return JobEndedError(f"job {lease.name} ended before it got its lease")
