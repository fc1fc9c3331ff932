"""Who holds each GPU, by the scan and by NVML's lists, and with what right."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ..fence.rules import Rule
from ..findings import Finding, note, some
from ..gpu import DeviceFile, Gpu
from ..model import Holder, ProcessId
from ..node import containers, processes
from ..node.nvml import Process
from .facts import Facts
from .hardware import cards
from .jobs import Job
from .report import Occupant


@dataclass
class Use:
    """One process's use of GPUs."""

    holder: Holder
    job: Job | None
    files: list[DeviceFile]
    listed: dict[Gpu, bool] = field(default_factory=dict)  # by NVML: whether it computes there


def uses(facts: Facts) -> list[Use]:
    found: dict[ProcessId, Use] = {}

    def add(holder: Holder) -> Use:
        files = [file for file in facts.files if file.device in holder.devices]
        use = Use(holder, facts.job_of(holder.process, holder.cgroup), files)
        return found.setdefault(holder.process, use)

    for holder in facts.holders:
        if holder.devices:
            add(holder)
    for parent, card in cards(facts.survey, facts.gpus):
        for listed in card.processes:
            gpu = next((each for each in facts.gpus if _is_instance(each, parent, listed)), parent)
            process = processes.identify(listed.pid)  # NVML goes on listing some that are dead
            with contextlib.suppress(OSError):
                if process:
                    use = found.get(process) or add(_without_files(process))
                    use.listed[gpu] = use.listed.get(gpu) or listed.computes
    return sorted(found.values(), key=lambda use: use.holder.process)


def _is_instance(gpu: Gpu, parent: Gpu, listed: Process) -> bool:
    return gpu.mig is not None and gpu.mig[1:] == (listed.gi, listed.ci) and gpu.overlaps(parent)


def _without_files(process: ProcessId) -> Holder:
    uids, path = processes.credentials(process).uids, processes.cgroup_path(process)
    command, user = processes.command_name(process), processes.user_name(uids[0])
    holder = Holder(process, command, (uids[0], uids[3]), path, (), user=user)
    return replace(holder, in_container=containers.is_inside(process, path))


def judge(facts: Facts, use: Use) -> tuple[Occupant, list[Finding]]:
    holder, job = use.holder, use.job
    own = job.devices if job else set()
    beyond = [file for file in use.files if file.device not in own]
    opened = list(dict.fromkeys(facts.files[file] for file in beyond if not file.is_display))
    listed = [gpu for gpu in use.listed if not (job and any(map(gpu.overlaps, job.gpus)))]
    held = tuple(dict.fromkeys([*(facts.files[file] for file in use.files), *use.listed]))
    who = f"pid {holder.process.pid} ({holder.command})"
    where = f"of {job}" if job else f"of {holder.user}, in cgroup {holder.cgroup}"

    def verdict(right: str, *found: Finding) -> tuple[Occupant, list[Finding]]:
        return Occupant(holder, job.name if job else None, held, right), list(found)

    if not beyond and not listed:
        return verdict("lease" if job and job.lease else "scheduler")
    gpus = _with_lessees(facts, opened or listed or [facts.files[beyond[0]]])
    is_staff = facts.is_a_schedulers(holder.process)
    if (rule := facts.exemption(holder)) and (is_staff or not (job and job.lease)):
        message = f"{who} {where}, holds {gpus}: {rule.value}"
        if any(use.listed[gpu] for gpu in listed):
            return verdict("exempt", Finding("exempt-holder", f"{message}, and computing there"))
        if (opened or listed) and holder.in_container and rule is Rule.EXEMPT_USER:
            return verdict("exempt", Finding("exempt-holder", f"{message}, and in a container"))
        return verdict("exempt", note("exempt-holder", message))
    if not opened and not listed:
        return verdict("none", note("display", f"{who} {where}, holds {beyond[0].path}"))
    if job and not job.lease and (job.given is None or not job.is_live) and not facts.rules:
        return verdict("scheduler")  # nothing says which GPUs were its own
    if (
        job
        and job.gpus
        and not listed
        and _can_open_all(facts, job)
        and _nvml_is_content(facts, opened)
    ):
        message = f"{who} {where} has {gpus} open, as CUDA does"
        message += "; it does not work there" if facts.asked_nvml else "; --job asks NVML for more"
        return verdict("watched", note("open-not-used", message))
    message = (
        f"{who} {where}, holds {gpus} without a lease{holder.where}"
        f"{', and will not die' * holder.dying}"
        if opened and not listed
        else f"NVML lists {who} on {_with_lessees(facts, listed)}, without a lease; it is {where}"
    )
    return verdict("none", Finding("holder-without-lease", message))


def unseen(facts: Facts) -> Iterator[Finding]:
    if opaque := [each for each in facts.holders if each.opaque and not each.dying]:
        names = some([f"pid {each.process.pid} ({each.command})" for each in opaque])
        yield note("unreadable-process", f"the scan for holders could not see all of {names}")


def _with_lessees(facts: Facts, gpus: list[Gpu]) -> str:
    def name(gpu: Gpu) -> str:
        jobs = [str(j) for j in facts.jobs if j.is_live and any(map(gpu.overlaps, j.gpus))]
        return f"{gpu} of {some(jobs, 2)}" if jobs else str(gpu)

    return some(list(map(name, gpus)))


def _can_open_all(facts: Facts, job: Job) -> bool:
    return not facts.rules or (not job.lease.enforced if job.lease else facts.is_audit)


def _nvml_is_content(facts: Facts, gpus: list[Gpu]) -> bool:
    seen = [gpu for gpu, _ in cards(facts.survey, facts.gpus)]
    return not facts.asked_nvml or all(any(map(gpu.overlaps, seen)) for gpu in gpus)
