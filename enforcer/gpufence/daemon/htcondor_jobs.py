"""Answers HTCondor's wrapper."""

import asyncio
import weakref

from .. import trail
from ..errors import GpufenceError, describe
from ..model import Cgroup, Lease, ProcessId
from ..node import processes
from ..node.cgroups import Hierarchy
from ..node.members import members
from ..schedulers import Assignment, Job
from ..schedulers.htcondor import Htcondor
from ..trail import Record
from . import users
from .adoption import Adoption
from .chronicle import chronicle
from .handover import Handovers
from .hardware import hardware
from .htcondor_liaison import Liaison
from .keeper import Keeper
from .negotiation import Negotiator


class HtcondorJobs:
    def __init__(
        self,
        hierarchy: Hierarchy,
        keeper: Keeper,
        handovers: Handovers,
        scheduler: Htcondor,
        adoption: Adoption,
        negotiator: Negotiator,
        liaison: Liaison,
    ) -> None:
        # The jobs that got a lease before their first instruction, until their wrapper asks.
        self.awaited_wrappers: dict[ProcessId, Cgroup] = {}
        self._hierarchy = hierarchy
        self._handovers = handovers
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._scheduler = scheduler
        self._adoption = adoption
        self._negotiator = negotiator
        self._liaison = liaison
        self._locks: weakref.WeakValueDictionary[ProcessId, asyncio.Lock]
        self._locks = weakref.WeakValueDictionary()

    async def fence(self, caller: ProcessId) -> Lease:
        """The lease of the job that the caller is in."""
        owner = self._scheduler.owner_of(caller)
        uid = processes.credentials(caller).uids[0]
        # However often a job asks, it has one scheduler query under way, and gets one lease.
        async with self._locks.setdefault(owner or caller, asyncio.Lock()):
            about: Record = {"uid": uid, "origin": self._scheduler.name}
            try:
                lease = await self._lease(self._scheduler.job_of(caller), caller, uid, about)
            except (GpufenceError, OSError) as error:
                if owner:
                    about["user"] = about.get("user") or await users.user_name(uid)
                    message = f"cannot fence the job of pid {caller.pid}: {describe(error)}"
                    chronicle.refused(message, about, self._keeper.enforcing, asker=uid)
                if owner and processes.is_alive(caller) and not self._ledger.owned_by(owner):
                    await self._liaison.note_refusal(owner, uid, error)
                raise
        self._liaison.note_success(lease)
        return lease

    async def lease_unasked(self, job: Job, uid: int, fences: bool) -> Lease | None:
        """For a job whose wrapper has not asked. Returns its lease if that is new.

        Without the wrapper nobody renumbers CUDA_VISIBLE_DEVICES. So a job that HTCondor tells
        indices, and not UUIDs, is only watched.
        """
        assert job.owner
        async with self._locks.setdefault(job.owner, asyncio.Lock()):
            if lease := self._ledger.owned_by(job.owner):
                self._attach(lease, job, has_begun=True)
                return None
            assignment = await self._assignment(job)
            if not assignment.gpus:
                return None
            self._adoption.give_up_recovered(job)
            wanted = await self._wanted(job, uid, assignment)
            if fences and not assignment.by_host_index:
                return await self._negotiator.acquire(wanted, [job.owner], has_begun=True)
            return self._handovers.watch(wanted)

    async def _lease(self, job: Job, caller: ProcessId, uid: int, about: Record) -> Lease:
        """It adds what it learns to `about`, for the record of a refusal."""
        assert job.owner
        about.update(slot=job.slot, cgroup=job.cgroup.path)
        if lease := self._ledger.owned_by(job.owner):
            if self._was_leased_early(job, caller) and not lease.enforced:
                self._ledger.forget(lease.name)  # with the wrapper it can be fenced after all
                self._keeper.reconcile()
            elif job.cgroup in lease.cgroups and not self._keeper.failure:
                return lease
            self._keeper.catch_up()
        if lease := self._ledger.owned_by(job.owner):
            return self._attach(lease, job, has_begun=False)
        self._adoption.give_up_recovered(job)
        wanted = await self._wanted(job, uid, await self._assignment(job))
        about.update(trail.of_lease(wanted))
        return await self._negotiator.acquire(wanted, [caller, job.owner])

    def _was_leased_early(self, job: Job, caller: ProcessId) -> bool:
        """Whether the daemon got ahead of this wrapper, which is the job's only process so far."""
        assert job.owner
        is_early = self.awaited_wrappers.pop(job.owner, None) == job.cgroup
        return is_early and members(self._hierarchy, job.cgroup) == [caller]

    def _attach(self, lease: Lease, job: Job, has_begun: bool) -> Lease:
        if job.cgroup not in lease.cgroups or self._keeper.failure:
            lease = self._handovers.attach(lease, job.cgroup, has_begun)
            self._keeper.commit()
        return lease

    async def _assignment(self, job: Job) -> Assignment:
        among = await self._scheduler.assignment(job)
        return await hardware.choose(among, lambda found: found.gpus)

    async def _wanted(self, job: Job, uid: int, assignment: Assignment) -> Lease:
        return Lease(
            name=assignment.job_id,
            origin=self._scheduler.name,
            uid=uid,
            user=await users.user_name(uid),
            gpus=assignment.gpus,
            cgroups=(job.cgroup,),
            shared=assignment.shared,
            owner=job.owner,
            slot=job.slot,
        )
