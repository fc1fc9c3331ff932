"""The three protocols that a scheduler provides: Jobs, Hooks and Admin.

A scheduler's classes inherit from them, and so get the defaults of the methods that have one.
"""

import re
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..findings import Finding
from ..model import Cgroup, Gpu, Identity, Lease, ProcessId
from ..names import NO_NAMES, Names
from ..node.arrivals import Arrival
from ..node.cgroups import Hierarchy
from ..node.members import kill_all
from ..protocol import Reply, Request
from ..site import Site
from .integration import Integration


@dataclass(frozen=True)
class Job:
    """What the node itself shows of a job, before the scheduler is asked."""

    owner: ProcessId | None  # the scheduler's process that lives as long as the job does
    slot: str | None
    cgroup: Cgroup
    id: str | None = None
    uid: int | None = None  # only for a job in a container, whose cgroup is root's
    is_awaited: bool = False  # its cgroup is empty, and no other job can have had it


@dataclass(frozen=True)
class Assignment:
    """The scheduler's record of one job: above all, which GPUs the job owns."""

    job_id: str
    gpus: tuple[Gpu, ...] = ()
    shared: tuple[str, ...] = ()  # the keys of those GPUs that the site shares on purpose
    uid: int | None = None  # only where the job's cgroup does not show it
    user: str = ""
    by_host_index: bool = False  # the scheduler tells the job indices, which a fence would shift
    known_as: Names = NO_NAMES
    # Only `verify` needs the rest.
    is_readable: bool = True  # False if the record does not show which GPUs it means
    is_leaving: bool = False  # the job is being evicted, so its GPUs may be another's already
    owner: ProcessId | None = None
    cgroups: tuple[Cgroup, ...] = ()  # none before the job begins, or where jobs get none
    strays: tuple[ProcessId, ...] = ()  # the job's processes outside those cgroups


class Verdict(Enum):
    """Whether a scheduler still wants a job to run."""

    RUNS = auto()
    YIELDS = auto()  # it runs, but is to be evicted for any other job, as backfill is
    VACATES = auto()  # it is being evicted, and the scheduler times its grace
    IS_KILLED = auto()  # its grace is over
    HAS_ENDED = auto()  # the scheduler is done with it, and will kill nothing that is left
    IS_UNKNOWN = auto()  # the scheduler answers, and has no such job


@dataclass(frozen=True)
class JobState:
    """What the scheduler says of a job that has already begun."""

    verdict: Verdict
    assignment: Assignment | None = None  # None if it names no GPUs that we can find

    @property
    def is_running(self) -> bool:
        return self.verdict in (Verdict.RUNS, Verdict.YIELDS)


class Jobs(Protocol):
    """Knows a scheduler's jobs and their processes.

    The daemon calls `running`, `is_worth_asking_about`, `owner_of`, `is_own`, `kill` and
    `remove_cgroup` in threads, so they may block.
    """

    name: str  # the folder's, and the origin of its leases
    hierarchy: Hierarchy
    programs: Collection[str] = ()  # its daemons; a cgroup with one is never leased or killed

    @abstractmethod
    def running(self) -> list[Job]:
        """Lists the jobs that are past their hook, once for each cgroup, without asking anyone."""

    @abstractmethod
    async def states(
        self, leases: Sequence[Lease], gpus: Sequence[Gpu]
    ) -> dict[Identity, JobState]:
        """Asks the scheduler. Raises SchedulerError, so that silence never ends a job."""

    def is_worth_asking_about(self, lease: Lease) -> bool:
        """Whether the timer should ask about this job. A query can burden the whole cluster."""
        return True

    def owner_of(self, process: ProcessId) -> ProcessId | None:
        """Returns the live owner of the job that a process is in, if jobs have owners."""
        return None

    def is_own(self, process: ProcessId) -> bool:
        """Whether a process is the scheduler's own, though it lives in a job's cgroup."""
        return False

    def kill(self, lease: Lease, cgroup: Cgroup) -> list[ProcessId]:
        """Kills a job's processes and no others. Returns those that have yet to die."""
        return kill_all(self.hierarchy, cgroup)

    async def send_back(self, lease: Lease) -> bool:
        """Has the scheduler ask a job to exit, and requeue it. Returns whether it will."""
        return False

    def runs_container(self, name: str) -> bool:
        """Whether its name shows a container to be a job's, which no exemption is meant for."""
        return False

    def unfenced_containers(self) -> re.Pattern[str] | None:
        """Matches the names of containers whose jobs began unfenced, and have no lease yet."""
        return None

    def is_job_cgroup(self, path: str) -> bool:
        """Whether the path shows a cgroup to be a job's, which may be empty while the job runs."""
        return False

    def remove_cgroup(self, cgroup: Cgroup) -> bool:
        """Removes a job's empty cgroup that the daemon made. Returns whether it is gone."""
        return self.hierarchy.remove(cgroup)


