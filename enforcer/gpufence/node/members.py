"""The processes of a cgroup: who they are, and how to kill them and nobody else."""

import os
from collections.abc import Collection, Iterable

from ..model import Cgroup, ProcessId
from . import processes
from .cgroups import Hierarchy

_DAEMONS = (
    "condor_master",
    "condor_startd",
    "condor_starter",
    "condor_schedd",
    "slurmd",
    "slurmctld",
    "slurmstepd",
)


def members(hierarchy: Hierarchy, cgroup: Cgroup) -> list[ProcessId]:
    found = [processes.identify(pid) for pid in sorted(hierarchy.pids(cgroup))]
    # A pid may have been reused between the listing and the look at its start time.
    still_listed = hierarchy.pids(cgroup) if found else set()
    return [process for process in found if process and process.pid in still_listed]


def find_daemon(candidates: Iterable[ProcessId]) -> str | None:
    """Names a process that the node cannot do without, if there is one among these."""
    for process in candidates:
        if process.pid == os.getpid():
            return f"gpufence itself (pid {process.pid})"
        if process.pid == 1:
            return "init (pid 1)"
        if (name := root_program_name(process)) in _DAEMONS:
            return f"{name} (pid {process.pid})"
    return None


def root_program_name(process: ProcessId) -> str | None:
    program = processes.root_program(process)
    return program.name.removesuffix("-wlm") if program else None  # as Debian names Slurm's


def kill_all(
    hierarchy: Hierarchy, cgroup: Cgroup, but: Collection[ProcessId] = ()
) -> list[ProcessId]:
    """Returns those that have yet to die."""
    if but or not hierarchy.write(cgroup, "cgroup.kill", "1"):
        freeze_and_kill(hierarchy, cgroup, but)
    return [process for process in members(hierarchy, cgroup) if process not in but]


def freeze_and_kill(hierarchy: Hierarchy, cgroup: Cgroup, but: Collection[ProcessId] = ()) -> None:
    """Also for kernels before 5.14. Frozen processes cannot fork, but SIGKILL still ends them."""
    hierarchy.write(cgroup, "cgroup.freeze", "1")
    try:
        signalled = set(but)
        while fresh := set(members(hierarchy, cgroup)) - signalled:
            for process in fresh:
                processes.kill(process)
            signalled |= fresh
    finally:
        hierarchy.write(cgroup, "cgroup.freeze", "0")
