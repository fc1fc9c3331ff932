"""The node's jobs, as the ledger and the schedulers each know them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from ..findings import Finding
from ..gpu import Device, Gpu
from ..ledger import Ledger
from ..model import Cgroup, Lease, State
from ..schedulers.api import Assignment


@dataclass(frozen=True, eq=False)
class Job:
    """A job's lease, its scheduler's record of it, or both. With neither it stands for no job."""

    lease: Lease | None = None
    assignment: Assignment | None = None
    scheduler: str | None = None  # whose record that is, as people write it

    @property
    def name(self) -> str | None:
        if self.lease:
            return self.lease.name
        return self.assignment.job_id if self.assignment else None

    @property
    def user(self) -> str:
        source = self.lease or self.assignment
        return source.user if source else ""

    @property
    def known_as(self) -> dict[str, str | None]:
        """Its user, and the fields of Names."""
        sources = (each.known_as._asdict() for each in (self.assignment, self.lease) if each)
        return {"user": self.user} | {k: v for each in sources for k, v in each.items() if v}

    @property
    def cgroups(self) -> tuple[Cgroup, ...]:
        sources = (each for each in (self.lease, self.assignment) if each)
        return tuple(dict.fromkeys(cgroup for each in sources for cgroup in each.cgroups))

    @property
    def given(self) -> tuple[Gpu, ...] | None:
        """Its GPUs according to its scheduler, or None if that is not known."""
        return self.assignment.gpus if self.assignment and self.assignment.is_readable else None

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """The GPUs that the job has a right to."""
        return self.lease.gpus if self.lease else self.given or ()

    @property
    def devices(self) -> set[Device]:
        return {device for gpu in self.gpus for device in gpu.devices}

    @property
    def is_live(self) -> bool:
        if self.lease:
            return self.lease.state is State.LEASED
        return not (self.assignment and self.assignment.is_leaving)

    def contains(self, cgroup_path: str) -> bool:
        return any(cgroup.contains(cgroup_path) for cgroup in self.cgroups)

    def __str__(self) -> str:
        return f"job {self.name} ({self.user})"


def merge(ledger: Ledger, scheduled: Iterable[Job]) -> list[Job]:
    """Pairs leases with records. Live ones come first, as an ended job's cgroup can be reused."""
    leases = sorted(ledger, key=lambda lease: lease.state is not State.LEASED)
    jobs, unleased = {lease.name: Job(lease) for lease in leases}, []
    for job in scheduled:
        assert job.assignment
        if lease := next((each for each in leases if _are_one(each, job.assignment)), None):
            jobs[lease.name] = replace(job, lease=lease)
        else:
            unleased.append(job)
    return sorted([*jobs.values(), *unleased], key=lambda job: not job.is_live)


def _are_one(lease: Lease, record: Assignment) -> bool:
    if lease.owner and record.owner and lease.is_scheduled:
        return lease.owner == record.owner
    return not set(lease.cgroups).isdisjoint(record.cgroups) or (
        not record.cgroups and lease.job_id == record.job_id
    )


def given_twice(jobs: Sequence[Job]) -> Iterator[tuple[Finding, Job, Job]]:
    for one, other in combinations([job for job in jobs if job.is_live], 2):
        records = [job.assignment for job in (one, other) if job.assignment]
        records = [each for each in records if each.is_readable and not each.is_leaving]
        leases = [job.lease for job in (one, other) if job.lease and not job.lease.provisional]
        if len(records) == 2 and (gpus := _contested(*records)):
            message = f"{one.scheduler} gives {gpus} to {one} and {other}"
        elif len(leases) == 2 and (gpus := _contested(*leases)):
            message = f"{gpus} is leased to {one} and {other}"
        else:
            continue
        yield Finding("double-allocation", message), one, other


def _contested(one: Assignment | Lease, other: Assignment | Lease) -> str:
    shared = set(one.shared) & set(other.shared)
    own = (gpu for gpu in one.gpus if gpu.key not in shared)
    return ", ".join(str(gpu) for gpu in own if any(map(gpu.overlaps, other.gpus)))
