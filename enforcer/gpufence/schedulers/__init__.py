"""One adapter for each scheduler, behind one protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from ..model import Cgroup, Gpu, Identity, Lease, ProcessId
from ..node.cgroups import Hierarchy
from ..node.members import find_daemon, members


@dataclass(frozen=True)
class Job:
    """What the node itself shows of a job, before the scheduler is asked."""

    owner: ProcessId | None  # the scheduler's process that lives as long as the job does
    slot: str | None
    cgroup: Cgroup
    id: str | None = None


@dataclass(frozen=True)
class Assignment:
    """What the scheduler says that a job owns."""

    job_id: str
    gpus: tuple[Gpu, ...]
    shared: tuple[str, ...]  # addresses of those that the site shares on purpose
    uid: int | None = None  # where the job's cgroup does not show it
    user: str = ""
    by_host_index: bool = False  # the scheduler tells the job indices, which a fence would shift


class Verdict(Enum):
    RUNS = auto()
    YIELDS = auto()  # it runs, but is to be evicted for any other job, as backfill is
    VACATES = auto()  # it is being evicted, and the scheduler times its grace
    IS_KILLED = auto()  # its grace is over
    HAS_ENDED = auto()  # the scheduler is done with it, and will kill nothing that is left
    IS_UNKNOWN = auto()  # the scheduler answers, and has no such job


@dataclass(frozen=True)
class Standing:
    """What the scheduler says of a job that has already begun."""

    verdict: Verdict
    assignment: Assignment | None = None  # None if it names no GPUs that we can find


class Scheduler(Protocol):
    name: str

    def running_jobs(self) -> list[Job]:
        """Those past their hook, once for each of their cgroups. It needs no scheduler's answer."""

    async def standings(
        self, leases: Sequence[Lease], gpus: Sequence[Gpu]
    ) -> dict[Identity, Standing]:
        """Raises SchedulerError: silence is never taken for the end of a job."""

    def is_worth_asking_about(self, lease: Lease) -> bool:
        """On the timer. One answer may cost the whole cluster's controller."""

    def owner_of(self, process: ProcessId) -> ProcessId | None:
        """The live owner of the job that a process is in, if any."""

    def is_own(self, process: ProcessId) -> bool:
        """Whether it is the scheduler's own, though it lives in a job's cgroup."""

    def kill(self, lease: Lease, cgroup: Cgroup) -> list[ProcessId]:
        """Kills a job's processes and no others. Returns those that have yet to die."""


def job_members(
    hierarchy: Hierarchy, cgroup: Cgroup, scheduler: Scheduler | None
) -> list[ProcessId]:
    present = members(hierarchy, cgroup)
    return [process for process in present if not (scheduler and scheduler.is_own(process))]


def members_in(
    hierarchy: Hierarchy, cgroup: Cgroup, lease: Lease, scheduler: Scheduler | None
) -> list[ProcessId]:
    """Without a later job's. Until it has become the wrapper, that is a copy of its starter."""
    present = job_members(hierarchy, cgroup, scheduler)
    if scheduler and lease.owner:
        return [each for each in present if scheduler.owner_of(each) in (None, lease.owner)]
    return present


def lease_members(
    hierarchy: Hierarchy, lease: Lease, scheduler: Scheduler | None
) -> list[ProcessId]:
    """Without an earlier job's leftovers, and none from a cgroup where a daemon lives."""
    found = []
    for cgroup in lease.cgroups:
        present = members_in(hierarchy, cgroup, lease, scheduler)
        found += [] if find_daemon(present) else present
    return [each for each in found if each not in lease.leftovers]
