"""Why a Slurm node should be drained. Slurm cannot take a single GPU out of use."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from ..errors import GpufenceError, describe
from ..model import Gpu, Identity
from ..schedulers.slurm import Slurm, gres
from . import lookups
from .events import in_background
from .handover import BlockedError
from .keeper import Keeper

_SETUP_SECONDS = 10


class SlurmHealth:
    def __init__(self, keeper: Keeper, slurm: Slurm) -> None:
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._slurm = slurm
        self._nodes: set[str] = set()
        # What has cost a job its start, and would cost the next one too. By node.
        self._contests: defaultdict[str, dict[Identity, str]] = defaultdict(dict)
        self._refused_positions: defaultdict[str, set[int]] = defaultdict(set)
        self._refusals: dict[str, str] = {}

    def warnings(self) -> list[str]:
        setups = filter(None, map(self._slurm.last_known_setup, sorted(self._nodes)))
        return [f"Slurm's GPU jobs cannot be fenced: {each.flaw}" for each in setups if each.flaw]

    def note_refusal(self, node: str, positions: Iterable[int], error: Exception) -> None:
        self._nodes.add(node)
        if isinstance(error, BlockedError):
            for other in filter(None, (each.holder or each.waiter for each in error.obstacles)):
                self._contests[node][other.identity] = str(error)
        else:
            self._refused_positions[node].update(positions)
            self._refusals[node] = describe(error)

    def quarantine_on(self, node: str) -> str | None:
        if not self._keeper.enforcing:
            return None
        found = (
            f"{each.gpu} is quarantined: {each.reason}"
            for each in self._ledger.quarantines
            if any(map(each.covers, self._offered(node)))
        )
        return next(found, None)

    async def problem_on(self, node: str) -> str | None:
        self._nodes.add(node)
        # Also so that the list is there for the next Prolog, and from before any further edit.
        await asyncio.wait([in_background(self._try_again(node))], timeout=_SETUP_SECONDS)
        if not self._keeper.enforcing:
            return None
        leases = (*self._ledger, *(waiter.lease for waiter in self._ledger.waiters))
        contests = self._contests[node]
        for over in contests.keys() - {lease.identity for lease in leases}:
            del contests[over]
        failure = self._keeper.failure and f"no lease can be granted: {self._keeper.failure}"
        problems = (failure, *contests.values(), self.quarantine_on(node), self._refusals.get(node))
        return next(filter(None, problems), None)

    async def _try_again(self, node: str) -> None:
        try:
            setup = await self._slurm.setup(node)
            await self._slurm.gpus_at(
                node, set(self._refused_positions[node]), await lookups.gpus()
            )
            problem = setup.flaw
        except (GpufenceError, OSError) as error:
            problem = describe(error)
        if not problem:
            self._refusals.pop(node, None)
            self._refused_positions.pop(node, None)
        elif node in self._refusals:
            self._refusals[node] = problem

    def _offered(self, node: str) -> list[Gpu]:
        """A GPU that Slurm gives to no job is no reason to drain."""
        gpus = lookups.last_seen_gpus
        setup = self._slurm.last_known_setup(node)
        return list(filter(None, gres.leasable(setup.devices, gpus))) if setup else gpus