class Caller(Protocol):
    """The other end of a connection to the daemon."""

    uid: int

    def process(self) -> ProcessId | None:
        """None if the caller has exited, or lives outside the daemon's pid namespace."""

    def require_process(self) -> ProcessId:
        """Like `process`, but raises RefusedError in place of None."""

    async def send(self, message: bytes) -> None:
        """Sends part of a reply that does not end."""


class Route(NamedTuple):
    """One kind of request, who may send it, and what answers it."""

    request: type[Request]
    handler: Callable[[Any, Caller], Awaitable[Reply]]
    is_for_everyone: bool = False  # or else only for root
    waits: bool = False  # for other jobs, so the same user's other requests go ahead of it


class Hooks(Protocol):
    """A scheduler's part of the daemon. It changes leases only through services.Leases."""

    @abstractmethod
    def routes(self) -> Iterable[Route]:
        """The requests that its hook programs make."""

    async def start(self, node_was_open: bool) -> None:
        """Called before enforcement begins, when the running jobs have been adopted."""
        return

    async def look(self, arrivals: Sequence[Arrival]) -> None:
        """Called every few seconds with the new processes, to find jobs that met no hook."""
        return

    def on_change(self) -> None:
        """Called after each change to the ledger. It must neither wait nor change a lease."""
        return

    def warnings(self) -> list[str]:
        """Returns the warnings that `gpufence status` shows to root."""
        return []


class Bookings(NamedTuple):
    """A table for `verify` to show, with a row for each GPU that the scheduler offers."""

    headings: tuple[str, ...]
    rows: list[tuple[Gpu | None, tuple[object, ...]]]  # None for a GPU that cannot be leased


@dataclass
class Records:
    """What a scheduler has on record about this node."""

    assignments: list[Assignment] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # where it contradicts itself
    bookings: list[Bookings] = field(default_factory=list)


class Admin(Protocol):
    """A scheduler's part of the commands and the packages. None of it needs the daemon."""

    name: str
    title: str  # as people write it
    reconfigure_command: str = ""
    hook_files: Collection[str] = ()  # the names of the programs that it executes

    @abstractmethod
    async def read_records(self, hierarchy: Hierarchy, gpus: Sequence[Gpu]) -> Records:
        """Reads the records for `verify`. They are empty where the scheduler does not run."""

    @abstractmethod
    def check(self, site: Site) -> Iterable[Finding]:
        """Checks the scheduler's set-up, for `doctor`."""

    @abstractmethod
    def lines(self) -> Integration:
        """For `integrate`: the lines that this site's configuration needs."""

    @abstractmethod
    def update_lines(self, file: Path | None, writes: bool) -> Integration:
        """For `integrate --check`, and with `writes` for `integrate --write`."""

    def may_narrow(self, cgroup_path: str) -> bool:
        """Whether the scheduler itself may keep this part of a job from the job's GPUs."""
        return False

    def manages(self, cgroup_path: str) -> bool:
        """Whether the path alone shows that a cgroup is the scheduler's."""
        return False

    def after_change(self) -> None:
        """Tells the scheduler that an admin has changed the mode or a quarantine."""
        return

    def after_disarm(self) -> None:
        """Undoes what the daemon has done to keep jobs away."""
        self.after_change()

    def after_removal(self) -> None:
        self.after_disarm()

    def example_lines(self, hook_folder: Path) -> str:
        """For the packages' examples: the lines for a site that has no hooks of its own."""
        return ""

    def may_call_hooks(self) -> bool:
        """Whether the scheduler may still run the hooks, once the package has been removed."""
        return False

    def stand_in(self, hook: Path) -> str:
        """Returns the script that replaces a hook then. It still runs the site's own program."""
        return STAND_IN_HEADER


STAND_IN_HEADER = """#!/bin/sh
# gpufence has been removed, and this only passes jobs through. Delete it once the scheduler has
# loaded a configuration without gpufence's lines.
"""
