"""Slurm's jobs. It believes slurmd's hooks, slurmd and the controller, never the job."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpufence_hooks.slurm import slurmd as slurmds
from gpufence_hooks.slurm.slurmd import Slurmd

from ...background import in_thread
from ...errors import RefusedError, SchedulerError, UnusableGpuError
from ...model import Cgroup, Gpu, Identity, Lease, ProcessId
from ...node import processes
from ...node.cgroups import Hierarchy
from ...timeouts import now
from ..api import Assignment, Job, Jobs, JobState, Verdict
from . import NAME, gres, steps
from .controller import Controller, Record, parse_places, parse_use
from .gres import Place
from .setup import Setup, Setups

_SLACK_SECONDS = 120  # beyond KillWait, for Slurm to stop a job by itself


class Allocation(NamedTuple):
    """A job's positions in its node's lists of devices."""

    places: frozenset[Place]
    shared: frozenset[Place] = frozenset()

    def among(self, found: Mapping[Place, Gpu]) -> tuple[tuple[Gpu, ...], tuple[str, ...]]:
        """Returns the job's GPUs, and the keys of those that it shares, as a lease has them."""
        shared = (gpu.key for place, gpu in found.items() if place in self.shared)
        return tuple(dict.fromkeys(found.values())), tuple(dict.fromkeys(shared))


