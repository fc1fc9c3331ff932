"""Finds the ids that users know their jobs by, such as 37_1 and 37+1. Prolog is not told them.

A job's own variables say whether it is worth a query, and only the controller's answer counts.
"""

import asyncio
import contextlib
import time

from ...background import in_background, in_thread
from ...errors import SchedulerError
from ...model import Identity, Lease
from ...node import processes
from ...node.members import members
from ..services import Daemon
from . import NAME
from .jobs import SlurmJobs

_HINTS = ("SLURM_ARRAY_TASK_ID", "SLURM_HET_SIZE")
_RETRY_SECONDS = 30
_PATIENCE_SECONDS = 600  # for a job's first process


class Aliases:
    """Looks at each job once it has a process."""

    def __init__(self, jobs: SlurmJobs, daemon: Daemon) -> None:
        self._jobs = jobs
        self._daemon = daemon
        self._settled: set[Identity] = set()
        self._look: asyncio.Task[None] | None = None

    def look(self) -> None:
        leases = self._daemon.state.ledger.live(NAME)
        self._settled &= {each.identity for each in leases}
        young = (each for each in leases if time.time() - each.began < _PATIENCE_SECONDS)
        new = [e for e in young if not (e.known_as.alias or e.identity in self._settled)]
        if new and (self._look is None or self._look.done()):
            self._look = in_background(self._look_at(new))

    async def _look_at(self, leases: list[Lease]) -> None:
        for lease in leases:
            if (has_hint := await in_thread(self._has_hint, lease)) is None:
                continue
            if has_hint and lease.job_id:
                try:
                    record = await (await self._jobs.controller(lease.slot)).job(lease.job_id)
                except SchedulerError:
                    await asyncio.sleep(_RETRY_SECONDS)
                    return
                if record:
                    self._daemon.leases.add_names(lease, record.known_as)
            self._settled.add(lease.identity)

    def _has_hint(self, lease: Lease) -> bool | None:
        """None until the job has a process with Slurm's variables."""
        for process in members(self._daemon.hierarchy, lease.cgroups[0]):
            with contextlib.suppress(OSError):
                if processes.environment_variable(process, "SLURM_JOB_NAME") is not None:
                    return any(processes.environment_variable(process, each) for each in _HINTS)
        return None
