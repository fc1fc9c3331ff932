"""The values that every layer speaks in."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from .gpu import Device
from .gpu import Gpu as Gpu
from .names import NO_NAMES, Names, owner


def is_within(cgroup_path: str, top: str) -> bool:
    return cgroup_path == top or cgroup_path.startswith(top.rstrip("/") + "/")


class Cgroup(NamedTuple):
    """One cgroup. Only its id identifies it, because a path can pass to a new cgroup."""

    id: int
    path: str  # as in /proc/PID/cgroup

    def contains(self, path: str) -> bool:
        return is_within(path, self.path)


class ProcessId(NamedTuple):
    """One process. A pid can be reused, but a pid with its start time cannot."""

    pid: int
    started: int  # clock ticks since boot


Identity = ProcessId | tuple[Cgroup, ...]


class State(str, Enum):
    """The state of a GPU. A lease has only two of these: leased and clearing."""

    FREE = "free"
    LEASED = "leased"
    CLEARING = "clearing"
    QUARANTINED = "quarantined"


class Miss(str, Enum):
    """Why a scheduler's job had no lease for its GPUs, as the metric's label has it."""

    MISSING_CONFIGURATION = "missing_configuration"
    SKIPPED_HOOK = "skipped_hook"
    SMALL_LEASE = "small_lease"
    NOT_LEASED = "not_leased"  # and the daemon could not give it one


@dataclass(frozen=True)
class Lease:
    """Gives the processes in some cgroups the right to open some GPUs."""

    name: str
    origin: str  # run, grant, recovered, or a scheduler's name
    uid: int
    user: str
    gpus: tuple[Gpu, ...]
    cgroups: tuple[Cgroup, ...]
    shared: tuple[str, ...] = ()  # keys of the GPUs that it shares on purpose
    enforced: bool = True  # fixed at its start: CUDA numbers GPUs differently inside a fence
    owner: ProcessId | None = None  # the lease ends when this process does
    slot: str | None = None  # where its scheduler runs it: a slot's name, or a node's
    job_id: str | None = None  # for a scheduler that knows its jobs by id, and not by owner
    provisional: bool = False  # adopted, and its GPUs are a guess until its scheduler answers
    leftovers: tuple[ProcessId, ...] = ()  # earlier jobs' processes, dying in its cgroup
    state: State = State.LEASED
    killed: tuple[ProcessId, ...] | None = None  # the processes that outlived its one kill
    began: float = 0  # Unix time; for an adopted job, when it was found
    # Stored beside the lease, where the first release overlooks it.
    known_as: Names = field(default=NO_NAMES, metadata={"is_stored": False})

    @property
    def identity(self) -> Identity:
        """Tells its job from all others. The name cannot, because names are reused."""
        return self.owner or self.cgroups

    @property
    def is_scheduled(self) -> bool:
        """Whether it is for a scheduler's job."""
        return self.origin not in ("run", "grant", "recovered")

    def covers(self, cgroup_path: str) -> bool:
        return any(cgroup.contains(cgroup_path) for cgroup in self.cgroups)

    def holds(self, gpu: Gpu) -> bool:
        return any(map(gpu.overlaps, self.gpus))

    @property
    def devices(self) -> set[Device]:
        return {device for gpu in self.gpus for device in gpu.devices}

    def __str__(self) -> str:
        submitter = owner(self.known_as._asdict()) or self.user
        user = self.user if submitter == self.user else f"{submitter} as {self.user}"
        return (
            f"job {self.name} ({', '.join(filter(None, (self.known_as.alias, user, self.slot)))})"
        )


@dataclass(frozen=True)
class Holder:
    """A process that a scan found with a GPU open or mapped, or could not see into."""

    process: ProcessId
    command: str
    uids: tuple[int, int]  # real and filesystem
    cgroup: str
    devices: tuple[Device, ...]
    dying: bool = False  # it will never run its own code again
    opaque: bool = False  # it may hold more: an exit drops its descriptors before it closes them
    user: str | None = None
    job: str | None = None  # the ended job that it was part of
    # Those of its devices that only wait in a socket or an io_uring. The next scan finds it again.
    parked: tuple[Device, ...] = field(default=(), metadata={"is_stored": False})
    in_container: bool = field(default=False, metadata={"is_stored": False})

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Holder":
        tuples: dict[str, Any] = {
            "process": ProcessId(*record["process"]),
            "uids": tuple(record["uids"]),
            "devices": tuple(map(tuple, record["devices"])),
            "parked": tuple(map(tuple, record.get("parked", ()))),
        }
        return cls(**(record | tuples))

    def holds(self, gpu: Gpu) -> bool:
        return not gpu.marks.isdisjoint(self.devices)

    def __str__(self) -> str:
        who = f"pid {self.process.pid} ({self.command}) of {self.job or self.user or self.uids[0]}"
        if self.job:
            return f"{who} {'will not die' if self.dying else 'outlives its lease'}"
        return f"{who}, in cgroup {self.cgroup}, holds it without a lease{self.where}"

    @property
    def where(self) -> str:
        """Explains a hold that fuser and lsof do not show."""
        is_parked = self.parked and set(self.parked).issuperset(self.devices)
        return " (the descriptor waits in a socket or an io_uring)" if is_parked else ""


@dataclass(frozen=True)
class Quarantine:
    """Keeps a GPU from new leases. Those that have it already keep it."""

    gpu: Gpu
    reason: str
    holders: tuple[Holder, ...] = ()
    by_admin: bool = False

    def covers(self, gpu: Gpu) -> bool:
        # Whoever holds one instance holds its parent too, and that must not stop the others.
        spares = gpu.mig and not self.gpu.mig and not self.by_admin
        return not spares and self.gpu.overlaps(gpu)
