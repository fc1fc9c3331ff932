"""Slurm keeps two books, one for each job and one for the node, and they can disagree."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ...errors import SchedulerError
from ...findings import Finding
from ...model import Cgroup, Gpu
from ..api import Assignment, Bookings
from . import gres
from .controller import Record, Use, parse_places, parse_use
from .jobs import SlurmJobs


@dataclass(frozen=True)
class Books:
    """What the controller has on record for one node."""

    node: str
    gpus: list[Gpu | None]  # by position; None for one that gpufence cannot lease
    jobs: dict[Record, Use | None]
    booked: Use
    begun: dict[str, Cgroup]  # of each job that has a slurmstepd
    others: dict[Record, list[Gpu]] = field(default_factory=dict)  # given under other GRES names

    def jobs_at(self, position: int) -> list[Record]:
        return [job for job, use in self.jobs.items() if use and position in use.positions]

    def assignments(self) -> Iterator[Assignment]:
        for job, use in self.jobs.items():
            own = (gpu for at, gpu in enumerate(self.gpus) if gpu and use and at in use.positions)
            gpus = (*own, *self.others.get(job, ()))
            cgroups = (self.begun[job.id],) if job.id in self.begun else ()
            shared = tuple(gpu.key for gpu in gpus if job.shares)
            yield Assignment(
                job.id,
                gpus,
                shared,
                user=job.user,
                is_readable=bool(use),
                cgroups=cgroups,
                known_as=job.known_as,
            )

    def bookings(self) -> Bookings:
        table = Bookings(("Slurm IDX", "Slurm's jobs", f"Booked on {self.node}"), [])
        for position, gpu in enumerate(self.gpus):
            if position in self.booked.positions:
                booked = "booked"
            elif self.booked.whole is None:
                booked = f"{self.booked.amount} of {len(self.gpus)} booked"
            else:
                booked = "free"
            jobs = ", ".join(job.id for job in self.jobs_at(position))
            table.rows.append((gpu, (position, jobs, booked)))
        return table

    def name(self, positions: Iterable[int]) -> str:
        known = {at: str(gpu) for at, gpu in enumerate(self.gpus) if gpu}
        return ", ".join(known.get(at, f"Slurm's GPU {at}") for at in sorted(positions))


async def read_books(slurm: SlurmJobs, gpus: Sequence[Gpu]) -> list[Books]:
    """Reads the books of each node whose slurmd runs here."""
    return [await _read_node(slurm, node, gpus) for node in await slurm.nodes()]


async def _read_node(slurm: SlurmJobs, node: str, gpus: Sequence[Gpu]) -> Books:
    controller = await slurm.controller(node)
    _, booked = await controller.node_gres(node)
    records = await controller.jobs_on(node)
    texts = await asyncio.gather(*(controller.gres_of(job, node) for job in records))
    devices = (await slurm.setup(node)).devices
    leasable = gres.leasable(devices, gpus)
    uses: dict[Record, Use | None] = dict.fromkeys(records)
    others = {}
    for job, text in zip(records, texts, strict=True):
        with contextlib.suppress(SchedulerError):
            if text is not None:
                places = sorted(parse_places(text, devices.others) & leasable.keys())
                others[job] = [leasable[place] for place in places if place[0] != "gpu"]
                uses[job] = parse_use(text)
    by_position = [leasable.get(("gpu", at)) for at in range(len(devices.files))]
    running = slurm.running()
    begun = {job.id: job.cgroup for job in running if job.id and job.slot in (None, node)}
    return Books(node, by_position, uses, parse_use(booked, devices.types), begun, others)


def compare(books: Books) -> Iterator[Finding]:
    for job in (job for job, use in books.jobs.items() if use is None):
        message = f"cannot tell the GPUs of job {job.id}: see scontrol -d show job {job.own_name}"
        yield Finding("unreadable-job", message)
    if all(books.jobs.values()):
        yield from _against_the_node(books)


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
