"""One adapter for each scheduler, behind one protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ..model import Cgroup, Gpu, ProcessId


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


class Scheduler(Protocol):
    name: str

    def job_of(self, process: ProcessId) -> Job:
        """The job that a process is in. Raises RefusedError if there is none."""

    async def assignment(self, job: Job, gpus: Sequence[Gpu]) -> Assignment:
        """Raises SchedulerError or RefusedError rather than guess."""

    def owner_of(self, process: ProcessId) -> ProcessId | None:
        """The live owner of the job that a process is in, if any."""
