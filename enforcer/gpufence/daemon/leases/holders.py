"""Has the node scanned for holders, and keeps the automatic quarantines true to what is found."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ...background import in_background, in_thread, logging_errors
from ...coalesce import SharedCall
from ...errors import GpufenceError, describe
from ...gpu import Device, DeviceFile, Gpu
from ...ledger import rights
from ...model import Holder, Lease, ProcessId, Quarantine, State
from ...scan.child import ScannerChild
from ...timeouts import now
from ..watch.exempt_users import ExemptUsers
from ..watch.gpus import GpuWatch
from ..watch.users import Users
from .doubts import Doubts, Evidence
from .processes import JobProcesses
from .reviews import Reviews
from .state import LeaseState

# At rest there is a scan at each tick, unless that would take over a fiftieth of a core.
_REST_FACTOR, _MOST_REST_SECONDS = 50, 300
_REREAD_SECONDS = 30  # reading the driver's files can wake a GPU
_SECONDS_BETWEEN_EXITS = 1


class HolderScans:
    """Decides when to scan, and which of the holders count."""

    def __init__(
        self,
        state: LeaseState,
        scanner: ScannerChild,
        doubts: Doubts,
        gpus: GpuWatch,
        processes: JobProcesses,
        users: Users,
        exempt_users: ExemptUsers,
    ) -> None:
        self._state = state
        self._ledger = state.ledger
        self._scanner = scanner
        self._doubts = doubts
        self._gpus = gpus
        self._processes = processes
        self._users = users
        self._exempt_users = exempt_users
        self._scans = SharedCall(self._scan)
        self._rests_until = self._rereads_at = self._follows_exits_at = 0.0
        self._basis: object = None  # of the last scan's verdict
        self._unreadable: list[Holder] = []  # the last scan could not see into them
        self._were_opaque: set[ProcessId] = set()
        self._displays: list[tuple[Holder, DeviceFile]] = []  # held without a right, but harmless
        self._undecided: list[Holder] = []  # the directory has yet to say whether they are exempt
        self._reviews = Reviews(state, doubts)
        self._scanned: list[Gpu] = []
        self.holders: list[Holder] = []  # those of the last scan that may matter
        self.on_scan: Callable[[Sequence[Holder]], None] = lambda _: None  # with every holder
        self._has_scanned = asyncio.Event()
        self._watched: set[ProcessId] = set()
        self._holder_watch: asyncio.Task[None] | None = None

    async def first_scan(self, is_unproven: bool) -> None:
        """Finds whoever opened a GPU while it was open to them. Grants must wait for this.

        Unless `is_unproven`, a GPU that was free behind the guard is not doubted.
        """
        self._basis = None
        try:
            gpus = await self._gpus.gpus()
            basis = self._current_basis()
            self._reviews.distrust(gpus if is_unproven else ())
            await self.scan()
        except (GpufenceError, OSError) as error:
            basis = self._current_basis()
            if self._state.enforcing:
                self._state.doubt(self._gpus.last_seen, describe(error))
        self._basis = basis
        self.follow()

    async def tick(self) -> None:
        # No event tells of a holder that closes its descriptor.
        in_doubt = self._undecided or self._reviews.gpus()
        if in_doubt or now() >= self._rests_until:
            if in_doubt or now() >= self._rereads_at:
                self._rereads_at = now() + _REREAD_SECONDS
                await self._gpus.gpus()
            await self.scan()

    async def scan(self) -> Evidence:
        """Returns after a scan that begins after this call."""
        return await self._scans.result()

    async def until_decided(self, gpus: Sequence[Gpu]) -> None:
        """Waits while one of these GPUs is unproven, or has a holder that may be exempt."""
        while any(
            any(holder.holds(gpu) for holder in self._undecided)
            or any(Quarantine(each, "").covers(gpu) for each in self._held_back)
            for gpu in gpus
        ):
            self._has_scanned.clear()
            await self._has_scanned.wait()

    @property
    def _held_back(self) -> list[Gpu]:
        """The unproven GPUs. During the first scan the whole queue waits instead."""
        return [] if self._basis is None else list(self._reviews.unproven)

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
        if self._held_back:
            names = ", ".join(str(gpu) for gpu in self._held_back if not gpu.mig)
            found.append(f"no new job gets {names or 'a GPU'} until a scan shows no holder there")
        if self._unreadable:
            names = _name_first(self._unreadable)
            found.append(f"the last scan for holders could not see all of {names}")
        return found

    async def _scan(self) -> Evidence:
        evidence = Evidence({}, [], {})
        try:
            if was_enforcing := self._state.enforcing:
                evidence = await self._find_holders()
        except (GpufenceError, OSError) as error:
            unproven, self._reviews.unproven = self._reviews.unproven, {}
            self._state.doubt(unproven, describe(error))
            self._has_scanned.set()
            raise
        shared = frozenset[Device]().union(*evidence.keepers.values())
        trimmed = (_without(shared, each) for each in evidence.holders)
        self.holders = self._without_undecided([h for h in trimmed if h.devices or h.opaque])
        may_be_exempt = self._exempt_users.may_be_exempt
        evidence = evidence._replace(
            holders=[each for each in evidence.holders if not may_be_exempt(each.uids[0])]
        )
        standing = self._reviews.note(evidence)
        if was_enforcing:
            self._note_warnings()
        if was_enforcing or not self._state.enforcing:  # or else enforcement has just begun
            self._judge(standing)
            self._reviews.start(evidence, self._has_scanned.set)
        return evidence

    async def _find_holders(self) -> Evidence:
        """Looks for the files that can keep memory only while a GPU may change hands."""
        doubted = self._reviews.gpus()
        gpus = [
            *doubted,
            *(gpu for each in self._ledger for gpu in each.gpus),
            *self._gpus.last_seen,
        ]
        is_changing = doubted or any(each.state is State.CLEARING for each in self._ledger)
        keepers = await self._doubts.keepers() if is_changing else {}
        shared = frozenset[Device]().union(*keepers.values())
        holders = await self._scanner.scan(gpus, shared) if gpus else []
        self.on_scan(holders)
        rest = _REST_FACTOR * self._scanner.cpu_seconds
        self._rests_until = now() + min(rest, _MOST_REST_SECONDS)
        by_pid: dict[int, Holder] = {}
        if holders:
            holders, by_pid = await in_thread(self._that_count, holders, list(self._ledger), shared)
        holders = await self._with_user_names(holders)
        self._scanned = gpus
        return Evidence(keepers, holders, by_pid)

    def _that_count(
        self, holders: list[Holder], leases: list[Lease], shared: frozenset[Device]
    ) -> tuple[list[Holder], dict[int, Holder]]:
        """Runs in a thread. Returns few holders for the event loop, and all of them by pid."""

        def counts(holder: Holder) -> bool:
            if rights.is_routine(_without(shared, holder), leases):
                return False
            is_exempt = self._state.is_exempt(holder)
            if self._processes.is_alive(holder.process):
                # A scheduler's helper may open every GPU, and only then move into a job's cgroup.
                return not (is_exempt and self._processes.is_a_schedulers(holder.process))
            # It has exited since, but may have left the GPU to a child. The next scan shows that.
            is_watched = any(each.covers(holder.cgroup) for each in leases if not each.enforced)
            return not (holder.dying or holder.opaque or is_watched or is_exempt)

        named = {h.process for each in self._ledger.quarantines for h in each.holders}
        by_pid = {holder.process.pid: holder for holder in holders if counts(holder)}
        return rights.thinned(by_pid.values(), named), by_pid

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

    def _judge(self, doubts: list[Quarantine]) -> None:
        if self._state.enforcing:
            self._state.judge(self.holders, self._scanned, doubts)
        else:
            self._state.lift_automatic_quarantines()

    def _note_warnings(self) -> None:
        holders, leases = self.holders, list(self._ledger)
        self._displays = rights.on_displays(holders, self._scanned, leases, self._state.is_exempt)
        # An exit takes a moment. One that two scans have met is stuck.
        opaque = [holder for holder in holders if holder.opaque]
        self._unreadable = [h for h in opaque if not h.dying or h.process in self._were_opaque]
        self._were_opaque = {holder.process for holder in opaque}

    def _current_basis(self) -> object:
        """Who is exempt, and what is fenced: a newly fenced device may have holders too."""
        state = self._state
        containers = state.exempt_containers, state.config.exempt_users_in_containers
        return state.exempt_uids, state.exempt_cgroups, containers, self._gpus.fenced

    async def _scan_after(self, exit_among: Iterable[ProcessId] | None) -> None:
        if exit_among is not None:
            await self._processes.first_exit_of(exit_among)
            # A holder that keeps forking and exiting must not keep us scanning.
            await asyncio.sleep(self._follows_exits_at - now())
            self._follows_exits_at = now() + _SECONDS_BETWEEN_EXITS
        with logging_errors():
            await self.scan()


def _without(devices: frozenset[Device], holder: Holder) -> Holder:
    return replace(holder, devices=tuple(each for each in holder.devices if each not in devices))


def _name(holder: Holder) -> str:
    return f"pid {holder.process.pid} ({holder.command})"


def _name_first(holders: Sequence[Holder]) -> str:
    return _name(holders[0]) + (f" and {len(holders) - 1} more" if len(holders) > 1 else "")
