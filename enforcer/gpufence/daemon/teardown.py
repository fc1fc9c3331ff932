"""Ends the processes of a lease whose grants are gone. An open descriptor survives revoking."""

import asyncio
import logging

from ..model import Cgroup, Lease, ProcessId
from ..node import processes
from ..node.cgroups import Hierarchy
from ..node.members import find_daemon, kill_all, members
from ..schedulers import Scheduler
from .events import exit_of

log = logging.getLogger(__name__)


def kill(hierarchy: Hierarchy, lease: Lease, scheduler: Scheduler | None) -> list[ProcessId]:
    """Call it once for a lease: later, its cgroups can be the next job's. Returns who must die."""
    doomed = []
    for cgroup in lease.cgroups:
        present = members(hierarchy, cgroup)
        if daemon := find_daemon(present):
            log.error("not killing %s: its cgroup %s now holds %s", lease, cgroup.path, daemon)
            doomed += present  # they may hold its GPUs, so it stays out of use
            continue
        own = _without_later_jobs(present, lease, scheduler)
        if own == present:
            kill_all(hierarchy, cgroup)
            own = _without_later_jobs(members(hierarchy, cgroup), lease, scheduler)
        else:
            for process in own:
                processes.kill(process)
        doomed += own
    return doomed


async def until_gone(hierarchy: Hierarchy, lease: Lease) -> None:
    for process in lease.killed or ():
        await exit_of(process)
    pause = 0.001
    while any(_has_unlisted_tasks(hierarchy, cgroup) for cgroup in lease.cgroups):
        await asyncio.sleep(pause)
        pause = min(2 * pause, 1)


def name_holders(lease: Lease) -> str:
    alive = [process for process in lease.killed or () if processes.is_alive(process)]
    if not alive:
        return f"a process of {lease} is stuck in its exit"
    more = f" and {len(alive) - 1} more" if len(alive) > 1 else ""
    return f"{processes.describe(alive[0])}{more} of {lease} will not die"


def _without_later_jobs(
    present: list[ProcessId], lease: Lease, scheduler: Scheduler | None
) -> list[ProcessId]:
    """HTCondor puts the next job into a cgroup that it could not remove."""
    if scheduler is None:
        return present
    later = {scheduler.owner_of(process) for process in present} - {lease.owner}
    arrivals = [owner.started for owner in later if owner is not None]
    return [process for process in present if not arrivals or process.started < min(arrivals)]


def _has_unlisted_tasks(hierarchy: Hierarchy, cgroup: Cgroup) -> bool:
    """An exiting task can leave cgroup.procs before the driver has closed its descriptors."""
    return hierarchy.is_populated(cgroup) and not hierarchy.pids(cgroup)
