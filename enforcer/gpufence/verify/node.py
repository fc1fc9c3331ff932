"""Sets the kernel's grants beside the leases, and beside Slurm's books, for the whole node."""

import asyncio
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from .. import client, protocol, store
from ..errors import GpufenceError, NodeError
from ..fence import Rules, rules_in_force
from ..ledger import Ledger
from ..model import Gpu
from ..node.cgroups import Hierarchy
from ..node.nvml import Survey, Surveyor
from . import Finding, hardware, no_guard, read_gpus, slurm

_SECOND_LOOK_SECONDS = 2
_DAEMON_SECONDS = 10


@dataclass(frozen=True)
class NodeReport:
    granted: dict[
        Gpu, list[str]
    ]  # the leases, or failing that the cgroups, that the kernel lets in
    books: list[slurm.Books]
    findings: list[Finding]
    notes: list[Finding]

    def as_json(self) -> dict[str, object]:
        return {
            "ok": not self.findings,
            "findings": [asdict(each) for each in self.findings],
            "notes": [asdict(each) for each in self.notes],
        }


def verify_node() -> NodeReport:
    if os.geteuid() != 0:
        raise NodeError("verify needs root: it reads the guard's maps")
    first = _look()
    if not first.findings:
        return first
    # A job that starts or ends between two of the reads looks like a fault, but only once.
    time.sleep(_SECOND_LOOK_SECONDS)
    second = _look()
    return replace(second, findings=[each for each in second.findings if each in first.findings])


def _look() -> NodeReport:
    hierarchy = Hierarchy.find()
    gpus = read_gpus()
    survey = (
        asyncio.run(Surveyor().survey(with_use=True))
        if any(not gpu.amd for gpu in gpus)
        else Survey()
    )
    gpus = read_gpus(survey)
    books = asyncio.run(slurm.read_books(hierarchy, gpus))
    rules = rules_in_force(hierarchy)
    ledger = store.load_ledger() or Ledger()
    findings = list(_compare(ledger, rules, gpus)) if rules else [no_guard()]
    findings += hardware.wrong_files(gpus)
    findings += hardware.users_without_a_lease(survey, gpus, ledger, rules)
    for each in books:
        findings += slurm.compare(each, ledger, rules, gpus)

    def name(cgroup_id: int) -> str:
        lease = ledger.on_cgroup(cgroup_id)
        return lease.name if lease else f"cgroup id {cgroup_id}"

    granted: dict[Gpu, list[str]] = {gpu: [] for gpu in gpus}
    for cgroup_id in sorted({key[0] for key in rules.grants}) if rules else ():
        for gpu in rules.granted_to(cgroup_id, gpus) if rules else ():
            granted[gpu] += [] if name(cgroup_id) in granted[gpu] else [name(cgroup_id)]
    return NodeReport(
        granted, books, findings, [*_notes(ledger, rules), *hardware.notes(survey, gpus, ledger)]
    )


def _notes(ledger: Ledger, rules: Rules | None) -> Iterator[Finding]:
    for lease in ledger.live() if rules else ():
        if not lease.enforced:
            yield Finding("watched", f"{lease} is only watched, and can open every GPU")
    try:
        client.ask(protocol.Status(), _DAEMON_SECONDS)
    except GpufenceError as error:
        yield Finding("no-daemon", str(error))


def _compare(ledger: Ledger, rules: Rules, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    for gpu in gpus:
        opening = (lease for lease in ledger.live() if gpu.numbers in lease.devices)
        leased = {cgroup.id: lease for lease in opening for cgroup in lease.cgroups}
        for cgroup_id in sorted(rules.grantees(gpu) - leased.keys()):
            message = f"the kernel grants {gpu} to cgroup id {cgroup_id}, which has no lease on it"
            yield Finding("grant-without-lease", message)
        for cgroup_id in sorted(leased.keys() - rules.grantees(gpu)):
            message = f"{leased[cgroup_id]} leases {gpu}, and the kernel has no grant for it"
            yield Finding("lease-without-grant", message)
