"""Answers HTCondor's wrapper."""

import asyncio
import logging
import weakref

from ..errors import GpufenceError
from ..model import Lease, ProcessId
from ..node import processes
from ..node.cgroups import Hierarchy
from ..schedulers import Job
from ..schedulers.htcondor import Htcondor
from . import users
from .adoption import Adoption
from .handover import check_leasable
from .hardware import hardware
from .htcondor_liaison import Liaison
from .keeper import Keeper
from .negotiation import Negotiator

log = logging.getLogger(__name__)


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
        assert job.owner
        check_leasable(self._hierarchy, job.cgroup)
        self._keeper.catch_up()
        if lease := self._ledger.owned_by(job.owner):
            lease = self._ledger.add_cgroup(lease.name, job.cgroup)
            self._keeper.commit()
            return lease
        self._adoption.give_up_recovered(job)
        assignment = await hardware.choose(
            lambda gpus: self._scheduler.assignment(job, gpus), lambda found: found.gpus
        )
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
        return await self._negotiator.acquire(wanted, [caller, job.owner])
