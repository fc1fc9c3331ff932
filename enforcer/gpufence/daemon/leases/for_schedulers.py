"""The daemon's side of schedulers.services.Leases."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace

from ...background import in_thread
from ...fence import Fence
from ...model import Cgroup, Gpu, Lease, ProcessId
from ...names import Names
from ...schedulers.api import Job, Jobs
from .adoption import Adoption
from .negotiation import Negotiator
from .own_cgroups import OwnCgroups
from .queue import LeaseQueue
from .state import LeaseState
from .teardown import Teardowns


@dataclass(frozen=True)
class SchedulerLeases:
    """Hands each of one scheduler's requests to the part of the daemon that carries it out."""

    jobs: Jobs
    state: LeaseState
    queue: LeaseQueue
    negotiator: Negotiator
    adoption: Adoption
    teardowns: Teardowns
    own_cgroups: OwnCgroups
    fence: Fence

    async def acquire(
        self, wanted: Lease, callers: Sequence[ProcessId], has_begun: bool = False
    ) -> Lease:
        return await self.negotiator.acquire(wanted, callers, has_begun)

    async def attach(self, lease: Lease, cgroup: Cgroup, has_begun: bool = False) -> Lease:
        return await self.queue.attach(lease, cgroup, has_begun)

    async def watch(self, wanted: Lease) -> Lease:
        return await self.queue.watch(wanted)

    def enlarge(self, lease: Lease, gpus: Sequence[Gpu], shared: Sequence[str]) -> Lease:
        return self.queue.enlarge(lease, gpus, shared)

    def add_names(self, lease: Lease, names: Names) -> None:
        self.queue.add_names(lease, names)

    async def release(self, lease: Lease) -> None:
        await self.teardowns.release(lease)

    def drop(self, lease: Lease) -> None:
        self.state.forget(lease)

    def claim_recovered(self, lease: Lease, slot: str, job_id: str) -> Lease:
        return self.state.put(replace(lease, origin=self.jobs.name, slot=slot, job_id=job_id))

    def give_up_recovered(self, job: Job) -> None:
        self.adoption.give_up_recovered(job)

    def catch_up(self) -> None:
        self.state.catch_up()

    async def check(self) -> None:
        self.state.repair()
        await self.adoption.check()

    def making(self, path: str) -> AbstractAsyncContextManager[None]:
        return self.own_cgroups.making(path)

    def has_made(self, path: str) -> bool:
        return self.own_cgroups.has(path)

    async def was_denied(self, lease: Lease, cgroup: Cgroup) -> bool:
        def look() -> bool:
            ids = {each.id for each in (cgroup, *self.jobs.hierarchy.descendants(cgroup.path, 1))}
            denied = {(d.major, d.minor) for d, _ in self.fence.denials() if d.cgroup_id in ids}
            return not denied.isdisjoint(lease.devices)

        return await in_thread(look)
