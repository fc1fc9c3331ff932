"""Reasons to keep back a GPU that nobody is seen to hold: memory that is kept on it through
another file, and processes that the scan could not read.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...errors import NodeError
from ...gpu import Device
from ...ledger import rights
from ...model import Gpu, Holder, Quarantine
from ...node.gpu_memory import GpuMemory, Usage
from ...timeouts import now
from .state import LeaseState

_SETTLE_SECONDS = 2  # a driver may free memory a moment after the exit
_MOST_NAMED = 8

Keepers = Mapping[str, frozenset[Device]]


class Doubt(NamedTuple):
    """Why a GPU cannot be handed over yet."""

    quarantine: Quarantine | None  # if it lasts; None if the GPU is then free all the same
    may_pass: bool  # it is worth waiting for
    kept_bytes: int = 0


class Doubts:
    """Asks a driver about a GPU only if someone with no right to it could be keeping memory."""

    def __init__(self, state: LeaseState, memory: GpuMemory) -> None:
        self._state = state
        self._memory = memory
        self._lows: dict[str, tuple[int, float]] = {}  # by GPU: ownerless bytes, and since when

    async def keepers(self) -> Keepers:
        return await self._memory.keepers()

    async def about(
        self, gpus: Sequence[Gpu], holders: Sequence[Holder], keepers: Keepers
    ) -> dict[Gpu, Doubt]:
        """`holders` include those that have only one of the `keepers`."""
        self._lows = {gpu.key: self._lows[gpu.key] for gpu in gpus if gpu.key in self._lows}
        suspects = {gpu: self._suspects(gpu, holders, keepers) for gpu in gpus}
        # AMD's driver frees memory after the exit, and asking it costs only a few file reads.
        asked = [gpu for gpu in gpus if gpu.minor is not None and (suspects[gpu] or gpu.amd)]
        usages = await self._memory.usage(asked) if asked else {}
        found = {}
        for gpu in gpus:
            doubt = None
            if gpu in usages:
                doubt = self._kept_memory(gpu, usages[gpu], suspects[gpu], holders)
            if not (doubt and doubt.quarantine):
                doubt = self._unseen(gpu, holders) or doubt
            if doubt:
                found[gpu] = doubt
        return found

    def _has_right(self, holder: Holder, gpu: Gpu) -> bool:
        return rights.has_right(holder, gpu, self._state.ledger.live(), self._state.is_exempt)

    def _suspects(self, gpu: Gpu, holders: Sequence[Holder], keepers: Keepers) -> list[Holder]:
        """Every running job has the shared nodes open for its own GPUs, and is no suspect."""
        shared = keepers["amd" if gpu.amd else "nvidia"]
        files = shared.union(file.device for file in gpu.drm if file.is_display)
        jobs = self._state.ledger.live()
        return [
            holder
            for holder in holders
            if not files.isdisjoint(holder.devices)
            and not any(job.covers(holder.cgroup) for job in jobs)
            and not self._has_right(holder, gpu)
        ]

    def _unseen(self, gpu: Gpu, holders: Sequence[Holder]) -> Doubt | None:
        for holder in holders:
            if holder.opaque and not holder.dying and not self._has_right(holder, gpu):
                reason = f"{_who(holder)} may hold it: the scan cannot read all of that process"
                return Doubt(Quarantine(gpu, reason), may_pass=True)
        return None

    def _kept_memory(
        self, gpu: Gpu, usage: Usage | NodeError, suspects: list[Holder], holders: Sequence[Holder]
    ) -> Doubt | None:
        def naming(named: list[Holder], what: str) -> Quarantine:
            others = " or another with a shared file open," if len(named) > 1 else ""
            return Quarantine(gpu, f"{_who(named[0])}{others} {what}", tuple(named[:_MOST_NAMED]))

        if isinstance(usage, NodeError):
            return Doubt(naming(suspects, f"may keep memory on it, and {usage}"), may_pass=True)
        if listed := [each for each in suspects if each.process.pid in usage.pids]:
            reason = f"{_who(listed[0])} keeps memory on it without a lease"
            is_dying = all(each.dying for each in listed)
            return Doubt(Quarantine(gpu, reason, tuple(listed[:_MOST_NAMED])), is_dying)
        size = self._ownerless_bytes(gpu, usage, holders)
        if not size:
            self._lows.pop(gpu.key, None)
            return None
        low, since = self._lows.setdefault(gpu.key, (size, now()))
        if size < low:
            low, since = self._lows[gpu.key] = size, now()
        is_settling = now() < since + _SETTLE_SECONDS
        is_freeing = bool(gpu.amd and usage.exited_bytes)
        if suspects:
            kept = naming(suspects, "keeps an ended job's memory on it")
            return Doubt(kept, is_settling or is_freeing, size)
        if is_freeing:
            reason = "the driver has not yet freed the memory of a process that has exited"
            return Doubt(Quarantine(gpu, reason), True, size)
        return Doubt(None, True, size) if is_settling else None

    def _ownerless_bytes(self, gpu: Gpu, usage: Usage, holders: Sequence[Holder]) -> int:
        """Zero where the memory may be that of someone with a right."""
        jobs = self._state.ledger.live()
        if any(job.holds(gpu) for job in jobs):
            return 0
        if not gpu.amd:
            return usage.exited_bytes + usage.unlisted_bytes
        # AMD's list leaves out whoever only draws, and its total is that of all partitions.
        is_shared = any(each.address == gpu.address for job in jobs for each in job.gpus) or any(
            not gpu.devices.isdisjoint(each.devices) and self._has_right(each, gpu)
            for each in holders
        )
        return usage.exited_bytes + (0 if is_shared else usage.unlisted_bytes)


def _who(holder: Holder) -> str:
    user = holder.user or holder.uids[0]
    return f"pid {holder.process.pid} ({holder.command}) of {user}, in cgroup {holder.cgroup},"
