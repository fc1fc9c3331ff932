"""The HTCondor adapter. It believes the process tree and the startd, never the job."""

from collections.abc import Sequence

from ...errors import RefusedError
from ...model import Gpu, ProcessId
from ...node import processes
from ...node.cgroups import Hierarchy
from .. import Assignment, Job
from . import ads, starters
from .startd import Startd


class Htcondor:
    name = "htcondor"

    def __init__(self, hierarchy: Hierarchy) -> None:
        self._hierarchy = hierarchy
        self._startd: Startd | None = None

    def owner_of(self, process: ProcessId) -> ProcessId | None:
        return starters.starter_above(process)

    def job_of(self, process: ProcessId) -> Job:
        starter = starters.starter_above(process)
        if starter is None:
            raise RefusedError(f"pid {process.pid} is not part of an HTCondor job on this node")
        slot = starters.slot_name(processes.command_line(starter))
        path = starters.job_cgroup(processes.cgroup_path(process), slot, self._hierarchy.owner)
        return Job(starter, slot, self._hierarchy.look_up(path))

    async def assignment(self, job: Job, gpus: Sequence[Gpu]) -> Assignment:
        parent = next(processes.ancestors(job.owner), None)
        if parent is None:
            raise RefusedError(f"the starter of {job.slot} has exited")
        if self._startd is None or self._startd.process != parent:
            self._startd = Startd(parent)
        slots = await self._startd.slot_ads(job.slot)

        # Slot names are reused while an evicted job's starter still lives.
        ad = ads.find_slot(slots, job.slot)
        if "starterpid" in ad:
            is_current = ad["starterpid"] == processes.pid_in_own_namespace(job.owner)
        else:
            is_current = not starters.has_successor(job.owner, parent, job.slot)
        if not is_current:
            raise RefusedError(f"{job.slot} has passed to another job")
        return ads.assignment(ad, slots, gpus)
