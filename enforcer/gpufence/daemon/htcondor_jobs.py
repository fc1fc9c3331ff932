"""Leases a scheduler's job its GPUs, which the scheduler hands out before the last job is gone."""

import asyncio
import logging
import weakref
from collections.abc import Mapping

from ..config import Config
from ..errors import GpufenceError, RefusedError, SchedulerError
from ..ledger.obstacles import Obstacle
from ..ledger.waiters import Waiter
from ..model import Lease, ProcessId
from ..node import processes
from ..node.cgroups import Hierarchy
from ..schedulers import Job, Scheduler, Standing, Verdict
from . import lookups
from .adoption import Adoption
from .handover import BlockedError, Handovers, check_leasable
from .keeper import Keeper
from .liaison import Liaison

_POLL_SECONDS = 1
_LEAST_PATIENCE_SECONDS = 15  # a startd notices a conflict only every 5
_LONGEST_WAIT_SECONDS = 3600
_OWN_KILL_SECONDS = 1  # a scheduler that kills a job itself is sure to requeue it

log = logging.getLogger(__name__)


class Jobs:
    def __init__(
        self,
        config: Config,
        hierarchy: Hierarchy,
        keeper: Keeper,
        handovers: Handovers,
        scheduler: Scheduler,
        adoption: Adoption,
        liaison: Liaison,
    ) -> None:
        self._hierarchy = hierarchy
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._handovers = handovers
        self._scheduler = scheduler
        self._adoption = adoption
        self._liaison = liaison
        self._grace = config.grace_seconds
        self._patience = max(config.grace_seconds + config.kill_seconds, _LEAST_PATIENCE_SECONDS)
        self._locks: weakref.WeakValueDictionary[ProcessId, asyncio.Lock]
        self._locks = weakref.WeakValueDictionary()

    async def fence(self, caller: ProcessId) -> Lease:
        """The lease of the job that the caller is in."""
        owner = self._scheduler.owner_of(caller)
        uid = processes.credentials(caller).uids[0]
        # However often a job asks, it has one scheduler query under way, and gets one lease.
        async with self._locks.setdefault(owner or caller, asyncio.Lock()):
            try:
                lease = await self._lease(self._scheduler.job_of(caller), caller, uid)
            except (GpufenceError, OSError) as error:
                if owner:
                    log.warning("cannot fence the job of pid %d: %s", caller.pid, error)
                if owner and processes.is_alive(caller) and not self._ledger.owned_by(owner):
                    await self._liaison.note_refusal(owner, uid, error)
                raise
        self._liaison.note_success(lease)
        return lease

    async def _lease(self, job: Job, caller: ProcessId, uid: int) -> Lease:
        check_leasable(self._hierarchy, job.cgroup)
        self._keeper.catch_up()
        if lease := self._ledger.owned_by(job.owner):
            lease = self._ledger.add_cgroup(lease.name, job.cgroup)
            self._keeper.commit()
            return lease
        self._adoption.give_up_recovered(job)
        assignment = await self._scheduler.assignment(job, await lookups.gpus())
        wanted = Lease(
            name=assignment.job_id,
            origin=self._scheduler.name,
            uid=uid,
            user=await lookups.user_name(uid),
            gpus=assignment.gpus,
            cgroups=(job.cgroup,),
            shared=assignment.shared,
            owner=job.owner,
            slot=job.slot,
        )
        waiter = self._handovers.waiter(wanted, self._patience)
        # Job ids repeat between schedds, and between the nodes of a parallel job.
        waiter.alias = f"{wanted.name}@{job.slot}"
        return await self._handovers.acquire(
            waiter, [caller, job.owner], lambda: self._negotiate(waiter)
        )

    async def _negotiate(self, waiter: Waiter) -> None:
        """Follows the scheduler's word on each holder in the way, for as long as the job waits."""
        limit = self._handovers.now() + _LONGEST_WAIT_SECONDS
        while True:
            lasting = [each for each in self._ledger.obstacles_to(waiter) if each.is_lasting]
            if hopeless := [each for each in lasting if self._is_hopeless(each)]:
                raise BlockedError(hopeless)
            if lasting:
                holders = [each.holder for each in lasting if each.holder]
                try:
                    standings = await self._adoption.ask_about([waiter.lease, *holders])
                except SchedulerError as error:
                    log.warning("%s waits, and the holders stay: %s", waiter.lease, error)
                else:
                    self._act_on(standings, waiter, limit)
            await asyncio.sleep(_POLL_SECONDS)

    def _is_hopeless(self, obstacle: Obstacle) -> bool:
        """A quarantine, or a lease that is not the scheduler's: the job should go elsewhere."""
        if obstacle.holder:
            return obstacle.holder.origin != self._scheduler.name
        return obstacle.waiter is None

    def _act_on(
        self, standings: Mapping[ProcessId, Standing], waiter: Waiter, limit: float
    ) -> None:
        def verdict_on(lease: Lease | None) -> Verdict | None:
            standing = standings.get(lease.owner) if lease and lease.owner else None
            return standing.verdict if standing else None

        if verdict_on(waiter.lease) not in (Verdict.RUNS, Verdict.YIELDS):
            raise RefusedError(f"{waiter.lease} was itself evicted while it waited")
        now = self._handovers.now()
        lasting = [each for each in self._ledger.obstacles_to(waiter) if each.is_lasting]
        if both := [each for each in lasting if verdict_on(each.holder) is Verdict.RUNS]:
            raise BlockedError(both, "; the scheduler gave it to both")
        for holder in (each.holder for each in lasting if each.holder):
            is_over = not any(map(self._hierarchy.exists, holder.cgroups))
            match verdict_on(holder):
                case Verdict.IS_KILLED | Verdict.IS_UNKNOWN | Verdict.VACATES if is_over:
                    self._evict(holder, waiter, now)
                case Verdict.IS_KILLED if holder.enforced:
                    self._evict(holder, waiter, now + min(self._grace, _OWN_KILL_SECONDS))
                case Verdict.IS_UNKNOWN if holder.enforced:
                    self._evict(holder, waiter, now + self._grace)
                case Verdict.VACATES:
                    waiter.evictions.pop(holder.name, None)
                    waiter.deadline = min(now + self._patience, limit)
                case Verdict.YIELDS:
                    waiter.evictions.pop(holder.name, None)
        self._handovers.advance()

    def _evict(self, holder: Lease, waiter: Waiter, at: float) -> None:
        waiter.evictions[holder.name] = min(at, waiter.evictions.get(holder.name, at))