class SlurmJobs(Jobs):
    """Finds slurmd and its jobs, and asks the controller about them."""

    name = NAME
    programs = (*slurmds.NAMES, *steps.PROGRAMS, "slurmctld", "slurmctld-wlm")

    def __init__(self, hierarchy: Hierarchy, may_save: bool = True) -> None:
        self.hierarchy = hierarchy
        self._setups = Setups(hierarchy, may_save)
        self._slurmds: dict[str | None, tuple[Slurmd, ProcessId | None]] = {}
        self._local_node: str | None = None
        self._absent_since: dict[Cgroup, float] = {}

    async def meet(self, node: str, conf: str, hook: ProcessId) -> None:
        """Learns a node's slurmd from one of its hooks, which is surer than a search."""
        if found := slurmds.above(hook.pid) or await self._running_slurmd(node):
            if conf.startswith("/"):
                found = found._replace(slurm=found.slurm._replace(conf=Path(conf)))
            self._slurmds[node] = found, processes.identify(found.pid)
            self._local_node = self._local_node if found.node else node

    async def setup(self, node: str) -> Setup:
        """Returns what a node's slurmd has loaded, or while it restarts, what it had."""
        if slurmd := await self._running_slurmd(node):
            return await self._setups.of(slurmd, node)
        if last := self._setups.last_known(node):
            return last
        raise SchedulerError(f"no slurmd runs for node {node}")

    def is_running(self, node: str | None) -> bool:
        """Whether the slurmd that was last found for a node is alive. It searches for no other."""
        process = self._slurmds.get(node, (None, None))[1]
        return process is not None and processes.is_alive(process)

    def last_known_setup(self, node: str) -> Setup | None:
        return self._setups.last_known(node)

    async def controller(self, node: str | None) -> Controller:
        slurmd = await self._running_slurmd(node) or self._slurmds.get(node, (None,))[0]
        return Controller(slurmd.slurm if slurmd else slurmds.Installation())

    async def nodes(self) -> list[str]:
        """Lists the nodes whose slurmds run on this host."""
        names = await in_thread(lambda: [slurmd.node for slurmd in slurmds.running()])
        nodes = [await self.node_named(name) for name in dict.fromkeys(names)]
        return [node for node in nodes if await self._running_slurmd(node)]

    async def node_named(self, name: str | None) -> str:
        if name is None and not self._local_node:
            self._local_node = await (await self.controller(None)).local_node()
        return name or self._local_node or ""

    def note_prolog(self, node: str) -> None:
        self._setups.note_prolog(node)

    async def allocation(self, job: Record, node: str, gpus: Sequence[Gpu]) -> Allocation:
        """What the controller has given a job on one node."""
        devices = (await self.setup(node)).devices
        text = await (await self.controller(node)).gres_of(job, node)
        if text is None:
            raise SchedulerError(f"scontrol -d show job {job.own_name} does not list node {node}")
        places = parse_places(text, gres.other_kinds_with_gpus(devices, gpus))
        shared = places if job.shares else {("gpu", at) for at in parse_use(text).shared}
        return Allocation(frozenset(places), frozenset(shared))

    def running(self) -> list[Job]:
        jobs = []
        for path, job_id in steps.running_jobs().items():
            slurmd = self._find_slurmd(node := steps.node_in_scope_name(path))
            with contextlib.suppress(RefusedError):
                node = node or (slurmd.node if slurmd else None)
                jobs.append(Job(None, node, self.hierarchy.look_up(path), job_id))
        return jobs

    async def states(
        self, leases: Sequence[Lease], gpus: Sequence[Gpu]
    ) -> dict[Identity, JobState]:
        self._absent_since = {
            cgroup: at for cgroup, at in self._absent_since.items() if self.hierarchy.exists(cgroup)
        }
        asked = {lease.identity: lease for lease in leases if lease.job_id}
        found = await asyncio.gather(*(self._state(lease, gpus) for lease in asked.values()))
        return dict(zip(asked, found, strict=True))

    def is_worth_asking_about(self, lease: Lease) -> bool:
        [cgroup] = lease.cgroups
        return cgroup in self._absent_since or not steps.slurmstepds(self.hierarchy, cgroup)

    def is_own(self, process: ProcessId) -> bool:
        return steps.is_slurms_own(process)

    def kill(self, lease: Lease, cgroup: Cgroup) -> list[ProcessId]:
        return steps.kill_job(self.hierarchy, cgroup)

    async def send_back(self, lease: Lease) -> bool:
        node = await self.node_named(lease.slot)
        controller = await self.controller(node)
        record = await controller.job(lease.job_id) if lease.job_id else None
        return bool(record and record.runs_on(node) and await controller.requeue(record))

    def is_job_cgroup(self, path: str) -> bool:
        return steps.is_job_cgroup(path)

    def remove_cgroup(self, cgroup: Cgroup) -> bool:
        return steps.remove_if_empty(self.hierarchy, cgroup) and not self.hierarchy.exists(cgroup)

    async def has_begun(self, cgroup: Cgroup) -> bool:
        """Whether Slurm has made a step in a job's cgroup."""
        return await in_thread(steps.has_begun, self.hierarchy, cgroup)

    async def slurmstepds(self, cgroup: Cgroup) -> list[ProcessId]:
        return await in_thread(steps.slurmstepds, self.hierarchy, cgroup)

    async def _running_slurmd(self, node: str | None) -> Slurmd | None:
        if self.is_running(node):
            return self._slurmds[node][0]
        return await in_thread(self._find_slurmd, node)

    def _find_slurmd(self, node: str | None) -> Slurmd | None:
        if self.is_running(node):
            return self._slurmds[node][0]
        if found := slurmds.find(node):
            self._slurmds[node] = found, processes.identify(found.pid)
        return found

    async def _state(self, lease: Lease, gpus: Sequence[Gpu]) -> JobState:
        assert lease.job_id
        node = await self.node_named(lease.slot)
        record = await (await self.controller(node)).job(lease.job_id)
        [cgroup] = lease.cgroups
        if record and record.runs_on(node):
            self._absent_since.pop(cgroup, None)
            assignment = await self._assignment(record, node, gpus) if lease.provisional else None
            return JobState(Verdict.RUNS, assignment)

        absent_for = now() - self._absent_since.setdefault(cgroup, now())
        setup = self._setups.last_known(node)
        if absent_for < _SLACK_SECONDS + (setup.kill_wait if setup else 0):
            if await self.slurmstepds(cgroup):
                return JobState(Verdict.VACATES)
            # Prolog's word stands against a controller that has yet to hear of the job.
            is_new = self.hierarchy.exists(cgroup) and not await self.has_begun(cgroup)
            if record is None and is_new:
                return JobState(Verdict.RUNS)
        return JobState(Verdict.HAS_ENDED)

    async def _assignment(self, job: Record, node: str, gpus: Sequence[Gpu]) -> Assignment | None:
        allocation = await self.allocation(job, node, gpus)
        try:
            found = (await self.setup(node)).gpus_at(allocation.places, gpus)
        except UnusableGpuError:
            return None
        return Assignment(
            job.id, *allocation.among(found), job.uid, job.user, known_as=job.known_as
        )
