"""Takes one GPU through a job's life: without a lease, with one, and through a teardown."""

import asyncio
import os
from asyncio.subprocess import Process
from collections.abc import Awaitable, Callable
from typing import Any

from .. import gpulist
from ..background import in_thread
from ..errors import GpufenceError, NodeError, describe
from ..gpu import Gpu
from ..node.gpu_memory import GpuMemory, Usage
from ..scan.child import ScannerChild
from ..timeouts import now
from ..verify import files_of
from ..verify.facts import Facts
from . import choice
from .cell import Cell
from .results import ASSUMPTIONS, CONFIRMED, NOT_CHECKED, REFUTED, Result
from .runtimes import UNKNOWN, card_at

_EXIT_SECONDS = 120  # after which the daemon would quarantine the GPU
_MEMORY_SECONDS = 10
_NOT_THE_FENCES = ("error 2", "error 46")
_HOSTS_PID_NAMESPACE = 0xEFFFFFFC


async def try_gpu(facts: Facts, gpu: Gpu, is_named: bool) -> list[Result]:
    scanner = ScannerChild()
    try:
        with Cell.made(facts.hierarchy) as cell:
            return await _Trial(facts, gpu, cell, scanner, is_named).run()
    finally:
        await scanner.stop()


class _Trial:
    """A denial counts only once the same call has worked with a lease."""

    def __init__(
        self, facts: Facts, gpu: Gpu, cell: Cell, scanner: ScannerChild, is_named: bool
    ) -> None:
        self._gpus, self._gpu, self._cell, self._scanner = facts.gpus, gpu, cell, scanner
        self._maker = "amd" if gpu.amd else "nvidia"
        self._runtime = "HIP" if gpu.amd else "CUDA"
        self._use = "always" if is_named else "unless-exclusive"
        left_out = [
            "free-gpu",
            *["mig", "mig-denied"] * (not gpu.mig),
            *["nvml-denied", "nvml-own"] * bool(gpu.amd),
        ]
        self._results: dict[str, Result | None] = {
            k: None for k in ASSUMPTIONS if k not in left_out
        }
        others = [each for each in facts.gpus if bool(each.amd) == bool(gpu.amd)]
        self._is_alone = all(each.overlaps(gpu) for each in others)
        self._is_first = others[0].overlaps(gpu)

    async def run(self) -> list[Result]:
        why = "an earlier step has failed"
        try:
            for step in (self._nvml, self._kernel, self._job):  # NVML may first make the files
                if taken := await in_thread(choice.why_taken, self._gpu):
                    raise NodeError(taken)
                await step()
        except (GpufenceError, OSError) as error:
            why = describe(error)
        for key in [key for key, result in self._results.items() if result is None]:
            self._skip(key, why)
        return list(filter(None, self._results.values()))

    async def _with_then_without(self, *task: str) -> tuple[dict[str, Any], dict[str, Any]]:
        self._cell.grant(self._gpu.devices)
        leased = await self._cell.ask(*task)
        self._cell.grant(())
        return leased, await self._cell.ask(*task)

    async def _kernel(self) -> None:
        files = [file.path for file in files_of(self._gpus) if os.path.exists(file.path)]
        own = {file.path for file in self._gpu.files}.intersection(files)
        if not own or not all(os.access(each, os.R_OK) for each in own):
            raise NodeError(f"root cannot open {self._gpu.device} here; see gpufence doctor")
        leased, closed = (
            set(a["allowed"]) for a in await self._with_then_without("access", *files)
        )
        wrong = ", ".join(sorted((leased ^ own) | closed))
        self._judge("kernel", not wrong, f"wrong for {wrong}" if wrong else ", ".join(sorted(own)))

    async def _nvml(self) -> None:
        if self._gpu.amd:
            return
        leased, closed = await self._with_then_without("nvml")
        mig = self._gpu.mig
        own = mig.parent_uuid if mig else self._gpu.uuid
        if not (leased["has_answered"] and closed["has_answered"]):
            raise NodeError([*leased["failures"], *closed["failures"]][0])
        shown = "; ".join([", ".join(leased["gpus"]) or "no GPU", *leased["failures"][:1]])
        self._judge("nvml-own", leased["gpus"] == [own], f"it shows {shown}")
        if own in leased["gpus"] or closed["gpus"]:
            self._judge("nvml-denied", not closed["gpus"], _count("it shows", closed["gpus"]))
        if mig:
            is_alone = leased["instances"] == [self._gpu.uuid]
            self._judge("mig", is_alone, _count("NVML shows", leased["instances"], "instance"))

    async def _job(self) -> None:
        leased, closed = await self._with_then_without("runtime", self._maker)
        fenced = {card_at(UNKNOWN), *(card_at(gpu.address) for gpu in self._gpus)}
        for answer in (leased, closed):
            answer["gpus"] = [each for each in answer["gpus"] if card_at(each) in fenced]
        self._judge_fence(leased, closed)
        if not (leased["gpus"] or "missing" in leased):
            await self._judge_failure(leased.get("error") or "it finds no GPU")
        elif self._gpu.mig and leased["gpus"]:
            self._cell.grant(self._gpu.devices - self._gpu.marks)
            found = (await self._cell.ask("runtime", self._maker))["gpus"]
            self._judge("mig-denied", not found, _count("it finds", found, "instance"))
        self._cell.grant(self._gpu.devices)
        if taken := await in_thread(choice.why_taken, self._gpu):
            raise NodeError(taken)
        # If the runtime gets past the fence, its first GPU can be a job's.
        is_safe = len(leased["gpus"]) == 1 and self._is_own(leased)
        own = [file.path for file in self._gpu.files if not file.is_display]
        variables = gpulist.variables([self._gpu], "index")
        task = ("runtime", self._maker, self._use if is_safe else "", self._gpu.address, *own)
        async with self._cell.running(*task, variables=variables) as (holder, answer):
            self._judge_use(answer, is_safe)
            await self._teardown(holder, answer["has_memory"])

    async def _judge_failure(self, failure: str) -> None:
        """The fence is to blame only if the runtime finds the GPU once it may open them all."""
        self._cell.grant({device for gpu in self._gpus for device in gpu.devices})
        found = (await self._cell.ask("runtime", self._maker))["gpus"]
        if card_at(self._gpu.address) in map(card_at, found):
            self._judge("usable", False, failure)
        else:
            self._skip("usable", f"{failure}, even with no fence")

    def _judge_fence(self, leased: dict[str, Any], closed: dict[str, Any]) -> None:
        if missing := leased.get("missing"):
            self._skip("denied", missing)
            for key in ("usable", "own", "renumbered", *["mig-denied"] * bool(self._gpu.mig)):
                self._skip(key, f"{self._runtime} cannot be loaded")
            return
        if closed["gpus"] or leased["gpus"]:
            detail = closed.get("error") or _count("it finds", closed["gpus"])
            self._judge("denied", not closed["gpus"], detail)
        if not leased["gpus"]:
            return
        if self._is_alone:
            self._skip("own", "this node has no other", applies=False)
        else:
            self._judge("own", len(leased["gpus"]) == 1, _count("it finds", leased["gpus"]))

    def _judge_use(self, answer: dict[str, Any], is_safe: bool) -> None:
        if "missing" in answer:
            return
        found = f"number 0 is at {answer['gpus'][0]}" if answer["gpus"] else "it finds no GPU"
        if self._is_own(answer) and self._is_first and not self._gpu.mig:
            self._skip("renumbered", "it is the first on the host too", not self._is_alone)
        elif answer["gpus"] or is_safe:
            self._judge("renumbered", self._is_own(answer), found)
        if answer.get("exclusive"):
            self._skip("usable", "a job could not start beside it in this compute mode; use --gpu")
        elif answer.get("error", "").endswith(_NOT_THE_FENCES):
            self._skip("usable", f"{answer['error']}: its memory is full, or it is not available")
        elif is_safe:
            self._judge("usable", answer["has_memory"], answer.get("error") or "512 MiB, read back")

    def _is_own(self, answer: dict[str, Any]) -> bool:
        """Whether the first GPU that the runtime found is the leased one."""
        own = self._gpu
        has_its_uuid = not (own.mig and answer["uuid"]) or own.id.endswith(answer["uuid"])
        return list(map(card_at, answer["gpus"][:1])) == [card_at(own.address)] and has_its_uuid

    async def _teardown(self, holder: Process, has_memory: bool) -> None:
        async def is_seen() -> bool:
            found = await self._scanner.scan([self._gpu])
            return any(h.process.pid == holder.pid and h.holds(self._gpu) for h in found)

        async def is_released() -> bool:
            return holder.returncode is not None and not await is_seen()

        async def is_idle() -> bool:
            usage = await self._usage()
            return not (holder.pid in usage.pids or usage.exited_bytes or usage.unlisted_bytes)

        was_seen = await is_seen()
        self._judge("holder-seen", was_seen, f"pid {holder.pid}, by {self._scanner.method}")
        usage = await self._usage() if has_memory else Usage()
        if not has_memory:
            for key in ("holder-listed", "memory-back"):
                self._skip(key, f"{self._runtime} has used no memory")
        elif holder.pid in usage.pids:
            self._judge("holder-listed", True, f"pid {holder.pid}")
        elif os.stat("/proc/self/ns/pid").st_ino != _HOSTS_PID_NAMESPACE:
            self._skip("holder-listed", "the driver may go by another pid namespace")
        else:
            self._judge("holder-listed", False, f"it lists no pid {holder.pid}")

        self._cell.grant(())
        holder.kill()
        await self._time("released", is_released, _EXIT_SECONDS)
        if holder.pid in usage.pids or usage.exited_bytes or usage.unlisted_bytes:
            await self._time("memory-back", is_idle, _MEMORY_SECONDS)
        elif has_memory:
            self._skip("memory-back", "the driver never showed it in use")

    async def _usage(self) -> Usage:
        if isinstance(usage := (await GpuMemory().usage([self._gpu]))[self._gpu], NodeError):
            raise usage
        return usage

    async def _time(self, key: str, is_done: Callable[[], Awaitable[bool]], limit: float) -> None:
        began = now()
        while not (done := await is_done()) and now() < began + limit:
            await asyncio.sleep(0.005 if key == "released" else 0.5)
        seconds = round(now() - began, 3)
        if not done and (taken := await in_thread(choice.why_taken, self._gpu)):
            raise NodeError(taken)
        self._judge(key, done, f"{'within' if done else 'not after'} {seconds} s", seconds)

    def _judge(self, key: str, holds: bool, detail: str, seconds: float | None = None) -> None:
        self._put(key, CONFIRMED if holds else REFUTED, detail, True, seconds)

    def _skip(self, key: str, why: str, applies: bool = True) -> None:
        self._put(key, NOT_CHECKED, why, applies, None)

    def _put(
        self, key: str, outcome: str, detail: str, applies: bool, seconds: float | None
    ) -> None:
        text = ASSUMPTIONS[key].format(runtime=self._runtime)
        self._results[key] = Result(str(self._gpu), key, text, outcome, detail, applies, seconds)


def _count(verb: str, found: list[str], noun: str = "GPU") -> str:
    return f"{verb} {len(found) or 'no'} {noun}{'s' * (len(found) > 1)}"
