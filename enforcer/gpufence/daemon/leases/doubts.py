"""Reasons to keep back a GPU that nobody is seen to hold: memory that is kept on it through
another file, and processes that the scan could not read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...errors import NodeError
from ...gpu import Device
from ...ledger import rights
from ...model import Gpu, Holder, Quarantine, State
from ...node.gpu_memory import GpuMemory, Usage
from ...timeouts import now
from .state import LeaseState

_SETTLE_SECONDS = 2  # a driver may free memory a moment after the exit
_FORGET_SECONDS = 60
_WAVERING_BYTES = 16 << 20
_MOST_NAMED = 8

Keepers = Mapping[str, frozenset[Device]]


class Evidence(NamedTuple):
    """What a scan found, with the processes that have only a file that can keep memory."""

    keepers: Keepers  # those files, by vendor
    holders: Sequence[Holder]  # only a few of each crowd
    by_pid: Mapping[int, Holder]  # all of them


class Doubt(NamedTuple):
    """Why a GPU cannot be handed over yet."""

    quarantine: Quarantine | None  # if it lasts; None if the GPU is then free all the same
    may_pass: bool  # it is worth waiting for
    kept_bytes: int = 0


class _Low(NamedTuple):
    size: int
    since: float
    seen_at: float


class Doubts:
    """Asks a driver about a GPU only if someone with no right to it could be keeping memory."""

    def __init__(self, state: LeaseState, memory: GpuMemory) -> None:
        self._state = state
        self._memory = memory
        self._lows: dict[str, _Low] = {}  # of ownerless memory, by GPU
        self._idle_bytes: dict[str, int] = {}  # what a GPU has kept with no suspect about

    async def keepers(self) -> Keepers:
        return await self._memory.keepers()

    def may_apply(self, gpu: Gpu, evidence: Evidence) -> bool:
        return self._needs_driver(gpu, evidence) or self._unseen(gpu, evidence) is not None

    async def about(self, gpus: Sequence[Gpu], evidence: Evidence) -> dict[Gpu, Doubt]:
        """It can take as long as NVML does."""
        asked = [gpu for gpu in gpus if self._needs_driver(gpu, evidence)]
        usages = await self._memory.usage(asked) if asked else {}
        found = {}
        for gpu in gpus:
            doubt = self._kept_memory(gpu, usages[gpu], evidence) if gpu in usages else None
            if not (doubt and doubt.quarantine):
                doubt = self._unseen(gpu, evidence) or doubt
            if doubt:
                found[gpu] = doubt
        return found

    def _needs_driver(self, gpu: Gpu, evidence: Evidence) -> bool:
        # AMD's driver frees memory after the exit, and asking it costs only a few file reads.
        is_there = gpu.minor is not None and bool(evidence.keepers)
        return is_there and bool(gpu.amd or self._suspects(gpu, evidence.holders, evidence))

    def _has_right(self, holder: Holder, gpu: Gpu) -> bool:
        return rights.has_right(holder, gpu, self._state.ledger.live(), self._state.is_exempt)

    def _suspects(self, gpu: Gpu, among: Sequence[Holder], evidence: Evidence) -> list[Holder]:
        """Every other job has the shared nodes open for its own GPUs, and is no suspect."""
        shared = evidence.keepers["amd" if gpu.amd else "nvidia"]
        files = shared.union(file.device for file in gpu.drm if file.is_display)
        jobs = [
            job for job in self._state.ledger if job.state is State.LEASED or not job.holds(gpu)
        ]
        return [
            holder
            for holder in among
            if not files.isdisjoint(holder.devices)
            and not any(job.covers(holder.cgroup) for job in jobs)
            and not self._has_right(holder, gpu)
        ]

    def _unseen(self, gpu: Gpu, evidence: Evidence) -> Doubt | None:
        for holder in evidence.holders:
            if holder.opaque and not holder.dying and not self._has_right(holder, gpu):
                reason = f"{_who(holder)} may hold it: the scan cannot read all of that process"
                return Doubt(Quarantine(gpu, reason), may_pass=True)
        return None

    def _kept_memory(self, gpu: Gpu, usage: Usage | NodeError, evidence: Evidence) -> Doubt | None:
        suspects = self._suspects(gpu, evidence.holders, evidence)
        if isinstance(usage, NodeError):
            what = f"may keep memory on it, and {usage}"
            return Doubt(_naming(gpu, suspects, what), may_pass=True) if suspects else None
        names = {each.uids[0]: each.user for each in evidence.holders}
        on_list = filter(None, map(evidence.by_pid.get, sorted(usage.pids)))
        named = [replace(each, user=names.get(each.uids[0])) for each in on_list]
        if listed := self._suspects(gpu, named, evidence):
            found = _naming(gpu, listed[:1], "keeps memory on it without a lease")
            return Doubt(found, may_pass=all(each.dying for each in listed))
        size = self._ownerless_bytes(gpu, usage, evidence)
        if not size:
            self._lows.pop(gpu.key, None)
            return None
        is_settling, is_freeing = self._is_settling(gpu, size), bool(gpu.amd and usage.exited_bytes)
        if suspects:
            may_pass = is_settling or is_freeing or all(each.dying for each in suspects)
            return Doubt(
                _naming(gpu, suspects, "keeps an ended job's memory on it"), may_pass, size
            )
        if is_freeing:
            reason = "the driver has not yet freed the memory of a process that has exited"
            return Doubt(Quarantine(gpu, reason), True, size)
        if is_settling:
            return Doubt(None, True, size)
        self._idle_bytes[gpu.key] = usage.unlisted_bytes
        return None

    def _is_settling(self, gpu: Gpu, size: int) -> bool:
        low = self._lows.get(gpu.key)
        is_same = (
            low and now() < low.seen_at + _FORGET_SECONDS and abs(size - low.size) < _WAVERING_BYTES
        )
        since = low.since if low and is_same else now()
        self._lows[gpu.key] = _Low(size, since, now())
        return now() < since + _SETTLE_SECONDS

    def _ownerless_bytes(self, gpu: Gpu, usage: Usage, evidence: Evidence) -> int:
        """Zero where the memory may be that of someone with a right."""
        jobs = self._state.ledger.live()
        if any(job.holds(gpu) for job in jobs):
            return 0
        # AMD's list leaves out whoever only draws, and its total is that of all partitions.
        is_shared = gpu.amd and (
            any(each.address == gpu.address for job in jobs for each in job.gpus)
            or any(
                not gpu.devices.isdisjoint(each.devices) and self._has_right(each, gpu)
                for each in evidence.holders
            )
        )
        is_usual = usage.unlisted_bytes < self._idle_bytes.get(gpu.key, 0) + _WAVERING_BYTES
        return usage.exited_bytes + (0 if is_shared or is_usual else usage.unlisted_bytes)


def _naming(gpu: Gpu, suspects: list[Holder], what: str) -> Quarantine:
    others = " or another with a shared file open," if len(suspects) > 1 else ""
    return Quarantine(gpu, f"{_who(suspects[0])}{others} {what}", tuple(suspects[:_MOST_NAMED]))


def _who(holder: Holder) -> str:
    user = holder.user or holder.uids[0]
    return f"pid {holder.process.pid} ({holder.command}) of {user}, in cgroup {holder.cgroup},"
