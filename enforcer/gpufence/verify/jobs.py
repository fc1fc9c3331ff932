"""The node's jobs, as the ledger and the schedulers each know them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from ..gpu import Device, Gpu
from ..ledger import Ledger
from ..model import Cgroup, Lease, ProcessId, State
from . import Finding


@dataclass(frozen=True)
class Claim:
    """A scheduler's word on one job."""

    scheduler: str  # as people write it
    job_id: str
    user: str
    cgroups: tuple[Cgroup, ...]  # none before it begins, or where the site gives jobs none
    gpus: tuple[Gpu, ...] | None  # None if the scheduler's word cannot be read
    shared: tuple[str, ...] = ()
    is_leaving: bool = False  # its GPUs may be another's already
    owner: ProcessId | None = None
    strays: tuple[ProcessId, ...] = ()  # its processes outside those cgroups


@dataclass(frozen=True, eq=False)
class Job:
    lease: Lease | None = None
    claim: Claim | None = None

    @property
    def name(self) -> str | None:
        return self.lease.name if self.lease else self.claim.job_id if self.claim else None

    @property
    def user(self) -> str:
        return self.lease.user if self.lease else self.claim.user if self.claim else ""

    @property
    def cgroups(self) -> tuple[Cgroup, ...]:
        sources = (each for each in (self.lease, self.claim) if each)
        return tuple(dict.fromkeys(cgroup for each in sources for cgroup in each.cgroups))

    @property
    def given(self) -> tuple[Gpu, ...] | None:
        return self.claim.gpus if self.claim else None

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """Those that it has a right to."""
        return self.lease.gpus if self.lease else self.given or ()

    @property
    def devices(self) -> set[Device]:
        return {device for gpu in self.gpus for device in gpu.devices}

    @property
    def is_live(self) -> bool:
        if self.lease:
            return self.lease.state is State.LEASED
        return not (self.claim and self.claim.is_leaving)

    def contains(self, cgroup_path: str) -> bool:
        return any(cgroup.contains(cgroup_path) for cgroup in self.cgroups)

    def __str__(self) -> str:
        return f"job {self.name} ({self.user})"


def merge(ledger: Ledger, claims: Iterable[Claim]) -> list[Job]:
    """Live leases come first: an ended one's cgroup can be the next job's."""
    leases = sorted(ledger, key=lambda lease: lease.state is not State.LEASED)
    claim_of: dict[str, Claim] = {}
    unleased = []
    for claim in claims:
        if lease := next((each for each in leases if _are_one(each, claim)), None):
            claim_of[lease.name] = claim
        else:
            unleased.append(Job(claim=claim))
    jobs = [*(Job(lease, claim_of.get(lease.name)) for lease in leases), *unleased]
    return sorted(jobs, key=lambda job: not job.is_live)


def _are_one(lease: Lease, claim: Claim) -> bool:
    if lease.owner and claim.owner and lease.slot:
        return lease.owner == claim.owner
    return not set(lease.cgroups).isdisjoint(claim.cgroups) or (
        not claim.cgroups and lease.job_id == claim.job_id
    )


def given_twice(jobs: Sequence[Job]) -> Iterator[tuple[Finding, Job, Job]]:
    for one, other in combinations([job for job in jobs if job.is_live], 2):
        claims = [job.claim for job in (one, other) if job.claim and not job.claim.is_leaving]
        leases = [job.lease for job in (one, other) if job.lease and not job.lease.provisional]
        if len(claims) == 2 and (gpus := _contested(*claims)):
            message = f"{claims[0].scheduler} gives {gpus} to {one} and {other}"
        elif len(leases) == 2 and (gpus := _contested(*leases)):
            message = f"{gpus} is leased to {one} and {other}"
        else:
            continue
        yield Finding("double-allocation", message), one, other


def _contested(one: Claim | Lease, other: Claim | Lease) -> str:
    shared = set(one.shared) & set(other.shared)
    own = (gpu for gpu in one.gpus or () if gpu.key not in shared)
    return ", ".join(str(gpu) for gpu in own if any(map(gpu.overlaps, other.gpus or ())))
