"""Finds a job's starter, slot and cgroup from the node's processes."""

import contextlib
import itertools
import os
import re
import signal
from collections.abc import Callable, Sequence

from ...errors import RefusedError
from ...model import ProcessId
from ...node import processes
from ...node.cgroups import lineage
from . import DOCKER_WRAPPER_FILE, WRAPPER_FILE

_WRAPPERS = (WRAPPER_FILE, DOCKER_WRAPPER_FILE)


def starter_above(process: ProcessId) -> ProcessId | None:
    """Finds a process's starter. A pilot job has starters of its own, but they are not root's."""
    for child, parent in itertools.pairwise(processes.ancestors(process)):
        if _runs(child, "condor_starter") and is_startd(parent):
            return child
    return None


def that_runs_client(process: ProcessId) -> ProcessId:
    """Returns the starter whose Docker client a process is, or raises RefusedError."""
    starter = starter_above(process)
    if not (starter and is_client(process, starter)):
        raise RefusedError(f"pid {process.pid} is not the Docker client of an HTCondor starter")
    return starter


def is_client(process: ProcessId, starter: ProcessId) -> bool:
    """Whether a starter runs this child for itself. A job's code has the job's uid."""
    return (
        next(processes.ancestors(process), None) == starter
        and processes.cgroup_path(process) == processes.cgroup_path(starter)
        and processes.credentials(process).uids[0] != job_uid(starter)
    )


def is_startd(process: ProcessId) -> bool:
    return _runs(process, "condor_startd")


def running_startds() -> list[ProcessId]:
    return list(filter(is_startd, processes.everyone()))


def running_starters() -> dict[ProcessId, list[ProcessId]]:
    """Maps each starter to its children, leaving out those whose job waits in the wrapper."""
    everyone = list(processes.everyone())
    jobs: dict[ProcessId, list[ProcessId]] = {
        process: [] for process in everyone if _runs(process, "condor_starter")
    }
    for process in everyone:
        parent = next(processes.ancestors(process), None)
        program = processes.program(process) if parent in jobs else None
        if parent and program and program.name in _WRAPPERS:
            del jobs[parent]
        elif parent and program and program.name != "condor_starter":
            jobs[parent].append(process)
    return jobs


def is_before_its_job(process: ProcessId) -> bool:
    """Whether a starter's child is still its copy or the wrapper, and not yet the job."""
    program = processes.program(process)
    return program is None or program.name in ("condor_starter", *_WRAPPERS)


def has_successor(starter: ProcessId, startd: ProcessId, slot: str) -> bool:
    others = of_startd(startd).items()
    return any(each.started > starter.started and its_slot == slot for each, its_slot in others)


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
    for candidate in lineage(path):
        if is_named_for(candidate, slot):
            ssh = f"{candidate}/sshd.slice"
            return ssh if owner_of(candidate) == 0 and ssh in lineage(path) else candidate
        if owner_of(candidate) != 0:
            break
    raise RefusedError(
        f"the caller is in cgroup {path}, which HTCondor did not make for the job in {slot}; "
        "jobs need a cgroup v2 of their own, so BASE_CGROUP must not be empty"
    )


def is_named_for(cgroup_path: str, slot: str) -> bool:
    return bool(re.search(rf"_{re.escape(slot)}@[^/]+$", cgroup_path))


def job_uid(starter: ProcessId) -> int:
    """Finds the user of a job with no process yet: its starter works in their directory."""
    return os.stat(f"/proc/{starter.pid}/cwd").st_uid


def send_job_back(starter: ProcessId) -> None:
    """Has a starter evict its job at once, by the signal that the startd uses for that.

    condor_vacate needs a right in the pool, and finds a new slot only once the collector has it.
    """
    processes.kill(starter, signal.SIGQUIT)


def of_startd(startd: ProcessId) -> dict[ProcessId, str]:
    """Maps a startd's starters to their slots, oldest first."""
    found = {}
    for child in sorted(processes.children(startd), key=lambda each: each.started):
        with contextlib.suppress(RefusedError, ProcessLookupError):
            if _runs(child, "condor_starter"):
                found[child] = slot_name(processes.command_line(child))
    return found


def _runs(process: ProcessId, program: str) -> bool:
    executable = processes.root_program(process)
    return executable is not None and executable.name == program
