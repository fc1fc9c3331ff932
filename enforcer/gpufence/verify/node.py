"""`verify` for root: of the node, of one job, or of one process."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from .. import client, protocol
from ..errors import GpufenceError, NodeError
from ..findings import Finding, note, some
from ..gpu import DeviceFile, Gpu
from ..node import processes
from . import access, asked, hardware, holders, jobs, leases, near_misses, read_gpus
from .access import Access, Subject
from .facts import Facts
from .holders import Use
from .jobs import Job
from .report import Report

_SECOND_LOOK_SECONDS = 2
_LASTING = ("no-guard", "wrong-device-file", "denied-outside-job", "refused")


def verify_node() -> Report:
    return _twice(_look_at_node)


def verify_job(name: str) -> Report:
    return _twice(lambda: _look_at_job(name))


def verify_process(pid: int) -> Report:
    process = processes.identify(pid)
    if process is None:
        raise NodeError(f"there is no process {pid}")
    facts = Facts(with_nvml=False)
    subject = access.of_process(facts, process)
    own = [use for use in holders.uses(facts) if use.holder.process == process]
    # The kernel's answer stands without the scheduler's.
    report = Report([note("unchecked", each) for each in facts.unchecked])
    return _fill(report, facts, [subject], own)


def _twice(look: Callable[[], Report]) -> Report:
    """A job that starts or ends between two of the reads looks like a fault, but only once."""
    first = look()
    if all(each.kind in _LASTING for each in first.findings):
        return first
    time.sleep(_SECOND_LOOK_SECONDS)
    second = look()
    seen = set(map(_gist, first.findings))
    second.found = [each for each in second.found if each.is_note or _gist(each) in seen]
    return second


def _gist(finding: Finding) -> tuple[str, str]:
    """A job that forks gives one fault another pid."""
    return finding.kind, re.sub(r"pid \d+", "", finding.message)


def _look_at_node() -> Report:
    facts = Facts(with_nvml=True)
    subjects = [access.of_job(facts, job) for job in facts.jobs]
    subjects += filter(None, [access.of_outsider(facts)])
    report = Report(unchecked=facts.unchecked, is_of_node=True, bookings=facts.bookings)
    _fill(report, facts, subjects, holders.uses(facts))
    report.found += leases.stray_grants(facts, facts.rules) if facts.rules else ()
    report.found += (finding for finding, _, _ in jobs.given_twice(facts.jobs))
    report.found += facts.scheduler_findings
    report.found += hardware.wrong_files(facts.gpus)
    report.found += hardware.left_out_by_nvml(facts.survey, read_gpus(facts.survey))
    report.found += hardware.notes(facts.survey, facts.gpus)
    report.found += hardware.memory_in_use(facts.survey, facts.gpus, facts.jobs)
    report.found += (*holders.unseen(facts), *_of_daemon())
    return report


def _look_at_job(name: str) -> Report:
    facts = Facts(with_nvml=True)
    waiting, refused = asked.waiting_and_refused()
    running: list[asked.Candidate[Job | protocol.Reply]]
    running = [(each.name, each.known_as, each) for each in facts.jobs]
    job = asked.one_of(name, [*((each["name"], each, each) for each in waiting), *running])
    job = job or asked.one_of(name, [(each["name"], each, each) for each in reversed(refused)])
    if isinstance(job, dict):
        return asked.without_lease(job)
    if job is None:
        names = some([each.name for each in facts.jobs if each.name]) or "none"
        known = "; ".join([f"; it has {names}", *facts.unchecked])
        raise NodeError(f"there is no job {name!r} on this node{known}")
    marks = {device for gpu in job.gpus for device in gpu.marks}

    def concerns(use: Use) -> bool:
        is_listed = any(gpu.overlaps(own) for gpu in use.listed for own in job.gpus)
        return use.job is job or is_listed or not marks.isdisjoint(use.holder.devices)

    report = Report(unchecked=facts.unchecked)
    uses = list(filter(concerns, holders.uses(facts)))
    _fill(report, facts, [access.of_job(facts, job)], uses)
    report.found += (finding for finding, *both in jobs.given_twice(facts.jobs) if job in both)
    report.found += near_misses.find(job.lease.name) if job.lease else ()
    return report


def _fill(report: Report, facts: Facts, subjects: Sequence[Subject], uses: Sequence[Use]) -> Report:
    report.schedulers = facts.schedulers
    report.found += leases.of_guard(facts)
    kernel = Access(facts, subjects)
    for subject in subjects:
        job = subject.job
        own = [use for use in uses if use.job is job or not (use.job or job.name)]
        row = kernel.row(subject, _pids_by_file(own) if subject.processes else {})
        report.rows.append(replace(row, known_as=job.known_as))
        report.unchecked += kernel.unchecked(subject)
        report.found += kernel.findings(subject, is_asked_about=not report.is_of_node)
        report.found += leases.of_job(facts, facts.rules, job) if facts.rules else ()
        if subject.title == str(job):
            held = [gpu for gpu in job.gpus if any(_works_on(use, gpu) for use in own)]
            report.found += (*leases.idle(job, held), *leases.far_cpus(job, subject.processes))
    for use in uses:
        occupant, found = holders.judge(facts, use)
        report.occupants.append(occupant)
        report.found += found
    return report


def _works_on(use: Use, gpu: Gpu) -> bool:
    return use.holder.holds(gpu) or any(map(gpu.overlaps, use.listed))


def _pids_by_file(uses: Sequence[Use]) -> dict[DeviceFile, list[int]]:
    pids = defaultdict(list)
    for use in uses:
        for file in use.files:
            pids[file].append(use.holder.process.pid)
    return pids


def _of_daemon() -> Iterator[Finding]:
    try:
        yield from map(asked.waits, client.ask(protocol.Status(), client.CHECK_SECONDS)["waiting"])
    except GpufenceError as error:
        yield note("no-daemon", str(error))
