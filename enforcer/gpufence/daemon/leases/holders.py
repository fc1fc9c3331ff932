"""Has the node scanned for holders, and keeps the automatic quarantines true to what is found."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...background import in_background, in_thread, logging_errors
from ...coalesce import SharedCall
from ...errors import GpufenceError, describe
from ...gpu import DeviceFile, Gpu
from ...ledger import rights
from ...model import Holder, Lease, ProcessId
from ...node.scans import ScannerChild
from ...timeouts import now
from ..watch.exempt_users import ExemptUsers
from ..watch.gpus import GpuWatch
from ..watch.users import Users
from .processes import JobProcesses
from .state import LeaseState

# At rest, scans take about a thousandth of a core.
_REST_FACTOR, _LEAST_REST_SECONDS, _MOST_REST_SECONDS = 1000, 30, 300
_SECONDS_BETWEEN_EXITS = 1


class HolderScans:
    """Decides when to scan, and which of the holders count."""

    def __init__(
        self,
        state: LeaseState,
        scanner: ScannerChild,
        gpus: GpuWatch,
        processes: JobProcesses,
        users: Users,
        exempt_users: ExemptUsers,
    ) -> None:
        self._state = state
        self._ledger = state.ledger
        self._scanner = scanner
        self._gpus = gpus
        self._processes = processes
        self._users = users
        self._exempt_users = exempt_users
        self._scans = SharedCall(self._scan)
        self._rests_until = self._follows_exits_at = 0.0
        self._basis: object = None  # of the last scan's verdict
        self._unreadable: list[Holder] = []  # the last scan could not see into them
        self._were_opaque: set[ProcessId] = set()
        self._displays: list[tuple[Holder, DeviceFile]] = []  # held without a right, but harmless
        self._undecided: list[Holder] = []  # the directory has yet to say whether they are exempt
        self._has_scanned = asyncio.Event()
        self._watched: set[ProcessId] = set()
        self._holder_watch: asyncio.Task[None] | None = None

    async def first_scan(self) -> None:
        """Finds whoever opened a GPU while it was open to them. Grants must wait for this."""
        self._basis = None
        try:
            await self._gpus.gpus()
            basis = self._current_basis()
            await self.scan()
        except (GpufenceError, OSError) as error:
            basis = self._current_basis()
            if self._state.enforcing:
                self._state.doubt(self._gpus.last_seen, describe(error))
        self._basis = basis
        self.follow()

    async def tick(self) -> None:
        # No event tells of a holder that closes its descriptor.
        in_doubt = self._undecided or any(not each.by_admin for each in self._ledger.quarantines)
        if in_doubt or now() >= self._rests_until:
            await self._gpus.gpus()
            await self.scan()

    async def scan(self) -> list[Holder]:
        """Returns the holders that may matter, from a scan that begins after this call."""
        return await self._scans.result()

    async def until_decided(self, gpus: Sequence[Gpu]) -> None:
        """Waits while one of these GPUs has a holder that may turn out to be exempt."""
        while any(holder.holds(gpu) for holder in self._undecided for gpu in gpus):
            self._has_scanned.clear()
            await self._has_scanned.wait()

    def follow(self) -> None:
        """Scans again when exemptions change, or when the holder behind a quarantine exits."""
        if self._basis not in (None, current := self._current_basis()):
            self._basis = current
            in_background(self._scan_after(None))
        first_holders = {q.holders[0].process for q in self._ledger.quarantines if q.holders}
        if first_holders != self._watched:
            self._watched = first_holders
            if self._holder_watch:
                self._holder_watch.cancel()
            self._holder_watch = in_background(self._scan_after(first_holders))

    def warnings(self) -> list[str]:
        found = [f"{_name(h)} holds {file.path} without a lease" for h, file in self._displays]
        if self._undecided:
            found.append(
                f"the GPUs of {_name_first(self._undecided)} go to no new job until the user "
                f"directory says whether uid {self._undecided[0].uids[0]} is exempt"
            )
        if self._unreadable:
            names = _name_first(self._unreadable)
            found.append(f"the last scan for holders could not see all of {names}")
        return found

    async def _scan(self) -> list[Holder]:
        was_enforcing = self._state.enforcing
        gpus, holders = await self._find_holders() if was_enforcing else ([], [])
        holders = self._without_undecided(holders)
        if was_enforcing:
            self._judge(holders, gpus)
        if not self._state.enforcing:
            self._state.lift_automatic_quarantines()
        return holders

    async def _find_holders(self) -> tuple[list[Gpu], list[Holder]]:
        leased = (gpu for lease in self._ledger for gpu in lease.gpus)
        quarantined = (each.gpu for each in self._ledger.quarantines if not each.by_admin)
        gpus = [*quarantined, *leased, *self._gpus.last_seen]
        holders = await self._scanner.scan(gpus) if gpus else []
        rest = max(_REST_FACTOR * self._scanner.cpu_seconds, _LEAST_REST_SECONDS)
        self._rests_until = now() + min(rest, _MOST_REST_SECONDS)
        if holders:
            holders = await in_thread(self._that_count, holders, list(self._ledger))
        return gpus, await self._with_user_names(holders)

    def _that_count(self, holders: list[Holder], leases: list[Lease]) -> list[Holder]:
        """Runs in a thread, and leaves few holders for the event loop, even of thousands."""

        def counts(holder: Holder) -> bool:
            if rights.is_routine(holder, leases):
                return False
            is_exempt = self._state.is_exempt(holder)
            if self._processes.is_alive(holder.process):
                # A scheduler's helper may open every GPU, and only then move into a job's cgroup.
                return not (is_exempt and self._processes.is_a_schedulers(holder.process))
            # It has exited since, but may have left the GPU to a child. The next scan shows that.
            is_watched = any(each.covers(holder.cgroup) for each in leases if not each.enforced)
            return not (holder.dying or holder.opaque or is_watched or is_exempt)

        named = {h.process for each in self._ledger.quarantines for h in each.holders}
        return rights.thinned(filter(counts, holders), named)

    async def _with_user_names(self, holders: list[Holder]) -> list[Holder]:
        """Asks the directory only about those that a quarantine may have to name."""
        names = {lease.uid: lease.user for lease in self._ledger}
        uids = {
            each.uids[0] for each in holders if each.devices and not self._state.is_exempt(each)
        }
        unnamed = list(uids - names.keys())
        names |= zip(unnamed, await asyncio.gather(*map(self._users.name, unnamed)), strict=True)
        return [replace(holder, user=names.get(holder.uids[0])) for holder in holders]

    def _without_undecided(self, holders: list[Holder]) -> list[Holder]:
        """Sets aside the holders outside leases whom the directory may yet show to be exempt."""
        leases = list(self._ledger)
        named = {h.process for each in self._ledger.quarantines for h in each.holders}
        self._undecided = [
            holder
            for holder in holders
            if self._exempt_users.may_be_exempt(holder.uids[0])
            and not (holder.process in named or holder.dying or self._state.is_exempt(holder))
            and not any(lease.covers(holder.cgroup) for lease in leases)
        ]
        self._has_scanned.set()
        undecided = {holder.process for holder in self._undecided}
        return [holder for holder in holders if holder.process not in undecided]

    def _judge(self, holders: list[Holder], gpus: list[Gpu]) -> None:
        self._state.judge(holders, gpus)
        leases = list(self._ledger)
        self._displays = rights.on_displays(holders, gpus, leases, self._state.is_exempt)
        # An exit takes a moment. One that two scans have met is stuck.
        opaque = [holder for holder in holders if holder.opaque]
        self._unreadable = [h for h in opaque if not h.dying or h.process in self._were_opaque]
        self._were_opaque = {holder.process for holder in opaque}

    def _current_basis(self) -> object:
        """Who is exempt, and what is fenced: a newly fenced device may have holders too."""
        return self._state.exempt_uids, self._state.exempt_cgroups, self._gpus.fenced

    async def _scan_after(self, exit_among: Iterable[ProcessId] | None) -> None:
        if exit_among is not None:
            await self._processes.first_exit_of(exit_among)
            # A holder that keeps forking and exiting must not keep us scanning.
            await asyncio.sleep(self._follows_exits_at - now())
            self._follows_exits_at = now() + _SECONDS_BETWEEN_EXITS
        with logging_errors():
            await self.scan()


def _name(holder: Holder) -> str:
    return f"pid {holder.process.pid} ({holder.command})"


def _name_first(holders: Sequence[Holder]) -> str:
    return _name(holders[0]) + (f" and {len(holders) - 1} more" if len(holders) > 1 else "")
