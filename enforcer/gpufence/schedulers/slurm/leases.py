"""Begins and ends the leases of Slurm's jobs, for Prolog and Epilog."""

import asyncio
import contextlib
import logging
import weakref

from gpufence_hooks.slurm import is_unreachable

from ... import trail
from ...background import in_thread, logging_errors
from ...errors import GpufenceError, JobEndedError, RefusedError, SchedulerError, describe
from ...model import Cgroup, Gpu, Lease, ProcessId, State
from ...names import Names
from ...node import processes
from ...node.members import members
from ...timeouts import now
from ...trail import Record
from ..services import Daemon
from . import NAME, gres, numbering, steps
from .health import SlurmHealth
from .jobs import Allocation, SlurmJobs
from .requests import Epilog, JobRequest, Prolog
from .setup import Setup

_RETRY_SECONDS = 2
_MEMORY_SECONDS = 60
_LOCK_TRIES, _LOCK_PAUSE_SECONDS = 60, 0.05

log = logging.getLogger(__name__)


class SlurmLeases:
    """Finds a job's GPUs and its cgroup, and asks the daemon to lease or release them."""

    def __init__(self, jobs: SlurmJobs, daemon: Daemon, health: SlurmHealth) -> None:
        self._jobs = jobs
        self._daemon = daemon
        self._hierarchy = daemon.hierarchy
        self._state = daemon.state
        self._leases = daemon.leases
        self._health = health
        self._locks: weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock]
        self._locks = weakref.WeakValueDictionary()
        self._met_until: dict[tuple[str, str, type[JobRequest]], float] = {}

    def lock(self, node: str, job_id: str) -> asyncio.Lock:
        """Returns the lock that whoever changes a job's lease must hold."""
        return self._locks.setdefault((node, job_id), asyncio.Lock())

    def has_met(self, node: str, job_id: str) -> bool:
        """Whether a hook has spoken of this job in the last minute."""
        return any(self.has_met_hook(node, job_id, kind) for kind in (Prolog, Epilog))

    def has_met_hook(self, node: str, job_id: str, kind: type[JobRequest]) -> bool:
        return self._met_until.get((node, job_id, kind), 0) > now()

    async def begin(self, job: Prolog, hook: ProcessId) -> None:
        """Leases a job its GPUs. No process of the job exists yet, and as a rule no cgroup."""
        await self._meet(job, hook)
        async with self.lock(job.node, job.job_id):
            about: Record = {"job": job.job_id, "uid": job.uid, "origin": NAME}
            about |= _names_from(hook)._asdict()
            allocation = _hinted(job)
            try:
                setup = await self._jobs.setup(job.node)
                self._jobs.note_prolog(job.node)
                if setup.flaw:
                    raise RefusedError(setup.flaw)
                allocation = await self._allocation(job, setup)
                await self._begin(job, setup, allocation, hook, about)
                self._health.note_success()
            except JobEndedError as error:
                log.info("%s", error)  # a failure would drain the node over a cancelled job
            except (GpufenceError, OSError) as error:
                self._health.note_refusal(job.node, allocation.places, error)
                about["user"] = about.get("user") or await self._daemon.user_name(job.uid)
                message = f"cannot fence job {job.job_id}: {describe(error)}"
                self._daemon.audit_log.refused(message, about, self._state.enforcing)
                raise

    async def end(self, job: Epilog, hook: ProcessId) -> None:
        """Returns after the job's teardown."""
        await self._meet(job, hook)
        async with self.lock(job.node, job.job_id):
            for lease in self._leases_of(job):
                if await self._still_runs(lease, job, hook):
                    log.warning("ignoring an Epilog for %s, which Slurm says is running", lease)
                else:
                    await self._tear_down(lease)

    async def _meet(self, job: JobRequest, hook: ProcessId) -> None:
        self._met_until = {key: end for key, end in self._met_until.items() if end > now()}
        self._met_until[job.node, job.job_id, type(job)] = now() + _MEMORY_SECONDS
        await self._jobs.meet(job.node, job.conf, hook)

    async def _allocation(self, job: Prolog, setup: Setup) -> Allocation:
        """Prolog's variable will do on a plain node. Elsewhere only the controller knows.

        The variable has the GPUs of only one type, marks no shards, and leaves out other GRES.
        """
        gpus = self._daemon.inventory.last_seen
        has_others = gres.other_kinds_with_gpus(setup.devices, gpus)
        if setup.devices.has_one_type and not (setup.devices.can_share or has_others):
            return _hinted(job)
        while True:
            try:
                record = await (await self._jobs.controller(job.node)).job(job.job_id)
                if record is None or not record.runs_on(job.node):
                    raise JobEndedError(f"job {job.job_id} ended before it got its lease")
                return await self._jobs.allocation(record, job.node, gpus)
            except SchedulerError as error:
                # The job cannot start without the controller. The hook minds Slurm's time limit.
                if not (is_unreachable(error) and self._state.enforcing):
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def _begin(
        self,
        job: Prolog,
        setup: Setup,
        allocation: Allocation,
        hook: ProcessId,
        about: Record,
    ) -> None:
        """Gets the job its lease, and adds what it learns to `about`, for a refusal's record."""
        path = setup.job_cgroup(job.job_id, job.sluid)
        by_place = await self._daemon.inventory.choose(
            lambda gpus: setup.gpus_at(allocation.places, gpus), dict.values
        )
        own, shared = allocation.among(by_place)

        if self._leases_of(job):
            self._leases.catch_up()
        lease = await self._lease_of_this_run(job, path, own, hook)
        if not lease and own:
            async with self._leases.making(path):
                wanted = Lease(
                    name=job.job_id,
                    origin=NAME,
                    uid=job.uid,
                    user=await self._daemon.user_name(job.uid),
                    gpus=own,
                    shared=shared,
                    cgroups=(await in_thread(self.make_cgroup, path, job.uid),),
                    slot=job.node,
                    job_id=job.job_id,
                    known_as=_names_from(hook),
                )
                about.update(trail.of_lease(wanted))
                lease = await self._leases.acquire(wanted, [hook])
        if lease:
            numbering.write(lease, by_place, setup, self._state.config.visible_devices)

    async def _lease_of_this_run(
        self, job: Prolog, path: str, gpus: tuple[Gpu, ...], hook: ProcessId
    ) -> Lease | None:
        """A Prolog can be repeated. An earlier run's lease is there if its Epilog was skipped."""
        for lease in self._leases_of(job):
            [cgroup] = lease.cgroups
            if lease.state is State.LEASED and cgroup.path == path:
                with logging_errors():  # one that the daemon made has no account yet
                    self._leases.add_names(lease, _names_from(hook))
                is_running = await self._has_slurmstepd(cgroup, hook)
                is_unused = not await self._jobs.has_begun(cgroup)
                is_same = [gpu.key for gpu in lease.gpus] == [gpu.key for gpu in gpus]
                # One that the daemon made ahead of this Prolog may be only watched.
                is_fit = is_unused and (lease.enforced or not self._state.enforcing)
                if (is_running or is_fit) and (is_same or lease.provisional):
                    return lease
                if is_running:
                    held = ", ".join(map(str, lease.gpus))
                    raise RefusedError(f"{lease} is already running, on {held}")
            await self._tear_down(lease)
        return None

    def _leases_of(self, job: JobRequest) -> list[Lease]:
        """Finds a job's leases. One rebuilt from the kernel's maps is known only by its cgroup."""
        found = []
        for lease in self._state.ledger:
            *_, scope, folder = lease.cgroups[0].path.split("/")
            is_here = scope in (steps.SCOPE, f"{job.node}_{steps.SCOPE}")
            is_rebuilt = lease.origin == "recovered" and folder in (f"job_{job.job_id}", job.sluid)
            if is_here and is_rebuilt:
                found.append(self._leases.claim_recovered(lease, job.node, job.job_id))
            elif is_here and lease.job_id == job.job_id:
                found.append(lease)
        return found

    async def _has_slurmstepd(self, cgroup: Cgroup, hook: ProcessId) -> bool:
        """Does not count the slurmstepd that, with RunInJob, lives only to run this hook."""
        return bool(set(await self._jobs.slurmstepds(cgroup)) - {*processes.ancestors(hook)})

    async def _still_runs(self, lease: Lease, job: Epilog, hook: ProcessId) -> bool:
        """A requeued job keeps its id, so a late Epilog could meet the next run."""
        if lease.state is not State.LEASED or not await self._has_slurmstepd(
            lease.cgroups[0], hook
        ):
            return False
        record = await (await self._jobs.controller(job.node)).job(job.job_id)
        return record is not None and record.runs_on(job.node)

    async def _tear_down(self, lease: Lease) -> None:
        if (current := self._state.ledger.get(lease.name)) and current.identity == lease.identity:
            await self._leases.release(current)
        await self._remove_if_empty(lease.cgroups[0])

    def make_cgroup(self, path: str, uid: int) -> Cgroup:
        """Makes a job's cgroup, which slurmstepd takes over and later removes. It can block."""
        with contextlib.suppress(FileExistsError):
            return self._hierarchy.create(path)
        cgroup = self._hierarchy.look_up(path)
        # Job ids start again when the controller loses its state.
        for process in members(self._hierarchy, cgroup):
            with contextlib.suppress(ProcessLookupError):
                if processes.credentials(process).uids[0] not in (0, uid):
                    who = processes.describe(process)
                    raise RefusedError(
                        f"{who}, of another user, is in {path} and would get its GPUs"
                    )
        return cgroup

    async def _remove_if_empty(self, cgroup: Cgroup) -> None:
        """Slurm leaves the cgroup behind if the job never began, or its slurmstepd was killed."""
        with logging_errors():
            for _ in range(_LOCK_TRIES):
                if await in_thread(steps.remove_if_empty, self._hierarchy, cgroup):
                    return
                await asyncio.sleep(_LOCK_PAUSE_SECONDS)


def _names_from(prolog: ProcessId) -> Names:
    """From slurmd's variable. It is not in the request, which an older daemon would refuse."""
    with contextlib.suppress(OSError):
        return Names.of(group=processes.environment_variable(prolog, "SLURM_JOB_ACCOUNT"))
    return Names()


def _hinted(job: JobRequest) -> Allocation:
    return Allocation(frozenset(("gpu", int(each)) for each in job.positions.split(",") if each))
