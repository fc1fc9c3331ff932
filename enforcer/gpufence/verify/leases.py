"""The guard's maps beside the ledger and the schedulers' word."""

from collections.abc import Iterator, Sequence

from ..fence.rules import Rules
from ..findings import Finding, note
from ..gpu import Gpu
from ..model import ProcessId
from ..node import placement
from . import no_guard
from .facts import Facts
from .jobs import Job


def of_guard(facts: Facts) -> Iterator[Finding]:
    if facts.guard.foreign:
        yield Finding("foreign-guard", facts.guard.foreign)
    if not facts.rules and not facts.guard.foreign:
        yield no_guard()
    if facts.rules and facts.is_audit:
        yield note("audit-mode", "audit mode: the guard counts what it would deny, and allows it")


def stray_grants(facts: Facts, rules: Rules) -> Iterator[Finding]:
    for gpu in facts.gpus:
        opening = (lease for lease in facts.ledger.live() if gpu.numbers in lease.devices)
        leased = {cgroup.id for lease in opening for cgroup in lease.cgroups}
        for cgroup_id in sorted(rules.grantees(gpu) - leased):
            cgroup = facts.hierarchy.path_of(cgroup_id) or f"id {cgroup_id}"
            message = f"the kernel grants {gpu} to cgroup {cgroup}, which has no lease on it"
            yield Finding("grant-without-lease", message)


def of_job(facts: Facts, rules: Rules, job: Job) -> Iterator[Finding]:
    lease, record = job.lease, job.assignment
    if lease and job.is_live:
        for gpu in lease.gpus:
            if gpu.numbers and not rules.grantees(gpu).issuperset(c.id for c in lease.cgroups):
                message = f"{lease} leases {gpu}, and the kernel has no grant for it"
                yield Finding("lease-without-grant", message)
        if not lease.enforced:
            yield note("watched", f"{lease} is only watched: gpufence does not fence it")
    is_settled = job.is_live and not (lease and lease.provisional)
    if record and record.cgroups and record.is_readable and is_settled and not record.is_leaving:
        granted = rules.granted_to(record.cgroups[0].id, facts.gpus)
        # A static slot goes on listing a GPU that is offline.
        given = [g for g in facts.gpus if g in record.gpus]
        given = [g for g in given if g in granted or not facts.ledger.quarantines_of(g)]
        if given != list(granted):
            theirs, ours = (", ".join(map(str, each)) or "no GPU" for each in (given, granted))
            message = f"{job.scheduler} gives {job} {theirs}, and the kernel grants it {ours}"
            yield Finding("scheduler-disagrees", message)


def idle(job: Job, held: Sequence[Gpu]) -> Iterator[Finding]:
    is_sure = job.is_live and not (job.lease and job.lease.provisional)
    if is_sure and (unheld := [gpu for gpu in job.gpus if gpu not in held]):
        names = ", ".join(map(str, unheld))
        yield note("idle", f"{job} has {names}, which none of its processes holds")


def far_cpus(job: Job, running: Sequence[ProcessId]) -> Iterator[Finding]:
    cpus = placement.cpus_of(running) if job.gpus else set()
    for gpu in job.gpus if cpus else ():
        if (home := placement.numa_home(gpu.address)) and cpus.isdisjoint(home[1]):
            yield note("numa", f"{job} has no CPU on NUMA node {home[0]}, where its {gpu} is")
