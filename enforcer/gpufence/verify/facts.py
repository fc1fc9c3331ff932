"""One look at the node, from every side."""

import asyncio
import contextlib
from dataclasses import replace

from .. import store
from ..errors import GpufenceError, NodeError, RefusedError, describe
from ..fence import kernel
from ..fence.rules import Exemptions, Rule
from ..gpu import Device
from ..ledger import Ledger
from ..model import Cgroup, Holder, ProcessId
from ..node import exemptions, processes
from ..node.cgroups import Hierarchy, lineage
from ..node.nvml import Survey, Surveyor
from ..node.scans import scan_once
from ..schedulers.htcondor import Htcondor
from ..schedulers.slurm import Slurm
from . import files_of, htcondor, jobs, read_gpus, settings, slurm
from .jobs import Claim, Job


class Facts:
    def __init__(self, with_nvml: bool) -> None:
        """NVML wakes the GPUs. It is asked anyway where nothing else can name one."""
        self.hierarchy = Hierarchy.find()
        self.htcondor, self.slurm = Htcondor(self.hierarchy), Slurm(self.hierarchy, may_save=False)
        self.unchecked: list[str] = []
        self.gpus, self.survey = read_gpus(), Survey()
        nvidia = [gpu for gpu in self.gpus if not gpu.amd]
        lacks_names = any(gpu.mig or not gpu.uuid or gpu.minor is None for gpu in nvidia)
        self.asked_nvml = with_nvml or lacks_names
        if lacks_names:
            asyncio.run(self._survey())
            self.gpus = read_gpus(self.survey)
        self.books: list[slurm.Books] = []
        self.holders: list[Holder] = []
        self._claims: list[Claim] = []
        asyncio.run(self._ask_around(and_nvml=bool(nvidia) and with_nvml and not lacks_names))
        self.guard = _guard_state(self.hierarchy)
        self.rules = self.guard.rules
        self.is_audit = self.guard.loaded.policy.audit if self.guard.loaded else store.is_audit()
        self.exemptions = self.rules.exemptions if self.rules else self._configured_exemptions()
        self.ledger = store.load_ledger() or Ledger()
        # Asking took time, and a job that has ended since is in no ledger.
        self.holders = [each for each in self.holders if processes.is_alive(each.process)]
        self.jobs = jobs.merge(self.ledger, filter(self._still_runs, self._claims))
        leased_instances = [gpu for lease in self.ledger for gpu in lease.gpus if gpu.mig]
        self.files = files_of([*leased_instances, *self.gpus])
        self.schedulers = sorted(
            {claim.scheduler for claim in self._claims} | ({"Slurm"} if self.books else set())
        )

    def job_of(self, process: ProcessId, cgroup_path: str) -> Job | None:
        for job in self.jobs:
            if job.contains(cgroup_path) and not (job.lease and process in job.lease.leftovers):
                return job
        # With no lease, a job's code outside its cgroup is still the job's.
        by_owner = {job.claim.owner: job for job in self.jobs if job.claim and not job.lease}
        owner = by_owner and self.htcondor.owner_of(process)
        return by_owner.get(owner) if owner else None

    def cgroups_down_to(self, path: str) -> list[Cgroup]:
        """From the root, as far as it goes: the rest can be gone, or too long a path to open."""
        found = []
        with contextlib.suppress(RefusedError):
            for each in lineage(path):
                found.append(self.hierarchy.look_up(each))
        return found

    def exemption(self, holder: Holder) -> Rule | None:
        return self.exemptions.rule(
            [c.id for c in self.cgroups_down_to(holder.cgroup)], holder.uids
        )

    def fences(self, device: Device) -> bool:
        return self.rules is not None and (
            not self.guard.loaded or self.guard.loaded.fences(device)
        )

    def _still_runs(self, claim: Claim) -> bool:
        if claim.owner:
            return processes.is_alive(claim.owner)
        return not claim.cgroups or any(map(self.hierarchy.is_populated, claim.cgroups))

    async def _ask_around(self, and_nvml: bool) -> None:
        async def ask_htcondor() -> None:
            self._claims += await htcondor.read_claims(self.htcondor, self.gpus)

        async def ask_slurm() -> None:
            self.books = await slurm.read_books(self.slurm, self.gpus)
            self._claims += [claim for each in self.books for claim in each.claims()]

        work = [self._survey()] if and_nvml else []
        work += (self._scan(), ask_htcondor(), ask_slurm()) if self.gpus else ()
        for outcome in await asyncio.gather(*work, return_exceptions=True):
            if isinstance(outcome, GpufenceError | OSError):
                self.unchecked.append(describe(outcome))
            elif outcome:
                raise outcome

    async def _survey(self) -> None:
        self.survey = await Surveyor().survey(with_use=True)

    async def _scan(self) -> None:
        found = await scan_once(self.gpus)
        names = {uid: processes.user_name(uid) for uid in {each.uids[0] for each in found}}
        self.holders = [replace(each, user=names[each.uids[0]]) for each in found]

    def _configured_exemptions(self) -> Exemptions:
        configured = settings()
        cgroups = exemptions.existing_cgroups(self.hierarchy, configured.exempt_cgroups)
        uids = exemptions.existing_users(configured.exempt_users).values()
        return Exemptions(frozenset(uids), frozenset(cgroup.id for cgroup in cgroups))


def _guard_state(hierarchy: Hierarchy) -> kernel.GuardState:
    try:
        return kernel.guard_state(hierarchy)
    except NodeError as error:
        if kernel.is_forbidden(error):
            raise NodeError(f"{error}; gpufence doctor says why") from error
        raise
