"""The processes of a cgroup: who they are, and how to kill them and nobody else."""

import os
from collections.abc import Callable, Collection, Iterable

from ..model import Cgroup, ProcessId
from . import freezer, processes
from .cgroups import Hierarchy

_MOST_LISTINGS = 16

Spare = Callable[[list[ProcessId]], Collection[ProcessId]]


def members(hierarchy: Hierarchy, cgroup: Cgroup) -> list[ProcessId]:
    """Lists a cgroup's processes. It can miss one that keeps forking and exiting."""
    found = [processes.identify(pid) for pid in sorted(hierarchy.pids(cgroup))]
    # A pid may have been reused between the listing and the look at its start time.
    still_listed = hierarchy.pids(cgroup) if found else set()
    return [process for process in found if process and process.pid in still_listed]


def find_daemon(candidates: Iterable[ProcessId], programs: Collection[str]) -> str | None:
    """Names the first process that is init, gpufence, or root's and one of these programs."""
    for process in candidates:
        if process.pid == os.getpid():
            return f"gpufence itself (pid {process.pid})"
        if process.pid == 1:
            return "init (pid 1)"
        if (name := root_program_name(process)) in programs:
            return f"{name} (pid {process.pid})"
    return None


def root_program_name(process: ProcessId) -> str | None:
    program = processes.root_program(process)
    return program.name if program else None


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
    """Kills every process in a cgroup. Returns those that have yet to die."""
    if hierarchy.write(cgroup, "cgroup.kill", "1"):
        doomed = members(hierarchy, cgroup)
        # Before Linux 6.14, a fork that was under way can slip through.
        if all(map(processes.is_dying, doomed)):
            return doomed
    return freeze_and_kill(hierarchy, cgroup)


def freeze_and_kill(
    hierarchy: Hierarchy, cgroup: Cgroup, spare: Spare = lambda _: ()
) -> list[ProcessId]:
    """Kills all but the spared processes, frozen so that none can fork. It needs no cgroup.kill."""
    if not hierarchy.is_populated(cgroup):  # a listing misses a process that keeps moving
        return []
    signalled: set[ProcessId] = set()
    with freezer.frozen(hierarchy, cgroup):
        while fresh := set(now := members(hierarchy, cgroup)).difference(spare(now), signalled):
            for process in fresh:
                processes.kill(process)
            signalled |= fresh
    return sorted(filter(processes.is_alive, signalled))
