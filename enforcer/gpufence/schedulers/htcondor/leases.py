"""Gets each HTCondor job its lease, whether or not its wrapper asks."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator

from ... import trail
from ...background import in_thread
from ...errors import GpufenceError, RefusedError, describe
from ...model import Lease, ProcessId
from ...node import processes
from ...node.members import members
from ...trail import Record
from ..api import Assignment, Job
from ..services import Daemon
from . import NAME, docker, starters
from .advertiser import StartdAdvertiser
from .awaited import AwaitedWrappers
from .docker_client import DockerClient
from .jobs import HtcondorJobs
from .requests import FenceContainer
from .successors import Successors


class HtcondorLeases:
    """Asks the startd for a job's GPUs, and the daemon for a lease on them."""

    def __init__(self, jobs: HtcondorJobs, daemon: Daemon, advertiser: StartdAdvertiser) -> None:
        self.awaited_wrappers = AwaitedWrappers()
        self._jobs = jobs
        self._daemon = daemon
        self._leases = daemon.leases
        self._ledger = daemon.state.ledger
        self._advertiser = advertiser
        self._last_driver = ""
        self._refused: set[ProcessId] = set()  # starters, whose job will not run
        self._docker_client = DockerClient()
        self._successors = Successors()
        self._locks: weakref.WeakValueDictionary[ProcessId, asyncio.Lock]
        self._locks = weakref.WeakValueDictionary()

    async def fence(self, caller: ProcessId) -> Lease:
        """Returns the lease of the job that a wrapper is in."""
        owner = await in_thread(self._jobs.owner_of, caller)
        uid = processes.credentials(caller).uids[0]
        async with self._request(caller, owner, uid) as about:
            job = await in_thread(self._jobs.job_of, caller)
            return await self._lease(job, caller, uid, about)

    async def fence_container(
        self, caller: ProcessId, request: FenceContainer
    ) -> tuple[Lease, docker.Parent]:
        """Leases a new cgroup, for the container that a starter's Docker client is to create."""
        starter = await in_thread(starters.that_runs_client, caller)
        uid = await in_thread(starters.job_uid, starter)
        async with self._request(caller, starter, uid) as about:
            slot = starters.slot_name(processes.command_line(starter))
            driver = self._last_driver = request.driver or self._last_driver
            if not driver:
                raise RefusedError("the site's DOCKER names no cgroup driver when asked for `info`")
            if (startd := self._jobs.startd_of(starter)) is None:
                raise RefusedError(f"the starter, pid {starter.pid}, has exited")
            extra = await self._docker_client.extra_arguments(startd, starter, request)
            parent = await in_thread(docker.parent_for, starter, slot, driver, extra)
            async with self._leases.making(parent.path):
                cgroup = await in_thread(docker.make, self._jobs.hierarchy, parent)
                return await self._lease(Job(starter, slot, cgroup), caller, uid, about), parent

    @contextlib.asynccontextmanager
    async def _request(
        self, caller: ProcessId, owner: ProcessId | None, uid: int
    ) -> AsyncIterator[Record]:
        """Records a refusal in this block, with what the block has added to the record."""
        # However often a job asks, it has one scheduler query under way, and gets one lease.
        async with self._locks.setdefault(owner or caller, asyncio.Lock()):
            about: Record = {"uid": uid, "origin": NAME}
            try:
                yield about
            except (GpufenceError, OSError) as error:
                if owner:
                    about["user"] = about.get("user") or await self._daemon.user_name(uid)
                    message = f"cannot fence the job of pid {caller.pid}: {describe(error)}"
                    really = self._daemon.state.enforcing
                    self._daemon.audit_log.refused(message, about, really, asker=uid)
                    if really:
                        self._refused = {owner, *filter(processes.is_alive, self._refused)}
                if owner and processes.is_alive(caller) and not self._ledger.owned_by(owner):
                    await self._advertiser.note_refusal(owner, uid, error)
                raise
        self.awaited_wrappers.remove(owner or caller)
        if lease := self._ledger.owned_by(owner or caller):
            self._advertiser.note_success(lease)
            if owner and lease.gpus and (startd := self._jobs.startd_of(owner)):
                self._successors.expect_after(owner, startd)

    async def lease_unasked(self, job: Job, uid: int, fences: bool, is_early: bool) -> Lease | None:
        """Leases a job whose wrapper has not asked. Returns its lease if that is new.

        Without the wrapper nobody renumbers CUDA_VISIBLE_DEVICES. So a job that HTCondor tells
        indices, and not UUIDs, is only watched.
        """
        assert job.owner
        async with self._locks.setdefault(job.owner, asyncio.Lock()):
            if lease := self._ledger.owned_by(job.owner):
                await self._leases.attach(lease, job.cgroup, has_begun=True)
                return None
            if job.uid is not None and job.owner in self._refused:
                return None  # its container only prints the refusal
            assignment = await self._assignment(job)
            if not assignment.gpus:
                return None
            self._leases.give_up_recovered(job)
            wanted = await self._wanted(job, uid, assignment)
            if is_early:
                self.awaited_wrappers.add(job.owner, job.cgroup)
            if fences and not assignment.by_host_index:
                return await self._leases.acquire(wanted, [job.owner], has_begun=True)
            return await self._leases.watch(wanted)

    async def _lease(self, job: Job, caller: ProcessId, uid: int, about: Record) -> Lease:
        """Adds what it learns to `about`, for the record of a refusal."""
        assert job.owner
        about.update(slot=job.slot, cgroup=job.cgroup.path)
        was_leased_early = await self._was_leased_early(job, caller)
        if lease := self._ledger.owned_by(job.owner):
            if was_leased_early and not lease.enforced:
                self._leases.drop(lease)  # with the wrapper it can be fenced after all
            elif job.cgroup not in lease.cgroups:
                self._leases.catch_up()
        if lease := self._ledger.owned_by(job.owner):
            return await self._leases.attach(lease, job.cgroup)
        self._leases.give_up_recovered(job)
        wanted = await self._wanted(job, uid, await self._assignment(job))
        about.update(trail.of_lease(wanted))
        return await self._leases.acquire(wanted, [caller, job.owner])

    async def _was_leased_early(self, job: Job, caller: ProcessId) -> bool:
        """Whether the daemon got ahead of this wrapper, which is the job's only process so far."""
        assert job.owner
        if self.awaited_wrappers.note_request(job.owner) != job.cgroup:
            return False

        def own_processes() -> list[ProcessId]:
            present = members(self._jobs.hierarchy, job.cgroup)  # with an earlier job's orphans
            return [each for each in present if self._jobs.owner_of(each) == job.owner]

        return await in_thread(own_processes) == [caller]

    async def _assignment(self, job: Job) -> Assignment:
        among = await self._jobs.assignment(job)
        return await self._daemon.inventory.choose(among, lambda found: found.gpus)

    async def _wanted(self, job: Job, uid: int, assignment: Assignment) -> Lease:
        return Lease(
            name=assignment.job_id,
            origin=NAME,
            uid=uid,
            user=await self._daemon.user_name(uid),
            gpus=assignment.gpus,
            cgroups=(job.cgroup,),
            shared=assignment.shared,
            owner=job.owner,
            slot=job.slot,
            known_as=assignment.known_as,
        )
