"""Finds the accounts of jobs that met no Prolog, which would have been told them.

An account is only a label, so the query comes after the lease and no job waits for it.
"""

import asyncio
import logging

from ...background import in_background
from ...errors import SchedulerError
from ...model import Identity, Lease
from ...names import Names
from ...timeouts import Backoff
from ..services import Daemon
from . import NAME
from .jobs import SlurmJobs
from .leases import SlurmLeases
from .requests import Prolog

_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 5, 600

log = logging.getLogger(__name__)


class Accounts:
    """Asks the controller about each such job, until it has answered once."""

    def __init__(self, jobs: SlurmJobs, daemon: Daemon, leases: SlurmLeases) -> None:
        self._jobs = jobs
        self._daemon = daemon
        self._leases = leases
        self._settled: set[Identity] = set()
        self._retries = Backoff(_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
        self._look: asyncio.Task[None] | None = None

    def look(self) -> None:
        leases = [each for each in self._daemon.state.ledger.live(NAME) if not each.provisional]
        self._settled &= {each.identity for each in leases}
        self._settled.update(each.identity for each in leases if self._needs_no_query(each))
        new = [each for each in leases if each.identity not in self._settled]
        if new and (self._look is None or self._look.done()):
            self._look = in_background(self._ask_about(new))

    def _needs_no_query(self, lease: Lease) -> bool:
        has_met_prolog = self._leases.has_met_hook(lease.slot or "", lease.job_id or "", Prolog)
        return bool(lease.known_as.group) or has_met_prolog

    async def _ask_about(self, leases: list[Lease]) -> None:
        for lease in leases:
            try:
                controller = await self._jobs.controller(lease.slot)
                account = await controller.account_of(lease.job_id) if lease.job_id else None
            except SchedulerError as error:
                if not self._retries.has_begun:
                    log.warning("cannot yet learn the account of %s: %s", lease, error)
                await asyncio.sleep(self._retries.next_seconds())
                return
            self._retries.reset()
            self._daemon.leases.add_names(lease, Names.of(group=account))
            self._settled.add(lease.identity)
