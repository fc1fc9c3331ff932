"""Has the node scanned for holders, and keeps the quarantines true to what is found."""

import asyncio
import contextlib
import json
import logging
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..errors import GpufenceError, NodeError, describe
from ..gpu import DeviceFile
from ..ledger import rights
from ..model import Gpu, Holder, ProcessId, Quarantine
from ..node import processes
from ..schedulers import Scheduler
from . import users
from .events import first_exit_of, in_background, logging_errors
from .hardware import hardware
from .keeper import Keeper

SCAN_SECONDS = 20
# At rest, scans take about a thousandth of a core.
_REST_FACTOR, _LEAST_REST_SECONDS, _MOST_REST_SECONDS = 1000, 15, 300
_MAX_ANSWER_BYTES = 1 << 26

log = logging.getLogger(__name__)


class Inspector:
    def __init__(self, keeper: Keeper, schedulers: Iterable[Scheduler]) -> None:
        self.unreadable: list[Holder] = []  # the last scan could not see into them
        self.displays: list[tuple[Holder, DeviceFile]] = []  # held without a right, but harmless
        self._were_opaque: set[ProcessId] = set()
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._schedulers = list(schedulers)
        self._scanner = _ScannerChild()
        self._one_at_a_time = asyncio.Lock()
        self._next_scan: asyncio.Task[list[Holder]] | None = None
        self._rests_until = 0.0
        self._exemptions: object = None  # as they were at the last scan
        self._reported: set[Quarantine] = set(self._ledger.quarantines)
        self._watched: set[ProcessId] = set()
        self._holder_watch: asyncio.Task[None] | None = None
        keeper.after_each_commit(self._follow_ledger)

    async def start(self) -> None:
        """Whoever opened a GPU before the guard did still holds it, so grants wait for this."""
        try:
            await hardware.gpus()
            await self.inspect()
        except (GpufenceError, OSError) as error:
            if self._keeper.enforcing:
                self._ledger.doubt(hardware.last_seen, describe(error))
            self._keeper.reconcile()
        self._exemptions = self._current_exemptions()

    async def aclose(self) -> None:
        await self._scanner.stop()

    async def tick(self) -> None:
        # No event tells of a holder that closes its descriptor.
        in_doubt = any(not each.by_admin for each in self._ledger.quarantines)
        if in_doubt or time.monotonic() >= self._rests_until:
            await hardware.gpus()
            await self.inspect()

    async def inspect(self) -> list[Holder]:
        """From a scan that begins after this call. All who wait meanwhile share one."""
        if self._next_scan is None:
            self._next_scan = asyncio.create_task(self._inspect_in_turn())
        return await asyncio.shield(self._next_scan)

    async def _inspect_in_turn(self) -> list[Holder]:
        async with self._one_at_a_time:
            self._next_scan = None
            before = self._ledger.quarantines
            holders = await self._scan_and_judge() if self._keeper.enforcing else []
            if not self._keeper.enforcing:
                self._ledger.lift_automatic()
            if self._ledger.quarantines != before:
                self._keeper.reconcile()
            return holders

    async def _scan_and_judge(self) -> list[Holder]:
        leased = (gpu for lease in self._ledger for gpu in lease.gpus)
        quarantined = (each.gpu for each in self._ledger.quarantines if not each.by_admin)
        gpus = [*quarantined, *leased, *hardware.last_seen]
        holders = await self._scanner.scan(gpus) if gpus else []
        rest = max(_REST_FACTOR * self._scanner.cpu_seconds, _LEAST_REST_SECONDS)
        self._rests_until = time.monotonic() + min(rest, _MOST_REST_SECONDS)
        holders = await self._with_user_names(holders)
        holders = [h for h in holders if processes.is_alive(h.process) and not self._is_staff(h)]
        self._ledger.judge(holders, gpus, self._keeper.is_exempt)
        self.displays = rights.on_displays(
            holders, gpus, list(self._ledger), self._keeper.is_exempt
        )
        # An exit takes a moment. One that two scans have met is stuck.
        opaque = [holder for holder in holders if holder.opaque]
        self.unreadable = [h for h in opaque if not h.dying or h.process in self._were_opaque]
        self._were_opaque = {holder.process for holder in opaque}
        return holders

    def _is_staff(self, holder: Holder) -> bool:
        """slurmstepd may open every GPU for accounting, and only then move into a job's cgroup."""
        is_own = any(scheduler.is_own(holder.process) for scheduler in self._schedulers)
        return is_own and self._keeper.is_exempt(holder)

    async def _with_user_names(self, holders: list[Holder]) -> list[Holder]:
        """Only for those outside leases: a slow directory must not delay every handover."""
        uids = {
            holder.uids[0]
            for holder in holders
            if holder.devices and not self._keeper.is_exempt(holder)
            if not any(lease.covers(holder.cgroup) for lease in self._ledger)
        }
        names = {lease.uid: lease.user for lease in self._ledger}
        names |= {h.uids[0]: h.user for q in self._ledger.quarantines for h in q.holders if h.user}
        unnamed = list(uids - names.keys())
        names |= zip(unnamed, await asyncio.gather(*map(users.user_name, unnamed)), strict=True)
        return [replace(holder, user=names.get(holder.uids[0])) for holder in holders]

    def _current_exemptions(self) -> object:
        """A device that has only now been fenced may have holders too."""
        return self._keeper.exempt_uids, self._keeper.exempt_cgroups, hardware.fenced

    def _follow_ledger(self) -> None:
        self._report_changes()
        if self._exemptions not in (None, current := self._current_exemptions()):
            self._exemptions = current
            in_background(self._inspect_after(None))
        first_holders = {q.holders[0].process for q in self._ledger.quarantines if q.holders}
        if first_holders != self._watched:
            self._watched = first_holders
            if self._holder_watch:
                self._holder_watch.cancel()
            self._holder_watch = in_background(self._inspect_after(first_holders))

    async def _inspect_after(self, exit_among: Iterable[ProcessId] | None) -> None:
        if exit_among is not None:
            await first_exit_of(exit_among)
        with logging_errors():
            await self.inspect()

    def _report_changes(self) -> None:
        current = {replace(each, holders=()) for each in self._ledger.quarantines}
        for each in current - self._reported:
            log.warning("quarantined %s: %s", each.gpu, each.reason)
        for gpu in {each.gpu for each in self._reported - current}:
            if not self._ledger.quarantines_of(gpu):
                log.info("%s is back from quarantine", gpu)
        self._reported = current


