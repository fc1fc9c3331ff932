"""Sets what the kernel lets one process open beside what its lease says."""

import errno
import os
from dataclasses import asdict, dataclass

from .. import store
from ..errors import NodeError
from ..fence import Rules, rules_in_force
from ..gpu import DeviceFile
from ..ledger import Ledger
from ..model import Gpu, Lease
from ..node import processes
from ..node.cgroups import Hierarchy, lineage
from ..node.probe import probe
from ..schedulers.slurm.steps import may_be_narrowed
from . import Finding, no_guard, read_gpus

_FOREIGN_DENIAL = "another device program denies it"


@dataclass(frozen=True)
class Access:
    gpu: Gpu
    file: DeviceFile
    can_open: bool
    reason: str


@dataclass(frozen=True)
class Report:
    process: str
    user: str
    cgroup: str
    lease: Lease | None
    access: list[Access]
    findings: list[Finding]

    def as_json(self) -> dict[str, object]:
        return {
            "ok": not self.findings,
            "findings": [asdict(finding) for finding in self.findings],
            "can_open": sorted(
                each.file.path
                for each in self.access
                if each.can_open and each.file.path == each.gpu.device and not each.gpu.mig
            ),
            "can_open_files": sorted(each.file.path for each in self.access if each.can_open),
            "reasons": {each.file.path: each.reason for each in self.access},
            "cgroup": self.cgroup,
            "lease": self.lease.name if self.lease else None,
        }


def verify_process(pid: int) -> Report:
    if os.geteuid() != 0:
        raise NodeError("verify needs root: it places a probe in the process's cgroup")
    process = processes.identify(pid)
    if process is None:
        raise NodeError(f"there is no process {pid}")
    hierarchy = Hierarchy.find()
    credentials = processes.credentials(process)
    cgroups = [hierarchy.look_up(path) for path in lineage(processes.cgroup_path(process))]
    rules = rules_in_force(hierarchy)
    ledger = store.load_ledger() or Ledger()
    files = _files([*read_gpus(), *(gpu for each in ledger for gpu in each.gpus if gpu.mig)])
    errnos = probe(hierarchy, cgroups[-1], credentials, [file.path for file in files])

    lease = next((each for each in ledger.live() if set(each.cgroups) & set(cgroups)), None)
    caller = _Caller({cgroup.id for cgroup in cgroups}, {credentials.uids[0], credentials.uids[3]})
    who = processes.describe(process)

    findings = [] if rules else [no_guard()]
    access = []
    for file, gpu in files.items():
        device = file.path
        can_open = errnos[device] == 0
        reason = caller.reason(file, errnos[device], rules)
        access.append(Access(gpu, file, can_open, reason))
        is_leased = lease is not None and file.device in lease.devices
        if is_leased and reason == _FOREIGN_DENIAL and may_be_narrowed(cgroups[-1].path):
            access[-1] = Access(
                gpu, file, False, "its job's, and another program keeps it from this step"
            )
        # Few jobs are in the DRM nodes' groups, and a capability's file is made at first use.
        elif (
            is_leased and not can_open and (errnos[device] == errno.EPERM or _is_needed(file, gpu))
        ):
            message = f"{who} cannot open {device}, which {lease} leases: {reason}"
            findings.append(Finding("leased-but-denied", message))
        elif can_open and not is_leased and rules and (lease or not caller.exemption(rules)):
            message = f"{who} can open {device} without a lease on it: {reason}"
            findings.append(Finding("open-without-lease", message))
    user = processes.user_name(credentials.uids[0])
    return Report(who, user, cgroups[-1].path, lease, access, findings)


def _files(gpus: list[Gpu]) -> dict[DeviceFile, Gpu]:
    """Each with the GPU or instance that it belongs to most."""
    found = {file: gpu for gpu in gpus if not gpu.mig for file in gpu.files}
    return found | {file: gpu for gpu in gpus if gpu.mig for file in gpu.capabilities or ()}


def _is_needed(file: DeviceFile, gpu: Gpu) -> bool:
    return file.path == gpu.device and not gpu.mig


@dataclass(frozen=True)
class _Caller:
    """A process as the guard sees it."""

    cgroup_ids: set[int]
    uids: set[int]

    def exemption(self, rules: Rules) -> str | None:
        if self.cgroup_ids & rules.exemptions.cgroup_ids:
            return "exempt cgroup"
        return "exempt user" if self.uids <= rules.exemptions.uids else None

    def reason(self, file: DeviceFile, outcome: int, rules: Rules | None) -> str:
        if outcome not in (0, errno.EPERM):
            return f"the device file gives: {os.strerror(outcome)}"
        allowed, rule = self._rule(file, rules) if rules else (True, "no guard")
        if allowed and outcome:
            return _FOREIGN_DENIAL
        if not allowed and not outcome:
            return "the guard only counts it, as in audit mode"
        return rule

    def _rule(self, file: DeviceFile, rules: Rules) -> tuple[bool, str]:
        if any((each, *file.device) in rules.grants for each in self.cgroup_ids):
            return True, "granted to its cgroup"
        if self.cgroup_ids & rules.leased:
            return False, "not in its lease"
        if self.cgroup_ids & rules.watched:
            return True, "its lease is only watched"
        exemption = self.exemption(rules)
        return exemption is not None, exemption or "no lease"
