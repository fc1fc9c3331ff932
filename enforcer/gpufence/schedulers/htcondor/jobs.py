"""HTCondor's jobs. It believes the process tree and the startd, never the job."""

import contextlib
import logging
import math
import re
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from ...background import in_thread
from ...errors import RefusedError, SchedulerError
from ...model import Cgroup, Gpu, Identity, Lease, ProcessId
from ...node import processes
from ...node.cgroups import Hierarchy
from ...node.engines import Engines
from ...node.members import freeze_and_kill
from ..api import Assignment, Job, Jobs, JobState, Verdict
from . import NAME, ads, docker, starters
from .startd import Startd

_DEEPEST_JOB_CGROUP = 6

log = logging.getLogger(__name__)


class HtcondorJobs(Jobs):
    """Finds jobs through their starters, and asks the startd about them."""

    name = NAME
    programs = ("condor_master", "condor_startd", "condor_starter", "condor_schedd")

    def __init__(self, hierarchy: Hierarchy) -> None:
        self.hierarchy = hierarchy
        self._startds: dict[ProcessId, Startd] = {}
        self._engines = Engines()
        self.unfenced_starters: Callable[[], list[ProcessId]] = list  # the watch knows them

    def owner_of(self, process: ProcessId) -> ProcessId | None:
        return starters.starter_above(process)

    def kill(self, lease: Lease, cgroup: Cgroup) -> list[ProcessId]:
        """Kills without cgroup.kill, since HTCondor can put the next job into the same cgroup."""
        return freeze_and_kill(self.hierarchy, cgroup, lambda found: self._later(found, lease))

    async def send_back(self, lease: Lease) -> bool:
        if lease.owner:
            processes.kill(lease.owner, signal.SIGTERM)  # as the startd does to vacate a job
        return lease.owner is not None

    def runs_container(self, name: str) -> bool:
        return bool(docker.CONTAINER_NAME.fullmatch(name))

    def unfenced_containers(self) -> re.Pattern[str] | None:
        pids = "|".join(str(each.pid) for each in self.unfenced_starters())
        return re.compile(rf"HTCJob.*_PID({pids})") if pids else None

    def is_job_cgroup(self, path: str) -> bool:
        return docker.is_ours(path)

    def remove_cgroup(self, cgroup: Cgroup) -> bool:
        return docker.remove(self.hierarchy, cgroup)

    def _later(self, present: list[ProcessId], lease: Lease) -> set[ProcessId]:
        """Picks the processes that may be a later job's. Until it begins, that has no orphans."""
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
        path = starters.job_cgroup(processes.cgroup_path(process), slot, self.hierarchy.owner)
        return Job(starter, slot, self.hierarchy.look_up(path))

    def job_behind(self, child: ProcessId, starter: ProcessId) -> Job | None:
        """Returns the job that a starter's child is in, or whose container it is attached to.

        None means that the container does not run just now. Raises RefusedError if there is no job.
        """
        if not (
            starters.is_client(child, starter)
            and (name := docker.attached_container(child, starter))
        ):
            return self.job_of(child)
        slot = starters.slot_name(processes.command_line(starter))
        cgroup = docker.cgroup_of(self.hierarchy, self._engines, name)
        return cgroup and Job(starter, slot, cgroup, uid=starters.job_uid(starter))

    def running(self) -> list[Job]:
        jobs: list[Job] = []
        for starter, children in starters.running_starters().items():
            if (startd := self.startd_of(starter)) is None:
                continue
            for process in children:
                try:
                    jobs += filter(None, [self.job_behind(process, starter)])
                except (RefusedError, OSError) as error:
                    with contextlib.suppress(OSError):
                        if not starters.is_client(process, starter):
                            log.info("not adopting %s: %s", processes.describe(process), error)
            with contextlib.suppress(RefusedError, OSError):
                jobs += [] if children else self._resting_job(starter, startd)
        return list(dict.fromkeys([*jobs, *self._awaited_containers(jobs)]))

    def _awaited_containers(self, found: list[Job]) -> Iterator[Job]:
        """Finds the jobs whose container is yet to start, in the cgroup that was made for it."""
        has_startd = bool(starters.running_startds())
        for cgroup in self.hierarchy.descendants("/", _DEEPEST_JOB_CGROUP) if has_startd else ():
            with contextlib.suppress(RefusedError, OSError):
                starter = docker.starter_of(cgroup.path)
                if starter and self.startd_of(starter) and all(j.owner != starter for j in found):
                    slot = starters.slot_name(processes.command_line(starter))
                    yield Job(starter, slot, cgroup, uid=starters.job_uid(starter), is_awaited=True)

    def _resting_job(self, starter: ProcessId, startd: Startd) -> list[Job]:
        """Finds a job that uploads a checkpoint, and so is only an empty cgroup."""
        slot = starters.slot_name(processes.command_line(starter))
        if starters.has_successor(starter, startd.process, slot):
            return []
        owner_of = self.hierarchy.owner
        for cgroup in self.hierarchy.descendants("/", _DEEPEST_JOB_CGROUP):
            with contextlib.suppress(RefusedError, OSError):
                is_its_own = starters.job_cgroup(cgroup.path, slot, owner_of) == cgroup.path
                if (
                    is_its_own
                    and owner_of(cgroup.path)
                    and not self.hierarchy.is_populated(cgroup)
                    and self._was_set_up_by(starter, cgroup)
                ):
                    return [Job(starter, slot, cgroup)]
        return []

    def _was_set_up_by(self, starter: ProcessId, cgroup: Cgroup) -> bool:
        """An earlier job's can be left over. A starter gives its job's user the directory."""
        age = time.time() - self.hierarchy.directory(cgroup.path).stat().st_ctime
        return age <= processes.seconds_since(starter.started)

    def startd_of(self, child: ProcessId) -> Startd | None:
        parent = next(processes.ancestors(child), None)
        return self.startd(parent) if parent else None

    def startd(self, process: ProcessId) -> Startd | None:
        """None if the process is no startd."""
        if process in self._startds or starters.is_startd(process):
            return self._startds.get(process) or self._startds.setdefault(process, Startd(process))
        return None

    async def assignment(self, job: Job) -> Callable[[Sequence[Gpu]], Assignment]:
        """Asks the startd, and returns a function that finds the job's GPUs among the node's."""
        assert job.owner and job.slot
        startd = self.startd_of(job.owner)
        if startd is None:
            raise RefusedError(f"the starter of {job.slot} has exited")
        slots = await startd.ads_for_new_job(job.owner, job.slot)
        if ads.find_slot(slots, job.slot) is None:
            raise RefusedError(f"the startd lists no slot named {job.slot}")
        ad = await _own_ad(job.owner, job.slot, startd, slots)
        if ad is None:
            raise RefusedError(f"{job.slot} has passed to another job")
        # A job that was matched before a GPU went offline counts on it.
        withheld = [name for name, at in startd.offline_since.items() if at < job.owner.started]
        return lambda gpus: ads.assignment(ad, slots, gpus, withheld)

    async def states(
        self, leases: Sequence[Lease], gpus: Sequence[Gpu]
    ) -> dict[Identity, JobState]:
        jobs: defaultdict[Startd | None, dict[ProcessId, str]] = defaultdict(dict)
        for lease in leases:
            if lease.owner and lease.slot:
                jobs[self.startd_of(lease.owner)][lease.owner] = lease.slot
        # A starter that outlived its startd is unknown to the next one, once there is a next one.
        newest = max((each.process.started for each in self._living()), default=0)
        orphans = (starter for starter in jobs.pop(None, {}) if starter.started < newest)
        found: dict[Identity, JobState] = dict.fromkeys(orphans, JobState(Verdict.IS_UNKNOWN))
        for startd, slot_of in jobs.items():
            assert startd
            slots = await startd.slot_ads(*slot_of.values())
            if not slots:
                raise SchedulerError("the startd lists no slots")
            for starter, slot in slot_of.items():
                ad = await _own_ad(starter, slot, startd, slots)
                found[starter] = (
                    ads.job_state(ad, slots, gpus) if ad else JobState(Verdict.IS_UNKNOWN)
                )
        return found

    async def gpu_user(self, starter: ProcessId) -> str | None:
        """Whose job a starter runs, as ads name them, if its slot is claimed and has GPUs."""
        if (startd := self.startd_of(starter)) is None:
            return None
        slot = starters.slot_name(processes.command_line(starter))
        ad = await _own_ad(starter, slot, startd, await startd.slot_ads(slot))
        is_gpu_job = ad and ad.get("state") == "Claimed" and ads.has_gpus(ad)
        return str(ad.get("remoteowner")) if ad and is_gpu_job else None

    def _living(self) -> list[Startd]:
        for process in [each for each in list(self._startds) if not processes.is_alive(each)]:
            self._startds.pop(process, None)
        return list(self._startds.values())


async def _own_ad(
    starter: ProcessId, slot: str, startd: Startd, slots: Sequence[ads.Ad]
) -> ads.Ad | None:
    """Returns the slot's ad, unless the slot has passed to another starter's job."""
    ad = ads.find_slot(slots, slot)
    try:
        if ad and "starterpid" in ad:
            return ad if ad["starterpid"] == processes.pid_in_own_namespace(starter) else None
    except ProcessLookupError:
        return None
    return None if await in_thread(starters.has_successor, starter, startd.process, slot) else ad
