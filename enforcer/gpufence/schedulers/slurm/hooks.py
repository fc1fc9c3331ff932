"""Slurm's part of the daemon."""

import asyncio
import contextlib
from collections.abc import Sequence

from ...background import logging_errors
from ...node.arrivals import Arrival
from ...protocol import Reply
from ...timeouts import wait_for
from ..api import Caller, Hooks, Route
from ..services import Daemon
from . import numbering
from .accounts import Accounts
from .aliases import Aliases
from .health import SlurmHealth
from .jobs import SlurmJobs
from .leases import SlurmLeases
from .requests import Epilog, HealthCheck, Prolog
from .watch import SlurmWatch

_CHECK_SECONDS = 5


class SlurmHooks(Hooks):
    """Answers Prolog, Epilog and the health check, and looks for jobs that met no Prolog."""

    def __init__(self, jobs: SlurmJobs, daemon: Daemon) -> None:
        self._aliases = Aliases(jobs, daemon)
        self._jobs = jobs
        self._daemon = daemon
        self._health = SlurmHealth(jobs, daemon)
        self._leases = SlurmLeases(jobs, daemon, self._health)
        self._accounts = Accounts(jobs, daemon, self._leases)
        self._watch = SlurmWatch(jobs, daemon, self._leases)

    def routes(self) -> list[Route]:
        return [
            Route(Prolog, self._prolog),
            Route(Epilog, self._epilog),
            Route(HealthCheck, self._health_check),
        ]

    async def start(self, node_was_open: bool) -> None:
        await self._watch.start(node_was_open)

    async def look(self, arrivals: Sequence[Arrival]) -> None:
        self._aliases.look()
        self._accounts.look()
        self._watch.look(arrivals)

    def on_change(self) -> None:
        self._watch.note_leases()
        with logging_errors():
            numbering.keep_only(self._daemon.state.ledger)

    def warnings(self) -> list[str]:
        return self._health.warnings() or self._watch.warnings()

    async def _prolog(self, job: Prolog, caller: Caller) -> Reply:
        await self._leases.begin(job, caller.require_process())
        return {}

    async def _epilog(self, job: Epilog, caller: Caller) -> Reply:
        await self._leases.end(job, caller.require_process())
        return {"problem": self._health.quarantine_on(job.node)}

    async def _health_check(self, request: HealthCheck, caller: Caller) -> Reply:
        await self._jobs.meet(request.node, request.conf, caller.require_process())
        with contextlib.suppress(asyncio.TimeoutError), logging_errors():
            await wait_for(self._daemon.leases.check(), _CHECK_SECONDS)
        return {"problem": await self._health.problem_on(request.node)}
