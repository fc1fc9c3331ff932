"""One adapter for each scheduler, behind one protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from ..model import Cgroup, Gpu, Lease, ProcessId


@dataclass(frozen=True)
class Job:
    """What the node itself shows of a job, before the scheduler is asked."""

    owner: ProcessId  # the scheduler's process, which lives as long as the job does
    slot: str
    cgroup: Cgroup


@dataclass(frozen=True)
class Assignment:
    """What the scheduler says that a job owns."""

    job_id: str
    gpus: tuple[Gpu, ...]
    shared: tuple[str, ...]  # addresses of those that the site shares on purpose


class Verdict(Enum):
    RUNS = auto()
    YIELDS = auto()  # it runs, but is to be evicted for any other job, as backfill is
    VACATES = auto()  # it is being evicted, and the scheduler times its grace
    IS_KILLED = auto()  # its grace is over
    IS_UNKNOWN = auto()  # the scheduler answers, and has no such job


@dataclass(frozen=True)
class Standing:
    """What the scheduler says of a job that has already begun."""

    verdict: Verdict
    assignment: Assignment | None = None  # None if it names no GPUs that we can find


class Scheduler(Protocol):
    name: str

    def job_of(self, process: ProcessId) -> Job:
        """The job that a process is in. Raises RefusedError if there is none."""

    async def assignment(self, job: Job, gpus: Sequence[Gpu]) -> Assignment:
        """Raises SchedulerError or RefusedError rather than guess."""

    async def standings(
        self, leases: Sequence[Lease], gpus: Sequence[Gpu]
    ) -> dict[ProcessId, Standing]:
        """By owner. Raises SchedulerError: silence is never taken for the end of a job."""

    def has_successor(self, lease: Lease) -> bool:
        """Whether a later job has its slot, and so may have its cgroup's name."""

    def running_jobs(self) -> list[Job]:
        """Those past their hook, once for each of their cgroups. It needs no scheduler's answer."""

    def owner_of(self, process: ProcessId) -> ProcessId | None:
        """The live owner of the job that a process is in, if any."""
