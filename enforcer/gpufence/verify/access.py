"""What the kernel lets each job open, and whether that is what the job should have."""

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..errors import NodeError, RefusedError
from ..fence import kernel
from ..fence.rules import Rule
from ..findings import Finding, some
from ..gpu import DeviceFile
from ..model import Cgroup, ProcessId
from ..node import containers, placement, probe, processes
from ..node.members import members
from ..node.probe import Probe
from ..node.processes import Credentials
from . import may_be_narrowed
from .denying_programs import DenyingPrograms
from .exemptions import opener
from .facts import Facts
from .jobs import Job
from .report import FOREIGN_DENIAL, Cell, Row, explain

_MOST_PROBES_OF_A_JOB = 8
_MOST_PROCESSES_OF_A_JOB = 256
_NOBODY = 65534
_NARROWED = "its job's, and another program keeps it from this step"


@dataclass(frozen=True, eq=False)
class Subject:
    """What a row is about."""

    title: str
    user: str
    job: Job
    probes: Sequence[Probe]
    processes: Sequence[ProcessId] = ()
    not_probed_because: str | None = None


def of_process(facts: Facts, process: ProcessId) -> Subject:
    own = _probe_like(facts, process)
    job = facts.job_of(process, own.cgroup.path) or Job()
    if not job.lease:  # inside a lease it makes no difference
        own = own._replace(in_container=containers.has_own_pids_and_root(process))
    user = processes.user_name(own.credentials.uids[0])
    return Subject(processes.describe(process), user, job, [own], [process])


def of_job(facts: Facts, job: Job) -> Subject:
    """Describes a job, with one probe for each cgroup and user in it."""
    running = [p for each in job.cgroups for p in members(facts.hierarchy, each)]
    running = [each for each in running if not facts.is_a_schedulers(each)]
    running = [each for each in running if not (job.lease and each in job.lease.leftovers)]
    running = [
        *running[:_MOST_PROCESSES_OF_A_JOB],
        *(job.assignment.strays if job.assignment else ()),
    ]
    found = set()
    for process in running:
        with contextlib.suppress(OSError, RefusedError):
            found.add(_probe_like(facts, process))
    probes = sorted(found, key=lambda each: (may_be_narrowed(each.cgroup.path), *each[:2]))
    if probes or not job.cgroups:
        why = None if probes else "it has not begun"
        return Subject(str(job), job.user, job, probes[:_MOST_PROBES_OF_A_JOB], running, why)
    # A scheduler that is setting a cgroup up, or removing it, would trip over a probe.
    why = None if job.lease and job.lease.origin == "grant" else "it has no process"
    stand_in = Probe(job.cgroups[-1], _only(job.lease.uid if job.lease else _NOBODY))
    return Subject(str(job), job.user, job, [stand_in], (), why)


def of_outsider(facts: Facts) -> Subject | None:
    """Any user who is logged in beside us."""
    me = processes.identify(os.getpid())
    own = _probe_like(facts, me) if me else None
    if own is None or any(job.contains(own.cgroup.path) for job in facts.jobs):
        return None
    user = processes.user_name(_NOBODY)
    return Subject(f"{user}, in no job,", user, Job(), [own._replace(credentials=_only(_NOBODY))])


def _probe_like(facts: Facts, process: ProcessId) -> Probe:
    cgroup = facts.hierarchy.down_to(processes.cgroup_path(process))[-1]
    return Probe(cgroup, processes.credentials(process), placement.v1_devices_cgroup(process))


def _only(uid: int) -> Credentials:
    return Credentials((uid,) * 4, (_NOBODY,) * 4, ())


@dataclass(frozen=True)
class _Verdict:
    cgroup: Cgroup
    outcome: int | None
    rule: Rule | None
    can_open: bool
    reason: str


