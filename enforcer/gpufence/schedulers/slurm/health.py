"""Why a Slurm node should be drained. Slurm cannot take a single GPU out of use."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ...background import in_background
from ...errors import GpufenceError, describe
from ...ledger.obstacles import BlockedError
from ...model import Gpu, Identity
from ...timeouts import Backoff, now
from ..services import Daemon
from . import NAME, gres, numbering
from .gres import Place
from .jobs import SlurmJobs
from .setup import Setup

_SETUP_SECONDS = 5
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 60, 3600


class _Refusal(NamedTuple):
    problem: str
    places: tuple[Place, ...]
    holds_until: float  # unless a new try shows the cause, and so can show its end
    setup: Setup | None  # as it was then: a new load deserves a new try


class SlurmHealth:
    """Remembers what has cost jobs their start, until the cause is gone."""

    def __init__(self, jobs: SlurmJobs, daemon: Daemon) -> None:
        self._jobs = jobs
        self._state = daemon.state
        self._ledger = daemon.state.ledger
        self._inventory = daemon.inventory
        self._nodes: set[str] = set()
        # What has cost a job its start, and would cost the next one too. By node.
        self._contests: defaultdict[str, dict[Identity, str]] = defaultdict(dict)
        self._refusals: dict[str, _Refusal] = {}
        self._pauses = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)

    def warnings(self) -> list[str]:
        setups = filter(None, map(self._jobs.last_known_setup, sorted(self._nodes)))
        found = [f"Slurm's GPU jobs cannot be fenced: {each.flaw}" for each in setups if each.flaw]
        refusals = self._refusals.items() if self._state.enforcing and not found else ()
        return found + [f"{node} stays drained for now: {each.problem}" for node, each in refusals]

    def note_refusal(self, node: str, places: Iterable[Place], error: Exception) -> None:
        self._nodes.add(node)
        if isinstance(error, BlockedError):
            for other in filter(None, (each.holder or each.waiter for each in error.obstacles)):
                self._contests[node][other.identity] = str(error)
        else:
            ends, setup = now() + self._pauses.next_seconds(), self._jobs.last_known_setup(node)
            self._refusals[node] = _Refusal(describe(error), tuple(places), ends, setup)

    def note_success(self) -> None:
        self._pauses.reset()

    def quarantine_on(self, node: str) -> str | None:
        if not self._state.enforcing:
            return None
        offered = [gpu for gpu in self._offered(node) if not self._is_in_use(gpu)]
        found = (each for each in self._ledger.quarantines if any(map(each.covers, offered)))
        return next((f"{each.gpu.in_full} is quarantined: {each.reason}" for each in found), None)

    async def problem_on(self, node: str) -> str | None:
        self._nodes.add(node)
        # Also so that the list is there for the next Prolog, and from before any further edit.
        await asyncio.wait([in_background(self._try_again(node))], timeout=_SETUP_SECONDS)
        if not self._state.enforcing:
            return None
        contests = self._contests[node]
        for over in contests.keys() - {lease.identity for lease in self._ledger.held_or_wanted()}:
            del contests[over]
        failure = self._state.failure and f"no lease can be granted: {self._state.failure}"
        refusal = self._refusals[node].problem if node in self._refusals else None
        problems = (failure, *contests.values(), self.quarantine_on(node), refusal)
        return next(filter(None, problems), None)

    async def _try_again(self, node: str) -> None:
        refusal = self._refusals.get(node)
        try:
            setup = await self._jobs.setup(node)
            # A list that is too short fails by itself, so only a person gives one beyond it.
            places = set(refusal.places if refusal else ()).intersection(setup.devices.places())
            gpus = await self._inventory.gpus()
            numbering.list_other_gres(node, gres.other_kinds_with_gpus(setup.devices, gpus))
            setup.gpus_at(places, gpus)
            problem = setup.flaw
        except (GpufenceError, OSError) as error:
            problem = describe(error)
        if not refusal or refusal is not self._refusals.get(node):
            return
        if problem:
            self._refusals[node] = refusal._replace(problem=problem, holds_until=0)
        elif now() >= refusal.holds_until or setup is not refusal.setup:
            del self._refusals[node]

    def _offered(self, node: str) -> list[Gpu]:
        """A GPU that Slurm gives to no job is no reason to drain."""
        gpus = self._inventory.last_seen
        setup = self._jobs.last_known_setup(node)
        return list(gres.leasable(setup.devices, gpus).values()) if setup else gpus

    def _is_in_use(self, gpu: Gpu) -> bool:
        """Whether one of Slurm's jobs has all of it, so that Slurm cannot give it out yet."""
        leases = self._ledger.live(NAME)
        return any(
            any(map(gpu.is_same, lease.gpus)) and gpu.key not in lease.shared
            for lease in leases
            if not lease.provisional
        )
