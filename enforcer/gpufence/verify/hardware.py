"""What the device files and NVML say, beside the leases."""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence

from ..fence import Rules
from ..gpu import DeviceFile, Gpu
from ..ledger import Ledger
from ..model import ProcessId
from ..node import processes
from ..node.cgroups import Hierarchy, lineage
from ..node.nvml import Card, Process, Survey
from . import Finding

_MIB = 1 << 20
_IDLE_BYTES = 256 * _MIB  # page tables for MIG, and a console, use some


def wrong_files(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Such a file outlives a driver reload, or comes from a tool that took the wrong major."""
    for file in dict.fromkeys(file for gpu in gpus for file in gpu.files):
        if (status := _status(file)) is None:
            continue
        found = f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
        if not stat.S_ISCHR(status.st_mode) or found != f"{file.major}:{file.minor}":
            what = f"device {found}" if stat.S_ISCHR(status.st_mode) else "no device"
            message = f"{file.path} is {what}, and the driver's is {file.major}:{file.minor}"
            yield Finding("wrong-device-file", f"{message}: delete the file")


def users_without_a_lease(
    survey: Survey, gpus: Sequence[Gpu], ledger: Ledger, rules: Rules | None
) -> Iterator[Finding]:
    """By NVML's lists of compute, graphics and MPS processes."""
    for gpu, card in _cards(survey, gpus) if rules else ():
        for listed in card.processes:
            used = next((each for each in gpus if _is_instance(each, gpu, listed)), gpu)
            process = processes.identify(listed.pid)  # NVML goes on listing some that are dead
            with contextlib.suppress(ProcessLookupError):
                if process and rules and not _may_use(process, used, ledger, rules):
                    message = f"NVML lists {processes.describe(process)} on {used}, with no lease"
                    yield Finding("holder-without-lease", message)


def notes(survey: Survey, gpus: Sequence[Gpu], ledger: Ledger) -> Iterator[Finding]:
    yield from (Finding("nvml", failure) for failure in survey.failures)
    for gpu in gpus:
        if gpu.problem:
            yield Finding("unusable-gpu", f"{gpu} cannot be leased: {gpu.problem}")
        status = _status(gpu.files[0]) if gpu.files and not (gpu.mig or gpu.amd) else None
        if status and ~status.st_mode & (stat.S_IROTH | stat.S_IWOTH):
            mode = stat.filemode(status.st_mode)
            yield Finding(
                "file-mode", f"{gpu.device} has mode {mode}, which a lease does not change"
            )
    for gpu, card in _cards(survey, gpus):
        is_free = not any(lease.holds(gpu) for lease in ledger)
        if is_free and card.used_bytes and card.used_bytes > _IDLE_BYTES:
            pids = ", ".join(str(each.pid) for each in card.processes)
            by = f"NVML lists pid {pids}" if pids else "NVML lists no process"
            message = f"{gpu} is free, and has {card.used_bytes // _MIB} MiB in use; {by}"
            yield Finding("memory-in-use", message)


def _cards(survey: Survey, gpus: Sequence[Gpu]) -> Iterator[tuple[Gpu, Card]]:
    for gpu in gpus:
        if not gpu.mig and (card := survey.card(gpu.address, gpu.uuid, gpu.minor)):
            yield gpu, card


def _is_instance(gpu: Gpu, parent: Gpu, listed: Process) -> bool:
    return gpu.mig is not None and gpu.mig[1:] == listed[1:] and gpu.overlaps(parent)


def _may_use(process: ProcessId, gpu: Gpu, ledger: Ledger, rules: Rules) -> bool:
    path = processes.cgroup_path(process)
    if own := [lease for lease in ledger if lease.covers(path)]:
        return any(lease.holds(gpu) or not lease.enforced for lease in own)
    hierarchy = Hierarchy.find()
    above = {hierarchy.look_up(each).id for each in lineage(path)}
    uids = processes.credentials(process).uids
    return bool(above & rules.exemptions.cgroup_ids) or {uids[0], uids[3]} <= rules.exemptions.uids


def _status(file: DeviceFile) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        return os.stat(file.path)
    return None
