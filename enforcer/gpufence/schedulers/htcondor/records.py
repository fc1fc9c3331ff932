"""What the startd says of the jobs that run here, for `verify`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from ...errors import RefusedError
from ...model import Cgroup, Gpu, Lease, ProcessId
from ...node import processes
from ..api import Assignment
from . import NAME, docker, starters
from .jobs import HtcondorJobs


async def read_assignments(jobs: HtcondorJobs, gpus: Sequence[Gpu]) -> list[Assignment]:
    strays: dict[Lease, list[ProcessId]] = {}
    for starter, children in starters.running_starters().items():
        with contextlib.suppress(RefusedError, OSError):
            if children and jobs.startd_of(starter):
                slot = starters.slot_name(processes.command_line(starter))
                homes = {child: _cgroup_behind(jobs, child, starter) for child in children}
                cgroups = tuple(dict.fromkeys(filter(None, homes.values())))
                # Beside a Docker client there is at most an sshd, which only relays.
                has_client = any(docker.attached_container(child, starter) for child in children)
                others = (child for child in children if not starters.is_client(child, starter))
                own = [child for child in others if homes[child] or not has_client]
                uid = processes.credentials(own[0]).uids[0] if own else starters.job_uid(starter)
                job = Lease(slot, NAME, uid, "", (), cgroups, owner=starter, slot=slot)
                strays[job] = [child for child in own if not homes[child]]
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


def _cgroup_behind(jobs: HtcondorJobs, child: ProcessId, starter: ProcessId) -> Cgroup | None:
    with contextlib.suppress(RefusedError, OSError):
        return job.cgroup if (job := jobs.job_behind(child, starter)) else None
    return None
