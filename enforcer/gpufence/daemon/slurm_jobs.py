"""Answers Slurm's Prolog, Epilog and health check."""

import asyncio
import contextlib
import logging
import time
import weakref
from dataclasses import replace

from gpufence_hooks.slurm import is_unreachable

from .. import protocol, trail
from ..errors import GpufenceError, JobEndedError, RefusedError, SchedulerError, describe
from ..model import Cgroup, Gpu, Lease, ProcessId, State
from ..node import processes
from ..node.cgroups import Hierarchy
from ..schedulers import job_members
from ..schedulers.slurm import Allocation, Slurm, gres, numbering, steps
from ..schedulers.slurm.setup import Setup
from ..timeouts import wait_for
from ..trail import Record
from . import users
from .adoption import Adoption
from .chronicle import chronicle
from .events import logging_errors
from .hardware import hardware
from .keeper import Keeper
from .negotiation import Negotiator
from .own_cgroups import OwnCgroups
from .slurm_health import SlurmHealth
from .teardown import Teardowns

_RETRY_SECONDS = 2
_MEMORY_SECONDS = 60
_LOCK_TRIES, _LOCK_PAUSE_SECONDS = 60, 0.05
_CHECK_SECONDS = 5

log = logging.getLogger(__name__)


class SlurmJobs:
    def __init__(
        self,
        hierarchy: Hierarchy,
        keeper: Keeper,
        teardowns: Teardowns,
        own_cgroups: OwnCgroups,
        slurm: Slurm,
        adoption: Adoption,
        negotiator: Negotiator,
        health: SlurmHealth,
    ) -> None:
        self._hierarchy = hierarchy
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._teardowns = teardowns
        self._own_cgroups = own_cgroups
        self._slurm = slurm
        self._adoption = adoption
        self._negotiator = negotiator
        self._health = health
        self._locks: weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock]
        self._locks = weakref.WeakValueDictionary()
        self._met_until: dict[tuple[str, str], float] = {}
        keeper.after_each_commit(self._remove_spent_numberings)

    def lock(self, node: str, job_id: str) -> asyncio.Lock:
        """Whoever changes a job's lease holds this."""
        return self._locks.setdefault((node, job_id), asyncio.Lock())

    def has_met(self, node: str, job_id: str) -> bool:
        """Whether a hook has spoken of this job in the last minute."""
        return self._met_until.get((node, job_id), 0) > time.monotonic()

    async def begin(self, job: protocol.SlurmProlog, hook: ProcessId) -> None:
        """No process of the job exists yet, and as a rule no cgroup."""
        self._meet(job, hook)
        async with self.lock(job.node, job.job_id):
            about: Record = {"job": job.job_id, "uid": job.uid, "origin": self._slurm.name}
            allocation = _hinted(job)
            try:
                setup = await self._slurm.setup(job.node)
                self._slurm.note_prolog(job.node)
                if setup.flaw:
                    raise RefusedError(setup.flaw)
                allocation = await self._allocation(job, setup)
                await self._begin(job, setup, allocation, hook, about)
                self._health.note_success()
            except JobEndedError as error:
                log.info("%s", error)  # a failure would drain the node over a cancelled job
            except (GpufenceError, OSError) as error:
                self._health.note_refusal(job.node, allocation.places, error)
                about["user"] = about.get("user") or await users.user_name(job.uid)
                message = f"cannot fence job {job.job_id}: {describe(error)}"
                chronicle.refused(message, about, self._keeper.enforcing)
                raise

    async def end(self, job: protocol.SlurmEpilog, hook: ProcessId) -> str | None:
        """Returns after teardown, with why the node should start no more GPU jobs."""
        self._meet(job, hook)
        async with self.lock(job.node, job.job_id):
            for lease in self._leases_of(job):
                if await self._still_runs(lease, job, hook):
                    log.warning("ignoring an Epilog for %s, which Slurm says is running", lease)
                else:
                    await self._tear_down(lease)
        return self._health.quarantine_on(job.node)

    async def check(self, request: protocol.SlurmHealth, hook: ProcessId) -> str | None:
        """Reconciles, and returns why the node should start no more GPU jobs."""
        self._slurm.meet(request.node, request.conf, hook)
        self._keeper.reconcile()
        with contextlib.suppress(asyncio.TimeoutError), logging_errors():
            await wait_for(self._adoption.check(), _CHECK_SECONDS)
        return await self._health.problem_on(request.node)

    def _meet(self, job: protocol.SlurmJobRequest, hook: ProcessId) -> None:
        self._slurm.meet(job.node, job.conf, hook)
        now = time.monotonic()
        self._met_until = {key: end for key, end in self._met_until.items() if end > now}
        self._met_until[job.node, job.job_id] = now + _MEMORY_SECONDS

    async def _allocation(self, job: protocol.SlurmProlog, setup: Setup) -> Allocation:
        """Prolog's variable will do on a plain node. Elsewhere only the controller knows.

        The variable has the GPUs of only one type, marks no shards, and leaves out other GRES.
        """
        gpus = hardware.last_seen
        has_others = gres.other_kinds_with_gpus(setup.devices, gpus)
        if setup.devices.has_one_type and not (setup.devices.can_share or has_others):
            return _hinted(job)
        while True:
            try:
                record = await self._slurm.controller(job.node).job(job.job_id)
                if record is None or not record.runs_on(job.node):
                    raise JobEndedError(f"job {job.job_id} ended before it got its lease")
                return await self._slurm.allocation(record, job.node, gpus)
            except SchedulerError as error:
                # The job cannot start without the controller. The hook minds Slurm's time limit.
                if not (is_unreachable(error) and self._keeper.enforcing):
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def _begin(
        self,
        job: protocol.SlurmProlog,
        setup: Setup,
        allocation: Allocation,
        hook: ProcessId,
        about: Record,
    ) -> None:
        """It adds what it learns to `about`, for the record of a refusal."""
        path = setup.job_cgroup(job.job_id, job.sluid)
        by_place = await hardware.choose(
            lambda gpus: setup.gpus_at(allocation.places, gpus), dict.values
        )
        own, shared = allocation.among(by_place)

        if self._leases_of(job):
            self._keeper.catch_up()
        lease = await self._lease_of_this_run(job, path, own, hook)
        if not lease and own:
            with self._own_cgroups.making(path):
                wanted = Lease(
                    name=job.job_id,
                    origin=self._slurm.name,
                    uid=job.uid,
                    user=await users.user_name(job.uid),
                    gpus=own,
                    shared=shared,
                    cgroups=(self.cgroup(path, job.uid),),
                    slot=job.node,
                    job_id=job.job_id,
                )
                about.update(trail.of_lease(wanted))
                lease = await self._negotiator.acquire(wanted, [hook])
        if lease:
            numbering.write(lease, by_place, setup, self._keeper.config.visible_devices)

    async def _lease_of_this_run(
        self, job: protocol.SlurmProlog, path: str, gpus: tuple[Gpu, ...], hook: ProcessId
    ) -> Lease | None:
        """A Prolog can be repeated. An earlier run's lease is there if its Epilog was skipped."""
        for lease in self._leases_of(job):
            [cgroup] = lease.cgroups
            if lease.state is State.LEASED and cgroup.path == path:
                is_running = self._has_slurmstepd(cgroup, hook)
                is_unused = not steps.has_begun(self._hierarchy, cgroup)
                is_same = [gpu.key for gpu in lease.gpus] == [gpu.key for gpu in gpus]
                # One that the daemon made ahead of this Prolog may be only watched.
                is_fit = is_unused and (lease.enforced or not self._keeper.enforcing)
                if (is_running or is_fit) and (is_same or lease.provisional):
                    return lease
                if is_running:
                    held = ", ".join(map(str, lease.gpus))
                    raise RefusedError(f"{lease} is already running, on {held}")
            await self._tear_down(lease)
        return None

    def _leases_of(self, job: protocol.SlurmJobRequest) -> list[Lease]:
        """One that was rebuilt from the kernel's maps is known only by its cgroup."""
        found = []
        for lease in self._ledger:
            *_, scope, folder = lease.cgroups[0].path.split("/")
            is_here = scope in (steps.SCOPE, f"{job.node}_{steps.SCOPE}")
            is_rebuilt = lease.origin == "recovered" and folder in (f"job_{job.job_id}", job.sluid)
            if is_here and is_rebuilt:
                lease = replace(lease, origin=self._slurm.name, slot=job.node, job_id=job.job_id)
                found.append(self._ledger.put(lease))
            elif is_here and lease.job_id == job.job_id:
                found.append(lease)
        return found

    def _has_slurmstepd(self, cgroup: Cgroup, hook: ProcessId) -> bool:
        """With RunInJob, one lives only to run the hook."""
        return bool(set(steps.slurmstepds(self._hierarchy, cgroup)) - {*processes.ancestors(hook)})

    async def _still_runs(self, lease: Lease, job: protocol.SlurmEpilog, hook: ProcessId) -> bool:
        """A requeued job keeps its id, so a late Epilog could meet the next run."""
        if lease.state is not State.LEASED or not self._has_slurmstepd(lease.cgroups[0], hook):
            return False
        record = await self._slurm.controller(job.node).job(job.job_id)
        return record is not None and record.runs_on(job.node)

    async def _tear_down(self, lease: Lease) -> None:
        if (current := self._ledger.get(lease.name)) and current.identity == lease.identity:
            await self._teardowns.release(current)
        await self._remove_if_empty(lease.cgroups[0])

    def _remove_spent_numberings(self) -> None:
        with logging_errors():
            numbering.keep_only(self._ledger)

    def cgroup(self, path: str, uid: int) -> Cgroup:
        """Makes a job's. slurmstepd takes over the one that it finds, and later removes it."""
        with contextlib.suppress(FileExistsError):
            return self._hierarchy.create(path)
        cgroup = self._hierarchy.look_up(path)
        # Job ids start again when the controller loses its state.
        for process in job_members(self._hierarchy, cgroup, self._slurm):
            with contextlib.suppress(ProcessLookupError):
                if processes.credentials(process).uids[0] not in (0, uid):
                    who = processes.describe(process)
                    raise RefusedError(
                        f"{who}, of another user, is in {path} and would get its GPUs"
                    )
        return cgroup

    async def _remove_if_empty(self, cgroup: Cgroup) -> None:
        """Nobody else would, if the job never began or its slurmstepd was killed."""
        with logging_errors():
            for _ in range(_LOCK_TRIES):
                if steps.remove_if_empty(self._hierarchy, cgroup):
                    return
                await asyncio.sleep(_LOCK_PAUSE_SECONDS)


def _hinted(job: protocol.SlurmJobRequest) -> Allocation:
    return Allocation(frozenset(("gpu", int(each)) for each in job.positions.split(",") if each))
