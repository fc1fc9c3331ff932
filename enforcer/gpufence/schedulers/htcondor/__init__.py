"""The HTCondor adapter. It believes the process tree and the startd, never the job."""

import contextlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from ...errors import RefusedError, SchedulerError
from ...model import Cgroup, Gpu, Identity, Lease, ProcessId
from ...node import processes
from ...node.cgroups import Hierarchy
from ...node.members import freeze_and_kill
from .. import Assignment, Job, Standing, Verdict
from . import ads, starters
from .startd import Startd

_DEEPEST_JOB_CGROUP = 6

log = logging.getLogger(__name__)


class Htcondor:
    name = "htcondor"

    def __init__(self, hierarchy: Hierarchy) -> None:
        self._hierarchy = hierarchy
        self._startds: dict[ProcessId, Startd] = {}

    def owner_of(self, process: ProcessId) -> ProcessId | None:
        return starters.starter_above(process)

    def is_own(self, process: ProcessId) -> bool:
        return False

    def is_worth_asking_about(self, lease: Lease) -> bool:
        return True

    def kill(self, lease: Lease, cgroup: Cgroup) -> list[ProcessId]:
        """Not by cgroup.kill: at any moment, HTCondor can put the next job into the same cgroup."""
        return freeze_and_kill(self._hierarchy, cgroup, lambda found: self._later(found, lease))

    def _later(self, present: list[ProcessId], lease: Lease) -> set[ProcessId]:
        """Those that are of a later job, or may be. One that has yet to begin has no orphans."""
        owners = {process: self.owner_of(process) for process in present}
        later = {each: owner for each, owner in owners.items() if owner and owner != lease.owner}
        begun = (owner for each, owner in later.items() if not starters.is_before_its_job(each))
        since = min((owner.started for owner in begun), default=math.inf)
        return {*later, *(each for each in present if not owners[each] and each.started >= since)}

    def job_of(self, process: ProcessId) -> Job:
        """Raises RefusedError if the process is in none."""
        starter = starters.starter_above(process)
        if starter is None:
            raise RefusedError(f"pid {process.pid} is not part of an HTCondor job on this node")
        slot = starters.slot_name(processes.command_line(starter))
        path = starters.job_cgroup(processes.cgroup_path(process), slot, self._hierarchy.owner)
        return Job(starter, slot, self._hierarchy.look_up(path))

    def running_jobs(self) -> list[Job]:
        jobs = []
        for starter, children in starters.running_starters().items():
            if (startd := self.startd_of(starter)) is None:
                continue
            for process in children:
                try:
                    jobs.append(self.job_of(process))
                except (RefusedError, OSError) as error:
                    log.info("not adopting %s: %s", processes.describe(process), error)
            with contextlib.suppress(RefusedError, OSError):
                jobs += [] if children else self._resting_job(starter, startd)
        return list(dict.fromkeys(jobs))

    def _resting_job(self, starter: ProcessId, startd: Startd) -> list[Job]:
        """While its checkpoint is uploaded, a job is only an empty cgroup with its slot's name."""
        slot = starters.slot_name(processes.command_line(starter))
        if starters.has_successor(starter, startd.process, slot):
            return []
        owner_of = self._hierarchy.owner
        for cgroup in self._hierarchy.descendants("/", _DEEPEST_JOB_CGROUP):
            with contextlib.suppress(RefusedError, OSError):
                is_its_own = starters.job_cgroup(cgroup.path, slot, owner_of) == cgroup.path
                if (
                    is_its_own
                    and owner_of(cgroup.path)
                    and not self._hierarchy.is_populated(cgroup)
                    and self._was_set_up_by(starter, cgroup)
                ):
                    return [Job(starter, slot, cgroup)]
        return []

    def _was_set_up_by(self, starter: ProcessId, cgroup: Cgroup) -> bool:
        """An earlier job's can be left over. A starter gives its job's user the directory."""
        age = time.time() - self._hierarchy.directory(cgroup.path).stat().st_ctime
        return age <= processes.seconds_since(starter.started)

    def startd_of(self, child: ProcessId) -> Startd | None:
        parent = next(processes.ancestors(child), None)
        return self.startd(parent) if parent else None

    def startd(self, process: ProcessId) -> Startd | None:
        """None if the process is no startd."""
        if process not in self._startds:
            if not starters.is_startd(process):
                return None
            self._startds = {each.process: each for each in (*self._living(), Startd(process))}
        return self._startds[process]

    async def assignment(self, job: Job) -> Callable[[Sequence[Gpu]], Assignment]:
        """It takes the node's GPUs. Both raise SchedulerError or RefusedError rather than guess."""
        assert job.owner and job.slot
        startd = self.startd_of(job.owner)
        if startd is None:
            raise RefusedError(f"the starter of {job.slot} has exited")
        slots = await startd.slot_ads(job.slot)
        if ads.find_slot(slots, job.slot) is None:
            raise RefusedError(f"the startd lists no slot named {job.slot}")
        ad = _own_ad(job.owner, job.slot, startd, slots)
        if ad is None:
            raise RefusedError(f"{job.slot} has passed to another job")
        # A job that was matched before a GPU went offline counts on it.
        withheld = [name for name, at in startd.offline_since.items() if at < job.owner.started]
        return lambda gpus: ads.assignment(ad, slots, gpus, withheld)

    async def standings(
        self, leases: Sequence[Lease], gpus: Sequence[Gpu]
    ) -> dict[Identity, Standing]:
        jobs: defaultdict[Startd | None, dict[ProcessId, str]] = defaultdict(dict)
        for lease in leases:
            if lease.owner and lease.slot:
                jobs[self.startd_of(lease.owner)][lease.owner] = lease.slot
        # A starter that outlived its startd is unknown to the next one, once there is a next one.
        newest = max((each.process.started for each in self._living()), default=0)
        orphans = (starter for starter in jobs.pop(None, {}) if starter.started < newest)
        found: dict[Identity, Standing] = dict.fromkeys(orphans, Standing(Verdict.IS_UNKNOWN))
        for startd, slot_of in jobs.items():
            assert startd
            slots = await startd.slot_ads(*slot_of.values())
            if not slots:
                raise SchedulerError("the startd lists no slots")
            for starter, slot in slot_of.items():
                ad = _own_ad(starter, slot, startd, slots)
                found[starter] = (
                    ads.standing(ad, slots, gpus) if ad else Standing(Verdict.IS_UNKNOWN)
                )
        return found

    async def gpu_user(self, starter: ProcessId) -> str | None:
        """Whose job a starter runs, as ads name them, if its slot is claimed and has GPUs."""
        if (startd := self.startd_of(starter)) is None:
            return None
        slot = starters.slot_name(processes.command_line(starter))
        ad = _own_ad(starter, slot, startd, await startd.slot_ads(slot))
        is_gpu_job = ad and ad.get("state") == "Claimed" and ads.has_gpus(ad)
        return str(ad.get("remoteowner")) if ad and is_gpu_job else None

    def _living(self) -> list[Startd]:
        return [each for each in self._startds.values() if processes.is_alive(each.process)]


def _own_ad(
    starter: ProcessId, slot: str, startd: Startd, slots: Sequence[ads.Ad]
) -> ads.Ad | None:
    """Slot names are reused while an evicted job's starter still lives."""
    ad = ads.find_slot(slots, slot)
    try:
        if ad and "starterpid" in ad:
            return ad if ad["starterpid"] == processes.pid_in_own_namespace(starter) else None
    except ProcessLookupError:
        return None
    return None if starters.has_successor(starter, startd.process, slot) else ad
