"""Decides about the GPUs that are in doubt and have no teardown to decide for them.

Those are the quarantined ones, and those that were open to all before enforcement began. The driver
is asked beside the scans, so that a slow answer delays only these GPUs.
"""

import asyncio
from collections.abc import Callable, Iterable

from ...background import in_background
from ...model import Gpu, Holder, ProcessId, Quarantine, State
from ...timeouts import now
from . import patience
from .doubts import Doubts, Evidence
from .state import LeaseState


class Reviews:
    """Keeps each quarantine in force until a review shows that no doubt is left."""

    def __init__(self, state: LeaseState, doubts: Doubts) -> None:
        self._state = state
        self._ledger = state.ledger
        self._doubts = doubts
        self.unproven: dict[Gpu, float] = {}  # since when; no new job gets one
        self._in_doubt: list[Gpu] = []
        self._present: dict[ProcessId, Holder] = {}
        self._task: asyncio.Task[None] | None = None

    def gpus(self) -> list[Gpu]:
        return [*(each.gpu for each in self._automatic()), *self.unproven]

    def distrust(self, gpus: Iterable[Gpu]) -> None:
        self.unproven = dict.fromkeys(gpus, now()) | self.unproven

    def note(self, evidence: Evidence) -> list[Quarantine]:
        """Takes a new scan. Returns the quarantines that must stay even if they have no holder."""
        self._present = {each.process: each for each in evidence.holders}
        self._in_doubt = [gpu for gpu in self.gpus() if self._doubts.may_apply(gpu, evidence)]
        if self._has_untraced_exit(evidence):
            self._in_doubt += self.unproven
        return [each for each in self._automatic() if each.gpu in self._in_doubt]

    def start(self, evidence: Evidence, on_end: Callable[[], None]) -> None:
        """Call it once the scan has been judged."""
        self.unproven = {
            gpu: since
            for gpu, since in self.unproven.items()
            if gpu in self._in_doubt and self._ledger.state_of(gpu) is State.FREE
        }
        gpus = [gpu for gpu in self._without_holders() if gpu in self._in_doubt]
        if gpus and (self._task is None or self._task.done()):
            self._task = in_background(self._review(gpus, evidence))
            self._task.add_done_callback(lambda _: on_end())

    async def _review(self, gpus: list[Gpu], evidence: Evidence) -> None:
        doubts = await self._doubts.about(gpus, evidence)
        for gpu in [each for each in self._without_holders() if each in gpus]:
            doubt = doubts.get(gpu)
            if gpu in self.unproven:
                is_late = now() >= self.unproven[gpu] + patience.least_seconds(self._state.config)
                may_pass = (doubt and doubt.may_pass) or self._has_untraced_exit(evidence)
                if may_pass and not is_late:
                    continue
                del self.unproven[gpu]
            if self._state.enforcing and gpu in self._in_doubt:
                self._state.settle(gpu, doubt.quarantine if doubt else None)

    def _has_untraced_exit(self, evidence: Evidence) -> bool:
        """A lease in teardown is rebuilt with no GPUs, and an exit shows none, but may hold any."""
        emptied = [lease for lease in self._ledger if not lease.gpus]
        exiting = (each for each in evidence.holders if each.dying and each.opaque)
        return any(lease.covers(each.cgroup) for each in exiting for lease in emptied)

    def _without_holders(self) -> list[Gpu]:
        """A holder is cause enough, and the next scan decides about that GPU."""
        held = [each.gpu for each in self._automatic() if self._is_held(each)]
        return [gpu for gpu in self.gpus() if gpu not in held]

    def _is_held(self, quarantine: Quarantine) -> bool:
        now_seen = filter(None, (self._present.get(each.process) for each in quarantine.holders))
        return any(each.holds(quarantine.gpu) or each.opaque for each in now_seen)

    def _automatic(self) -> list[Quarantine]:
        return [each for each in self._ledger.quarantines if not each.by_admin]
