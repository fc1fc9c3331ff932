"""What the startd says of the jobs that run here, for `verify`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from ...errors import RefusedError
from ...model import Cgroup, Gpu, Lease, ProcessId
from ...node import processes
from ..api import Assignment
from . import NAME, starters
from .jobs import HtcondorJobs


async def read_assignments(jobs: HtcondorJobs, gpus: Sequence[Gpu]) -> list[Assignment]:
    strays: dict[Lease, list[ProcessId]] = {}
    for starter, children in starters.running_starters().items():
        with contextlib.suppress(RefusedError, ProcessLookupError):
            if children and jobs.startd_of(starter):
                slot = starters.slot_name(processes.command_line(starter))
                uid = processes.credentials(children[0]).uids[0]
                homes = {child: _cgroup_of(jobs, child) for child in children}
                cgroups = tuple(dict.fromkeys(filter(None, homes.values())))
                job = Lease(slot, NAME, uid, "", (), cgroups, owner=starter, slot=slot)
                strays[job] = [child for child, cgroup in homes.items() if not cgroup]
    states = await jobs.states(list(strays), gpus)
    found = []
    for job in strays:
        state = states.get(job.identity)
        assignment = replace(
            (state and state.assignment) or Assignment(job.name, is_readable=False),
            user=processes.user_name(job.uid),
            is_leaving=not (state and state.is_running),
            owner=job.owner,
            cgroups=job.cgroups,
            strays=tuple(strays[job]),
        )
        found.append(assignment)
    return found


def _cgroup_of(jobs: HtcondorJobs, process: ProcessId) -> Cgroup | None:
    with contextlib.suppress(RefusedError, OSError):
        return jobs.job_of(process).cgroup
    return None
