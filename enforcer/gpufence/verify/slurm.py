"""Slurm keeps two books, one for each job and one for the node, and they can disagree."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..fence import Rules
from ..ledger import Ledger
from ..model import Gpu
from ..node.cgroups import Hierarchy
from ..schedulers.slurm import Slurm, gres
from ..schedulers.slurm.controller import Record, Use
from . import Finding


@dataclass(frozen=True)
class Books:
    node: str
    gpus: list[Gpu | None]  # by position; None for one that gpufence cannot lease
    jobs: dict[Record, Use | None]
    booked: Use
    begun: dict[str, int]  # the cgroup id of each job that has a slurmstepd

    def jobs_at(self, position: int) -> list[Record]:
        return [job for job, use in self.jobs.items() if use and position in use.positions]

    def name(self, positions: Iterable[int]) -> str:
        known = {at: str(gpu) for at, gpu in enumerate(self.gpus) if gpu}
        return ", ".join(known.get(at, f"Slurm's GPU {at}") for at in sorted(positions))


async def read_books(hierarchy: Hierarchy, gpus: Sequence[Gpu]) -> list[Books]:
    """For each slurmd that runs here."""
    slurm = Slurm(hierarchy, may_save=False)
    found = []
    for node in await slurm.nodes() if gpus else ():
        controller = slurm.controller(node)
        _, booked = await controller.node_use(node)
        jobs = {job: await controller.use_by(job, node) for job in await controller.jobs_on(node)}
        leasable = gres.leasable((await slurm.setup(node)).devices, gpus)
        running = slurm.running_jobs()
        begun = {job.id: job.cgroup.id for job in running if job.id and job.slot in (None, node)}
        found.append(Books(node, leasable, jobs, booked, begun))
    return found


def compare(
    books: Books, ledger: Ledger, rules: Rules | None, gpus: Sequence[Gpu]
) -> Iterator[Finding]:
    for job in (job for job, use in books.jobs.items() if use is None):
        message = f"cannot tell {_named(job)}'s GPUs: see scontrol -d show job {job.own_name}"
        yield Finding("unreadable-job", message)
    yield from _given_twice(books)
    if all(books.jobs.values()):
        yield from _against_the_node(books)
    if rules:
        yield from _against_the_kernel(books, ledger, rules, gpus)


def _given_twice(books: Books) -> Iterator[Finding]:
    for position in range(len(books.gpus)):
        jobs = books.jobs_at(position)
        if len(jobs) > 1 and not all(job.shares for job in jobs):
            message = f"Slurm gives {books.name([position])} to {' and '.join(map(_named, jobs))}"
            yield Finding("double-allocation", message)


def _against_the_node(books: Books) -> Iterator[Finding]:
    given = {at for use in books.jobs.values() if use for at in use.whole or ()}
    booked = books.booked.whole
    if booked is None:
        # Slurm keeps only a count for GPUs that have no type, cores or links.
        spare = {at for at in range(len(books.gpus)) if not books.jobs_at(at)}
        surplus = books.booked.amount - len(given)
        if surplus > 0:
            some = "" if surplus >= len(spare) else f"{surplus} of "
            yield _for_nobody(books, f"{some}{books.name(spare)}")
        elif surplus < 0:
            yield _not_booked(books, f"{-surplus} of {books.name(given)}")
        return
    if booked - given:
        yield _for_nobody(books, books.name(booked - given))
    if given - booked:
        yield _not_booked(books, books.name(given - booked))


def _for_nobody(books: Books, gpus: str) -> Finding:
    return Finding("booked-for-nobody", f"booked on node {books.node}, and given to no job: {gpus}")


def _not_booked(books: Books, gpus: str) -> Finding:
    return Finding("not-booked", f"given to a job, and free in node {books.node}'s books: {gpus}")


def _against_the_kernel(
    books: Books, ledger: Ledger, rules: Rules, gpus: Sequence[Gpu]
) -> Iterator[Finding]:
    for job, use in books.jobs.items():
        cgroup_id = books.begun.get(job.id)
        lease = ledger.on_cgroup(cgroup_id) if cgroup_id else None
        if use is None or cgroup_id is None or (lease and lease.provisional):
            continue
        own = {gpu for at, gpu in enumerate(books.gpus) if at in use.positions}
        given = [gpu for gpu in gpus if gpu in own]
        granted = list(rules.granted_to(cgroup_id, gpus))
        if given != granted:
            theirs, ours = (", ".join(map(str, each)) or "no GPU" for each in (given, granted))
            message = f"Slurm gives {_named(job)} {theirs}, and the kernel grants it {ours}"
            yield Finding("scheduler-disagrees", message)


def _named(job: Record) -> str:
    return f"job {job.id} ({job.user})"
