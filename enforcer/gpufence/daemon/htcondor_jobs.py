"""Answers HTCondor's wrapper."""

import asyncio
import weakref

from .. import trail
from ..errors import GpufenceError, describe
from ..model import Lease, ProcessId
from ..node import processes
from ..node.cgroups import Hierarchy
from ..schedulers import Job
from ..schedulers.htcondor import Htcondor
from ..trail import Record
from . import users
from .adoption import Adoption
from .chronicle import chronicle
from .handover import check_leasable
from .hardware import hardware
from .htcondor_liaison import Liaison
from .keeper import Keeper
from .negotiation import Negotiator


class HtcondorJobs:
    def __init__(
        self,
        hierarchy: Hierarchy,
        keeper: Keeper,
        scheduler: Htcondor,
        adoption: Adoption,
        negotiator: Negotiator,
        liaison: Liaison,
    ) -> None:
        self._hierarchy = hierarchy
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

    async def _lease(self, job: Job, caller: ProcessId, uid: int, about: Record) -> Lease:
        """It adds what it learns to `about`, for the record of a refusal."""
        assert job.owner
        about.update(slot=job.slot, cgroup=job.cgroup.path)
        check_leasable(self._hierarchy, job.cgroup)
        if lease := self._ledger.owned_by(job.owner):
            if job.cgroup in lease.cgroups and not self._keeper.failure:
                return lease
            self._keeper.catch_up()
        if lease := self._ledger.owned_by(job.owner):
            lease = self._ledger.add_cgroup(lease.name, job.cgroup)
            self._keeper.commit()
            return lease
        self._adoption.give_up_recovered(job)
        among = await self._scheduler.assignment(job)
        assignment = await hardware.choose(among, lambda found: found.gpus)
        wanted = Lease(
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
        about.update(trail.of_lease(wanted))
        return await self._negotiator.acquire(wanted, [caller, job.owner])
