"""Finds a job's starter, slot and cgroup from the node's processes."""

import contextlib
import itertools
import re
from collections.abc import Callable, Sequence

import gpufence_hooks

from ...errors import RefusedError
from ...model import ProcessId
from ...node import processes
from ...node.cgroups import lineage


def starter_above(process: ProcessId) -> ProcessId | None:
    """A pilot job runs a startd and starters of its own, but never as root."""
    for child, parent in itertools.pairwise(processes.ancestors(process)):
        if _runs(child, "condor_starter") and is_startd(parent):
            return child
    return None


def is_startd(process: ProcessId) -> bool:
    return _runs(process, "condor_startd")


def running_starters() -> dict[ProcessId, list[ProcessId]]:
    """Each with its job's processes. One whose job waits in the wrapper is left out."""
    everyone = list(processes.everyone())
    jobs: dict[ProcessId, list[ProcessId]] = {
        process: [] for process in everyone if _runs(process, "condor_starter")
    }
    for process in everyone:
        parent = next(processes.ancestors(process), None)
        program = processes.program(process) if parent in jobs else None
        if parent and program and program.name == gpufence_hooks.HTCONDOR_WRAPPER:
            del jobs[parent]
        elif parent and program and program.name != "condor_starter":
            jobs[parent].append(process)
    return jobs


def is_before_its_job(process: ProcessId) -> bool:
    """A starter's child becomes the wrapper, and that waits until the last lease is killed."""
    program = processes.program(process)
    return program is None or program.name in ("condor_starter", gpufence_hooks.HTCONDOR_WRAPPER)


def has_successor(starter: ProcessId, startd: ProcessId, slot: str) -> bool:
    for sibling in processes.children(startd):
        if sibling.started > starter.started and _runs(sibling, "condor_starter"):
            with contextlib.suppress(RefusedError, ProcessLookupError):
                if slot_name(processes.command_line(sibling)) == slot:
                    return True
    return False


def slot_name(command_line: Sequence[str]) -> str:
    # With STARTER_LOG_NAME_APPEND, -a may be a job id or absent, and -slot-name is added.
    for option in ("-slot-name", "-a"):
        for word, value in itertools.pairwise(command_line):
            if word == option and re.fullmatch(r"[\w.-]+", value, re.ASCII):
                return value
    raise RefusedError(f"the starter's command line names no slot: {' '.join(command_line)}")


def job_cgroup(path: str, slot: str, owner_of: Callable[[str], int]) -> str:
    """The cgroup that the starter made for the job, among a path's ancestors.

    Before 24.8.1 it is condor_<execute>_<slot@host>. Since then it is <the like>.slice, in
    which the job can move freely, and condor_ssh_to_job has <the like>/sshd.slice beside it.
    The search runs from the root and stops at the first cgroup that a user owns, because below
    that one a job chooses the names.
    """
    named_for_slot = re.compile(rf"_{re.escape(slot)}@[^/]+$")
    for candidate in lineage(path):
        if named_for_slot.search(candidate):
            ssh = f"{candidate}/sshd.slice"
            return ssh if owner_of(candidate) == 0 and ssh in lineage(path) else candidate
        if owner_of(candidate) != 0:
            break
    raise RefusedError(
        f"the caller is in cgroup {path}, which HTCondor did not make for the job in {slot}; "
        "jobs need a cgroup v2 of their own, so BASE_CGROUP must not be empty"
    )


def _runs(process: ProcessId, program: str) -> bool:
    executable = processes.root_program(process)
    return executable is not None and executable.name == program
