"""The processes of a cgroup: who they are, and how to kill them and nobody else."""

import os
from collections.abc import Callable, Collection, Iterable

from ..model import Cgroup, ProcessId
from . import freezer, processes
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
_MOST_LISTINGS = 16

Spare = Callable[[list[ProcessId]], Collection[ProcessId]]


def members(hierarchy: Hierarchy, cgroup: Cgroup) -> list[ProcessId]:
    """It can miss a process that keeps forking and exiting, so an empty list proves nothing."""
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


def find_stranger(
    hierarchy: Hierarchy, cgroup: Cgroup, belongs: Callable[[ProcessId], bool]
) -> str | None:
    """Names a process that does not belong, and is not dying, if there is one."""
    seen: set[int] = set()
    for _ in range(_MOST_LISTINGS):
        if not (fresh := hierarchy.pids(cgroup) - seen):
            return None
        for process in filter(None, map(processes.identify, sorted(fresh))):
            if not belongs(process) and not processes.is_dying(process):
                return processes.describe(process)
        seen |= fresh
    return "a process that keeps forking"


def kill_all(hierarchy: Hierarchy, cgroup: Cgroup) -> list[ProcessId]:
    """Returns those that have yet to die."""
    if hierarchy.write(cgroup, "cgroup.kill", "1"):
        doomed = members(hierarchy, cgroup)
        # Before Linux 6.14, a fork that was under way can slip through.
        if all(map(processes.is_dying, doomed)):
            return doomed
    return freeze_and_kill(hierarchy, cgroup)


def freeze_and_kill(
    hierarchy: Hierarchy, cgroup: Cgroup, spare: Spare = lambda _: ()
) -> list[ProcessId]:
    """Also for kernels before 5.14. Frozen processes cannot fork, but SIGKILL still ends them."""
    if not hierarchy.is_populated(cgroup):  # a listing misses a process that keeps moving
        return []
    signalled: set[ProcessId] = set()
    with freezer.frozen(hierarchy, cgroup):
        while fresh := set(now := members(hierarchy, cgroup)).difference(spare(now), signalled):
            for process in fresh:
                processes.kill(process)
            signalled |= fresh
    return sorted(filter(processes.is_alive, signalled))
