"""What the daemon offers to a scheduler's Hooks."""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol, TypeVar

from ..config import Config
from ..ledger import Ledger
from ..model import Cgroup, Gpu, Lease, Miss, ProcessId
from ..names import Names
from ..node.cgroups import Hierarchy
from ..trail import Record
from .api import Job

T = TypeVar("T")


class State(Protocol):
    """The daemon's state, for reading."""

    @property
    def ledger(self) -> Ledger: ...

    @property
    def config(self) -> Config: ...

    @property
    def enforcing(self) -> bool: ...

    @property
    def failure(self) -> str | None:
        """Why no lease can be granted just now."""

    def fences(self, lease: Lease) -> bool:
        """Whether the kernel keeps this lease to its own GPUs, which then count from 0."""


class Leases(Protocol):
    """The changes that one scheduler can ask for. Each raises RefusedError with the cause."""

    async def acquire(
        self, wanted: Lease, callers: Sequence[ProcessId], has_begun: bool = False
    ) -> Lease:
        """Waits for the GPUs, while the scheduler still wants the job and the callers live."""

    async def attach(self, lease: Lease, cgroup: Cgroup, has_begun: bool = False) -> Lease:
        """Makes sure that a live lease covers this cgroup, and is in force."""

    async def watch(self, wanted: Lease) -> Lease:
        """Records a running job that cannot be fenced. It waits for no GPU."""

    def enlarge(self, lease: Lease, gpus: Sequence[Gpu], shared: Sequence[str]) -> Lease:
        """Adds whichever of these GPUs a live lease lacks."""

    def add_names(self, lease: Lease, names: Names) -> None:
        """Gives a running job whichever of these names it lacks."""

    async def release(self, lease: Lease) -> None:
        """Ends a lease, and returns after its teardown."""

    def drop(self, lease: Lease) -> None:
        """Forgets a watched lease whose job has not begun, so that it can get a fenced one."""

    def claim_recovered(self, lease: Lease, slot: str, job_id: str) -> Lease:
        """Says whose job a lease is for that was rebuilt from the kernel's maps."""

    def give_up_recovered(self, job: Job) -> None:
        """Ends a rebuilt lease whose cgroup has passed to this new job."""

    def catch_up(self) -> None:
        """Ends the leases whose jobs are gone, in case the news of that is still on its way."""

    async def check(self) -> None:
        """Asks the scheduler about its leases now, and ends those of jobs that are over."""

    def making(self, path: str) -> AbstractAsyncContextManager[None]:
        """Make a cgroup inside this block. The daemon removes it when it is empty and unleased."""

    def has_made(self, path: str) -> bool: ...

    async def was_denied(self, lease: Lease, cgroup: Cgroup) -> bool:
        """Whether the guard has denied a cgroup, or one just below it, a GPU of this lease."""


class Inventory(Protocol):
    """The node's GPUs."""

    last_seen: list[Gpu]

    async def gpus(self) -> list[Gpu]:
        """Reads them afresh, if the driver answers at once."""

    async def choose(
        self, choice: Callable[[list[Gpu]], T], chosen: Callable[[T], Iterable[Gpu]]
    ) -> T:
        """Calls `choice` with them, and again after asking NVML if that is needed."""


class Refusals(Protocol):
    """Puts refusals on record."""

    def refused(self, message: str, about: Record, really: bool, asker: int | None = None) -> None:
        """`asker` is the uid of a user who can ask again at will, and so is rate-limited."""


class MissedJobs(Protocol):
    """Tells the admin of jobs that had GPUs from their scheduler, and no lease for them."""

    def report(self, lease: Lease, miss: Miss, cause: str) -> None: ...

    def note_failure(self, key: Hashable, job: str, error: Exception) -> None: ...

    def forget_failure(self, key: Hashable) -> None: ...


@dataclass(frozen=True)
class Daemon:
    """All that a scheduler's Hooks get."""

    hierarchy: Hierarchy
    state: State
    leases: Leases
    inventory: Inventory
    audit_log: Refusals
    missed: MissedJobs
    user_name: Callable[[int], Awaitable[str]]