class Access:
    """Probes what each subject can open, and compares that with what it should."""

    def __init__(self, facts: Facts, subjects: Sequence[Subject]) -> None:
        self._facts = facts
        self._denying_programs = DenyingPrograms(facts)
        probes = [each for s in subjects if not s.not_probed_because for each in s.probes]
        paths = [file.path for file in facts.files]
        answers = probe.run_all(facts.hierarchy, probes, paths, kernel.PROBE_GID)
        self._answers = dict(zip(probes, answers, strict=True))
        self._verdicts = {subject: self._verdicts_on(subject) for subject in subjects}

    def row(self, subject: Subject, holders: Mapping[DeviceFile, Sequence[int]]) -> Row:
        job, cells = subject.job, []
        given = None if job.given is None else {d for gpu in job.given for d in gpu.devices}
        leased = job.lease.devices if job.lease and job.is_live else set()
        for file, verdicts in self._verdicts[subject].items():
            opening = next((each for each in verdicts if each.can_open), None)
            reasons = (each.reason for each in verdicts)
            reason = opening.reason if opening else next(reasons, self._why_not_probed(subject))
            is_given = None if given is None else file.device in given
            facts = (is_given, file.device in leased, opening is not None, reason or "")
            cells.append(Cell(self._facts.files[file], file, *facts, tuple(holders.get(file, ()))))
        is_one = len(subject.processes) == 1 or not job.cgroups
        homes = [each.cgroup for each in subject.probes if is_one] or job.cgroups
        path, lease = homes[0].path if homes else None, job.lease.name if job.lease else None
        why = self._why_not_probed(subject)
        return Row(subject.title, job.name, subject.user, path, lease, cells, why)

    def unchecked(self, subject: Subject) -> list[str]:
        """Says what could not be probed. With no guard there are no maps to fall back on."""
        why = subject.processes and not self._facts.rules and self._why_not_probed(subject)
        return [f"cannot tell what {subject.title} can open: {why}"] if why else []

    def findings(self, subject: Subject, is_asked_about: bool) -> Iterator[Finding]:
        """What audit mode lets through counts only for one that was asked about by name."""
        job, own, too_open = subject.job, subject.job.devices, {}
        for file, verdicts in self._verdicts[subject].items():
            for verdict in verdicts:
                if file.device in own and self._is_wrongly_denied(job, file, verdict):
                    yield self._denial(subject, file, verdict)
                    break
                if file.device not in own and self._is_too_open(job, verdict, is_asked_about):
                    too_open[file.path] = verdict.reason
        if too_open:
            is_native = job.assignment and not self._facts.rules
            lack = f"which {job.scheduler} does not give it" if job.assignment and is_native else ""
            why = f", {lack}" if lack else f" without a lease: {next(iter(too_open.values()))}"
            files = some(sorted(too_open, key=lambda path: "/dev/nvidia" not in path))
            yield Finding("open-without-lease", f"{subject.title} can open {files}{why}")

    def _verdicts_on(self, subject: Subject) -> dict[DeviceFile, list[_Verdict]]:
        facts = self._facts
        found: dict[DeviceFile, list[_Verdict]] = {file: [] for file in facts.files}
        own = subject.job.devices
        for each in subject.probes:
            answer = None if subject.not_probed_because else self._answers[each]
            if not isinstance(answer, dict) and not facts.rules:
                continue
            caller = opener(
                facts.hierarchy, each.cgroup.path, each.credentials.uids[::3], each.in_container
            )
            for file, verdicts in found.items():
                outcome = answer[file.path] if isinstance(answer, dict) else None
                is_fenced = facts.rules and facts.fences(file.device)
                rule = facts.rules.rule(file.device, caller) if facts.rules and is_fenced else None
                can_open, reason = explain(outcome, rule, facts.is_audit)
                if can_open and facts.rules and not is_fenced:
                    reason = "the guard does not fence it yet"
                is_narrowed = file.device in own and may_be_narrowed(each.cgroup.path)
                reason = _NARROWED if reason == FOREIGN_DENIAL and is_narrowed else reason
                verdicts.append(_Verdict(each.cgroup, outcome, rule, can_open, reason))
        return found

    def _why_not_probed(self, subject: Subject) -> str | None:
        if subject.not_probed_because:
            return subject.not_probed_because
        answers = (self._answers[each] for each in subject.probes)
        return next((each for each in answers if isinstance(each, str)), None)

    def _is_wrongly_denied(self, job: Job, file: DeviceFile, verdict: _Verdict) -> bool:
        if verdict.can_open or verdict.reason == _NARROWED or not job.is_live:
            return False
        # The guard's own denials show in the comparison of grants, and only once.
        is_ours = verdict.rule and (verdict.rule.is_the_last or verdict.rule is Rule.NOT_IN_LEASE)
        if is_ours and verdict.reason != FOREIGN_DENIAL:
            return False
        # Few jobs are in the DRM nodes' groups, and a capability's file is made at first use.
        gpu = self._facts.files[file]
        is_needed = file.path == gpu.device and not gpu.mig
        return verdict.outcome == errno.EPERM or is_needed

    def _is_too_open(self, job: Job, verdict: _Verdict, is_asked_about: bool) -> bool:
        if not verdict.can_open:
            return False
        if not self._facts.rules:
            return job.given is not None and job.is_live
        if verdict.rule and verdict.rule.is_exemption:
            return False
        is_audited = verdict.rule and verdict.rule.is_the_last and self._facts.is_audit
        return is_asked_about or not (is_audited or verdict.rule is Rule.WATCHED)

    def _denial(self, subject: Subject, file: DeviceFile, verdict: _Verdict) -> Finding:
        job, reason = subject.job, verdict.reason
        if reason == FOREIGN_DENIAL:
            with contextlib.suppress(NodeError, OSError):
                reason = f"{reason}: {self._denying_programs.name(verdict.cgroup, file)}"
        whose = f"{job.scheduler} gives it" if job.assignment and not job.lease else "it leases"
        whose = whose if subject.title == str(job) else f"is for {job}"
        message = f"{subject.title} cannot open {file.path}, which {whose}: {reason}"
        return Finding("leased-but-denied", message)
