"""Has the node scanned for holders, and keeps the quarantines true to what is found."""

import asyncio
import re
import time
from collections.abc import Iterable
from dataclasses import replace

from ..errors import GpufenceError, describe
from ..gpu import DeviceFile, Gpu
from ..ledger import rights
from ..model import Holder, ProcessId, Quarantine
from ..node import processes
from ..node.scans import ScannerChild
from ..schedulers import Scheduler
from ..sharing import SharedCall
from . import users
from .chronicle import chronicle
from .events import first_exit_of, in_background, logging_errors
from .hardware import hardware
from .keeper import Keeper

# At rest, scans take about a thousandth of a core.
_REST_FACTOR, _LEAST_REST_SECONDS, _MOST_REST_SECONDS = 1000, 30, 300
_SECONDS_BETWEEN_EXITS = 1
_COUNTS = re.compile(r"^pid \d+|, and \d+ more hold it$")


class Inspector:
    def __init__(self, keeper: Keeper, schedulers: Iterable[Scheduler]) -> None:
        self.unreadable: list[Holder] = []  # the last scan could not see into them
        self.displays: list[tuple[Holder, DeviceFile]] = []  # held without a right, but harmless
        self._were_opaque: set[ProcessId] = set()
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._schedulers = list(schedulers)
        self._scanner = ScannerChild()
        self._inspections = SharedCall(self._inspect)
        self._rests_until = self._follows_exits_at = 0.0
        self._exemptions: object = None  # as they were at the last scan
        self._reported = self._by_cause()
        self._watched: set[ProcessId] = set()
        self._holder_watch: asyncio.Task[None] | None = None
        keeper.after_each_commit(self._follow_ledger)

    async def start(self) -> None:
        """Whoever opened a GPU before the guard did still holds it, so grants wait for this."""
        self._exemptions = None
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
        """From a scan that begins after this call."""
        return await self._inspections.result()

    async def _inspect(self) -> list[Holder]:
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
        holders = list(filter(self._counts, holders))
        self._ledger.judge(holders, gpus, self._keeper.is_exempt)
        self.displays = rights.on_displays(
            holders, gpus, list(self._ledger), self._keeper.is_exempt
        )
        # An exit takes a moment. One that two scans have met is stuck.
        opaque = [holder for holder in holders if holder.opaque]
        self.unreadable = [h for h in opaque if not h.dying or h.process in self._were_opaque]
        self._were_opaque = {holder.process for holder in opaque}
        return holders

    def _counts(self, holder: Holder) -> bool:
        """One that has exited since may have left the GPU to a child, which the next scan shows."""
        if processes.is_alive(holder.process):
            return not self._is_staff(holder)
        is_watched = any(
            lease.covers(holder.cgroup) for lease in self._ledger if not lease.enforced
        )
        return not (holder.dying or holder.opaque or is_watched or self._keeper.is_exempt(holder))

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
            # A holder that keeps forking and exiting must not keep us scanning.
            await asyncio.sleep(self._follows_exits_at - time.monotonic())
            self._follows_exits_at = time.monotonic() + _SECONDS_BETWEEN_EXITS
        with logging_errors():
            await self.inspect()

    def _by_cause(self) -> dict[tuple[Gpu, str], Quarantine]:
        """A holder that forks gives one cause ever new pids."""
        return {
            (each.gpu, _COUNTS.sub("", each.reason) if each.holders else each.reason): each
            for each in self._ledger.quarantines
        }

    def _report_changes(self) -> None:
        current = self._by_cause()
        for cause in current.keys() - self._reported.keys():
            chronicle.quarantined(current[cause])
        for gpu in {gpu for gpu, _ in self._reported.keys() - current.keys()}:
            if not self._ledger.quarantines_of(gpu):
                chronicle.resumed(gpu)
        self._reported = current
