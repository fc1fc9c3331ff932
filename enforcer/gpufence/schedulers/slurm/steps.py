"""A job's cgroup, SCOPE/JOB/step_*/{slurm,user}, and who is who in it."""

import contextlib
import fcntl
import os
import re
from pathlib import PurePosixPath

from ...model import Cgroup, ProcessId
from ...node import processes
from ...node.cgroups import Hierarchy
from ...node.members import freeze_and_kill, kill_all, members, root_program_name

SCOPE = "slurmstepd.scope"
PROGRAMS = ("slurmstepd", "slurmstepd-wlm")  # the second is Debian's

_ANCHOR = "gpufence"
_STEP = re.compile(rf"(.*?/(?:[^/]+_)?{re.escape(SCOPE)}/[^/]+)/step_([^/]+)/(slurm|user)(?:/.*)?")
_TITLE = re.compile(r"slurmstepd\S*: \[(\d+)\.")


def node_in_scope_name(job_path: str) -> str | None:
    """Returns the node's name, which builds for several slurmds on a host put into the scope's."""
    return PurePosixPath(job_path).parent.name.removesuffix(SCOPE).removesuffix("_") or None


def is_job_cgroup(path: str) -> bool:
    return PurePosixPath(path).parent.name.endswith(SCOPE)


def may_be_narrowed(cgroup_path: str) -> bool:
    """Whether it is a step from srun, which ConstrainDevices limits to its own GPUs."""
    step = _STEP.fullmatch(cgroup_path)
    return step is not None and step[2][0].isdecimal()


def is_slurmstepd(process: ProcessId) -> bool:
    return root_program_name(process) in PROGRAMS


def slurmstepds(hierarchy: Hierarchy, job: Cgroup) -> list[ProcessId]:
    homes = (each for each in hierarchy.descendants(job.path, 2) if each.path.endswith("/slurm"))
    found = [p for home in homes for p in members(hierarchy, home) if is_slurmstepd(p)]
    return found if hierarchy.exists(job) else []


def is_in_prolog(hierarchy: Hierarchy, job: Cgroup) -> bool:
    """Whether a job has processes, and all of them are still Slurm's own."""
    present = members(hierarchy, job)
    return bool(present) and all(map(is_slurms_own, present))


def has_begun(hierarchy: Hierarchy, job: Cgroup) -> bool:
    return bool(_steps(hierarchy, job))


def _steps(hierarchy: Hierarchy, job: Cgroup) -> set[str]:
    return {PurePosixPath(each.path).name for each in hierarchy.descendants(job.path, 1)} - {
        _ANCHOR
    }


def anchor(hierarchy: Hierarchy, job: Cgroup) -> None:
    """Keeps a job's cgroup, and so its lease, between steps.

    Slurm removes the cgroup with the last step in it, unless PrologFlags=Contain has given the job
    an extern step. An empty child cgroup has the same effect, even while the daemon is down.
    """
    if "step_extern" not in _steps(hierarchy, job):
        with contextlib.suppress(FileExistsError):
            hierarchy.create(f"{job.path}/{_ANCHOR}")


def job_above(cgroup_path: str) -> str | None:
    """The cgroup of the job that has a task in this one."""
    step = _STEP.fullmatch(cgroup_path)
    return step[1] if step and step[3] == "user" else None


def running_jobs() -> dict[str, str]:
    """Maps each job's cgroup to its id, which from 26.05 on the path does not tell."""
    found = {}
    for process in filter(is_slurmstepd, processes.everyone()):
        with contextlib.suppress(ProcessLookupError):
            step = _STEP.fullmatch(processes.cgroup_path(process))
            title = _TITLE.match(" ".join(processes.command_line(process)))
            if step and title:
                found[step[1]] = title[1]
    return found


def is_slurms_own(process: ProcessId) -> bool:
    """slurmstepd, the scripts that it runs as root, and the sleep that holds its extern step."""
    try:
        step = _STEP.fullmatch(processes.cgroup_path(process))
        if not step or processes.credentials(process).uids[0] != 0:
            return False
    except ProcessLookupError:
        return False
    if step[3] == "slurm" or is_slurmstepd(process):  # a task is one until it becomes the user
        return True
    parent = next(processes.ancestors(process), None)
    is_sleep = root_program_name(process) in ("sleep", "coreutils")
    return step[2] == "extern" and is_sleep and parent is not None and is_slurmstepd(parent)


def remove_if_empty(hierarchy: Hierarchy, job: Cgroup) -> bool:
    """False if it is to be tried again: a slurmstepd locks the scope while it removes its own."""
    if not hierarchy.exists(job):
        return True
    scope = os.open(hierarchy.directory(job.path).parent, os.O_DIRECTORY)
    try:
        fcntl.flock(scope, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not hierarchy.is_populated(job):
            hierarchy.remove(job)
        return True
    except BlockingIOError:
        return False
    finally:
        os.close(scope)


def kill_job(hierarchy: Hierarchy, job: Cgroup) -> list[ProcessId]:
    doomed = []
    for part in hierarchy.descendants(job.path, 2) if hierarchy.exists(job) else ():
        if (step := _STEP.fullmatch(part.path)) and step[1] == job.path:
            spared = {process.pid for process in _slurms_own(members(hierarchy, part))}
            if step[3] == "user" and not spared:
                doomed += kill_all(hierarchy, part)
            elif step[3] == "user" or hierarchy.pids(part) - spared:
                # A user's TaskEpilog can leave a process beside slurmstepd.
                doomed += freeze_and_kill(hierarchy, part, _slurms_own)
    return doomed


def _slurms_own(present: list[ProcessId]) -> list[ProcessId]:
    return list(filter(is_slurms_own, present))
