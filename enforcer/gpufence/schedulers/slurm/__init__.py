"""The Slurm adapter. It believes slurmd's hooks, slurmd and the controller, never the job."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpufence_hooks.slurm import slurmd as slurmds
from gpufence_hooks.slurm.slurmd import Slurmd

from ...errors import RefusedError, SchedulerError, UnusableGpuError
from ...model import Cgroup, Gpu, Identity, Lease, ProcessId
from ...node import processes
from ...node.cgroups import Hierarchy
from .. import Assignment, Job, Standing, Verdict
from . import gres, steps
from .controller import Controller, Record, parse_places, parse_use
from .gres import Place
from .setup import Setup, Setups

_SLACK_SECONDS = 120  # beyond KillWait, for Slurm to stop a job by itself


class Allocation(NamedTuple):
    """A job's positions in its node's lists of devices."""

    places: frozenset[Place]
    shared: frozenset[Place] = frozenset()

    def among(self, found: Mapping[Place, Gpu]) -> tuple[tuple[Gpu, ...], tuple[str, ...]]:
        """Its GPUs, and the keys of those that it shares, as a lease has them."""
        shared = (gpu.key for place, gpu in found.items() if place in self.shared)
        return tuple(dict.fromkeys(found.values())), tuple(dict.fromkeys(shared))


class Slurm:
    name = "slurm"

    def __init__(self, hierarchy: Hierarchy, may_save: bool = True) -> None:
        self._hierarchy = hierarchy
        self._setups = Setups(hierarchy, may_save)
        self._slurmds: dict[str | None, tuple[Slurmd, ProcessId | None]] = {}
        self._local_node: str | None = None
        self._absent_since: dict[Cgroup, float] = {}

    def meet(self, node: str, conf: str, hook: ProcessId) -> None:
        """A hook knows its slurmd better than a search does."""
        if found := slurmds.above(hook.pid) or self._running_slurmd(node):
            if conf.startswith("/"):
                found = found._replace(slurm=found.slurm._replace(conf=Path(conf)))
            self._slurmds[node] = found, processes.identify(found.pid)
            self._local_node = self._local_node if found.node else node

    async def setup(self, node: str) -> Setup:
        """While slurmd restarts, its jobs go on under what it had loaded."""
        if slurmd := self._running_slurmd(node):
            return await self._setups.of(slurmd, node)
        if last := self._setups.last_known(node):
            return last
        raise SchedulerError(f"no slurmd runs for node {node}")

    def is_running(self, node: str) -> bool:
        """Whether the slurmd that was last found for a node is alive. It searches for no other."""
        process = self._slurmds.get(node, (None, None))[1]
        return process is not None and processes.is_alive(process)

    def last_known_setup(self, node: str) -> Setup | None:
        return self._setups.last_known(node)

    def controller(self, node: str | None) -> Controller:
        slurmd = self._running_slurmd(node) or self._slurmds.get(node, (None,))[0]
        return Controller(slurmd.slurm if slurmd else slurmds.Installation())

    async def nodes(self) -> list[str]:
        names = dict.fromkeys(slurmd.node for slurmd in slurmds.running())
        nodes = [await self.node_named(name) for name in names]
        return list(filter(self._running_slurmd, nodes))

    async def node_named(self, name: str | None) -> str:
        if name is None:
            self._local_node = self._local_node or await self.controller(None).local_node()
        return name or self._local_node or ""

    def note_prolog(self, node: str) -> None:
        self._setups.note_prolog(node)

    async def allocation(self, job: Record, node: str, gpus: Sequence[Gpu]) -> Allocation:
        """What the controller has given a job on one node."""
        devices = (await self.setup(node)).devices
        text = await self.controller(node).gres_of(job, node)
        if text is None:
            raise SchedulerError(f"scontrol -d show job {job.own_name} does not list node {node}")
        places = parse_places(text, gres.other_kinds_with_gpus(devices, gpus))
        shared = places if job.shares else {("gpu", at) for at in parse_use(text).shared}
        return Allocation(frozenset(places), frozenset(shared))

    def running_jobs(self) -> list[Job]:
        jobs = []
        for path, job_id in steps.running_jobs().items():
            slurmd = self._running_slurmd(node := steps.node_in_scope_name(path))
            with contextlib.suppress(RefusedError):
                node = node or (slurmd.node if slurmd else None)
                jobs.append(Job(None, node, self._hierarchy.look_up(path), job_id))
        return jobs

    async def standings(
        self, leases: Sequence[Lease], gpus: Sequence[Gpu]
    ) -> dict[Identity, Standing]:
        self._absent_since = {
            cgroup: at
            for cgroup, at in self._absent_since.items()
            if self._hierarchy.exists(cgroup)
        }
        asked = {lease.identity: lease for lease in leases if lease.job_id}
        found = await asyncio.gather(*(self._standing(lease, gpus) for lease in asked.values()))
        return dict(zip(asked, found, strict=True))

    def is_worth_asking_about(self, lease: Lease) -> bool:
        [cgroup] = lease.cgroups
        return cgroup in self._absent_since or not steps.slurmstepds(self._hierarchy, cgroup)

    def owner_of(self, process: ProcessId) -> ProcessId | None:
        return None  # no one slurmstepd is sure to live as long as the job

    def is_own(self, process: ProcessId) -> bool:
        return steps.is_slurms_own(process)

    def kill(self, lease: Lease, cgroup: Cgroup) -> list[ProcessId]:
        return steps.kill_job(self._hierarchy, cgroup)

    def _running_slurmd(self, node: str | None) -> Slurmd | None:
        known, process = self._slurmds.get(node, (None, None))
        if process and processes.is_alive(process):
            return known
        if found := slurmds.find(node):
            self._slurmds[node] = found, processes.identify(found.pid)
        return found

    async def _standing(self, lease: Lease, gpus: Sequence[Gpu]) -> Standing:
        assert lease.job_id
        node = await self.node_named(lease.slot)
        record = await self.controller(node).job(lease.job_id)
        [cgroup] = lease.cgroups
        if record and record.runs_on(node):
            self._absent_since.pop(cgroup, None)
            assignment = await self._assignment(record, node, gpus) if lease.provisional else None
            return Standing(Verdict.RUNS, assignment)

        absent_for = time.monotonic() - self._absent_since.setdefault(cgroup, time.monotonic())
        setup = self._setups.last_known(node)
        if absent_for < _SLACK_SECONDS + (setup.kill_wait if setup else 0):
            if steps.slurmstepds(self._hierarchy, cgroup):
                return Standing(Verdict.VACATES)
            # Prolog's word stands against a controller that has yet to hear of the job.
            is_new = self._hierarchy.exists(cgroup) and not steps.has_begun(self._hierarchy, cgroup)
            if record is None and is_new:
                return Standing(Verdict.RUNS)
        return Standing(Verdict.HAS_ENDED)

    async def _assignment(self, job: Record, node: str, gpus: Sequence[Gpu]) -> Assignment | None:
        allocation = await self.allocation(job, node, gpus)
        try:
            found = (await self.setup(node)).gpus_at(allocation.places, gpus)
        except UnusableGpuError:
            return None
        return Assignment(job.id, *allocation.among(found), job.uid, job.user)
