"""Admins' quarantines, which outlive a reboot."""

import asyncio

from ... import store
from ...background import in_thread
from ...model import Gpu, Quarantine
from .state import LeaseState


class AdminQuarantines:
    """Saves each change to disk before it takes effect. Only that command waits for the disk."""

    def __init__(self, state: LeaseState) -> None:
        self._state = state
        self._one_at_a_time = asyncio.Lock()

    def reason_for(self, gpu: Gpu) -> str | None:
        return next((each.reason for each in self._all() if each.gpu.is_same(gpu)), None)

    async def change(self, gpu: Gpu, reason: str | None) -> None:
        """Quarantines a GPU for that reason, or with None resumes it. Do not cancel it."""
        async with self._one_at_a_time:
            new = [] if reason is None else [Quarantine(gpu, reason, by_admin=True)]
            others = [each for each in self._all() if not each.gpu.is_same(gpu)]
            await in_thread(store.save_admin_quarantines, [*others, *new])
            if new:
                self._state.quarantine(*new)
            else:
                self._state.resume(gpu)

    def _all(self) -> list[Quarantine]:
        return [each for each in self._state.ledger.quarantines if each.by_admin]
