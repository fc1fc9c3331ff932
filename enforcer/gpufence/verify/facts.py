"""One look at the node, from every side."""

import asyncio
from dataclasses import replace

from gpufence_hooks import modes

from .. import schedulers, store
from ..errors import GpufenceError, NodeError, describe
from ..fence import kernel
from ..fence.rules import Rule
from ..findings import Finding
from ..gpu import Device
from ..ledger import Ledger
from ..model import Holder, ProcessId
from ..node import processes
from ..node.cgroups import Hierarchy
from ..node.nvml import NvmlWorker, Survey
from ..scan.child import scan_once
from ..schedulers.api import Admin, Bookings
from . import files_of, jobs, read_gpus, settings
from .exemptions import as_configured, opener
from .jobs import Job


class Facts:
    """What the schedulers, the ledger, the kernel and the scan say at one moment."""

    def __init__(self, with_nvml: bool) -> None:
        """NVML wakes the GPUs. It is asked anyway where nothing else can name one."""
        self.hierarchy = Hierarchy.find()
        self._scheduler_jobs = schedulers.all_jobs(self.hierarchy).values()
        self.unchecked: list[str] = []
        self.gpus, self.survey = read_gpus(), Survey()
        nvidia = [gpu for gpu in self.gpus if not gpu.amd]
        lacks_names = any(gpu.mig or not gpu.uuid or gpu.minor is None for gpu in nvidia)
        self.asked_nvml = with_nvml or lacks_names
        if lacks_names:
            asyncio.run(self._survey())
            self.gpus = read_gpus(self.survey)
        self.schedulers: list[str] = []  # those that have something on record here
        self.scheduler_findings: list[Finding] = []
        self.bookings: list[Bookings] = []
        self.holders: list[Holder] = []
        self._scheduled: list[Job] = []
        asyncio.run(self._ask_around(and_nvml=bool(nvidia) and with_nvml and not lacks_names))
        self.guard = _guard_state(self.hierarchy)
        self.rules = self.guard.rules
        loaded = self.guard.loaded
        self.is_audit = loaded.policy.audit if loaded else modes.current() == modes.AUDIT
        self.exemptions = (
            self.rules.exemptions if self.rules else as_configured(settings(), self.hierarchy)
        )
        self.ledger = store.load_ledger() or Ledger()
        # Asking took time, and a job that has ended since is in no ledger.
        self.holders = [each for each in self.holders if processes.is_alive(each.process)]
        self.jobs = jobs.merge(self.ledger, filter(self._still_runs, self._scheduled))
        leased_instances = [gpu for lease in self.ledger for gpu in lease.gpus if gpu.mig]
        self.files = files_of([*leased_instances, *self.gpus])
        self.schedulers.sort()

    def job_of(self, process: ProcessId, cgroup_path: str) -> Job | None:
        for job in self.jobs:
            if job.contains(cgroup_path) and not (job.lease and process in job.lease.leftovers):
                return job
        # With no lease, a job's code outside its cgroup is still the job's.
        unleased = (job for job in self.jobs if not job.lease)
        by_owner = {job.assignment.owner: job for job in unleased if job.assignment}
        owners = filter(None, (each.owner_of(process) for each in self._scheduler_jobs))
        return next(filter(None, map(by_owner.get, owners)), None) if by_owner else None

    def is_a_schedulers(self, process: ProcessId) -> bool:
        """Whether a process in a job's cgroup is a scheduler's own."""
        return any(each.is_own(process) for each in self._scheduler_jobs)

    def exemption(self, holder: Holder) -> Rule | None:
        rule = self.exemptions.rule(
            opener(self.hierarchy, holder.cgroup, holder.uids, holder.in_container)
        )
        return rule if rule.is_exemption else None

    def fences(self, device: Device) -> bool:
        return self.rules is not None and (
            not self.guard.loaded or self.guard.loaded.fences(device)
        )

    def _still_runs(self, job: Job) -> bool:
        if job.assignment and job.assignment.owner:
            return processes.is_alive(job.assignment.owner)
        return not job.cgroups or any(map(self.hierarchy.is_populated, job.cgroups))

    async def _ask(self, admin: Admin) -> None:
        records = await admin.read_records(self.hierarchy, self.gpus)
        self._scheduled += [Job(None, each, admin.title) for each in records.assignments]
        self.scheduler_findings += records.findings
        self.bookings += records.bookings
        self.schedulers += [admin.title] if records.assignments or records.bookings else []

    async def _ask_around(self, and_nvml: bool) -> None:
        work = [self._survey()] if and_nvml else []
        work += (self._scan(), *map(self._ask, schedulers.all_admins())) if self.gpus else ()
        for outcome in await asyncio.gather(*work, return_exceptions=True):
            if isinstance(outcome, GpufenceError | OSError):
                self.unchecked.append(describe(outcome))
            elif outcome:
                raise outcome

    async def _survey(self) -> None:
        self.survey = await NvmlWorker().survey(with_use=True)

    async def _scan(self) -> None:
        found = await scan_once(self.gpus)
        names = {uid: processes.user_name(uid) for uid in {each.uids[0] for each in found}}
        self.holders = [replace(each, user=names[each.uids[0]]) for each in found]


def _guard_state(hierarchy: Hierarchy) -> kernel.GuardState:
    try:
        return kernel.guard_state(hierarchy)
    except NodeError as error:
        if kernel.is_forbidden(error):
            raise NodeError(f"{error}; gpufence doctor says why") from error
        raise