class _ScannerChild:
    """It stays between scans, because starting Python takes longer than a handover should."""

    def __init__(self) -> None:
        self.cpu_seconds = 0.0  # of the last scan
        self._child: asyncio.subprocess.Process | None = None

    async def scan(self, gpus: Iterable[Gpu]) -> list[Holder]:
        devices = sorted({device for gpu in gpus for device in gpu.devices})
        answer: dict[str, Any]
        try:
            line = await asyncio.wait_for(self._ask(json.dumps(devices)), SCAN_SECONDS)
            answer = json.loads(line) if line else {"error": "the scanner died"}
        except asyncio.TimeoutError:
            answer = {"error": f"no answer in {SCAN_SECONDS} s"}
        except (OSError, ValueError) as error:
            answer = {"error": describe(error)}
        if "error" in answer:
            await self.stop()
            raise NodeError(f"the node could not be scanned for holders: {answer['error']}")
        self.cpu_seconds = answer["cpu_seconds"]
        return [Holder.from_json(record) for record in answer["holders"]]

    async def stop(self) -> None:
        if child := self._child:
            self._child = None
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(child.wait(), 1)  # a stuck thread keeps it from ending

    async def _ask(self, request: str) -> bytes:
        if self._child is None or self._child.returncode is not None:
            self._child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "gpufence.node.scanner"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                cwd="/",
                limit=_MAX_ANSWER_BYTES,
            )
        assert self._child.stdin and self._child.stdout
        self._child.stdin.write(f"{request}\n".encode())
        return await self._child.stdout.readline()
