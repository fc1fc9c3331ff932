"""Finds HTCondor's jobs that have GPUs and did not run the wrapper, and leases them.

While the configuration is known to be sound, this only looks at each job once, a few seconds after
its start. Otherwise each new job is paused at the making of its cgroup, until the startd has said
which GPUs it has.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import GpufenceError, JobEndedError, RefusedError, UnusableGpuError, describe
from ..fence import Fence
from ..model import Cgroup, Lease, Miss, ProcessId
from ..node import processes
from ..node.arrivals import Arrival
from ..node.cgroups import Hierarchy
from ..node.members import members
from ..node.pauser import Orders
from ..schedulers import Job
from ..schedulers.htcondor import Htcondor, starters
from ..schedulers.htcondor.startd import Startd
from ..schedulers.htcondor.wiring import Wiring
from ..sharing import SharedCall
from .events import in_background
from .handover import BlockedError
from .htcondor_jobs import HtcondorJobs
from .keeper import Keeper
from .missed_jobs import MissedJobs
from .new_cgroups import NewCgroups

_FIRST_READING_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 600
_WRAPPER_SECONDS = 5  # by when a wrapper, if there is one, has asked
_FIX = "run: gpufence integrate htcondor --write"

log = logging.getLogger(__name__)


@dataclass
class _Starter:
    """What is known of one starter and its job."""

    slot: str
    may_lack_wrapper: bool = False
    began_unfenced: bool = False  # it is older than enforcement on this node
    has_had_lease: bool = False
    is_settled: bool = False  # its job has no GPU, or an admin has released it
    children: set[ProcessId] = field(default_factory=set)  # those that are yet to be looked at
    look: asyncio.Task[None] | None = None


class HtcondorWatch:
    """The net under HTCondor's wrapper."""

    def __init__(
        self,
        hierarchy: Hierarchy,
        fence: Fence,
        keeper: Keeper,
        htcondor: Htcondor,
        jobs: HtcondorJobs,
        missed: MissedJobs,
    ) -> None:
        self._hierarchy = hierarchy
        self._fence = fence
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._htcondor = htcondor
        self._jobs = jobs
        self._missed = missed
        self._wirings: dict[Startd, Wiring | None] = {}
        self._starters: dict[ProcessId, _Starter] = {}
        self._readings = SharedCall(self._read_wirings)
        self._reading: asyncio.Task[None] | None = None
        self._new_cgroups = NewCgroups(self._lease_early)
        keeper.after_each_commit(self._note_leases)

    async def start(self, node_was_open: bool) -> None:
        """Finds the starters that are already there. Some may still be transferring their input."""
        for process in filter(starters.is_startd, processes.everyone()):
            self._meet(process)
        self._list_starters()
        for each in self._starters.values():
            each.began_unfenced |= node_was_open
        self._note_leases()
        if self._wirings:
            await asyncio.wait(
                [in_background(self._readings.result())], timeout=_FIRST_READING_SECONDS
            )

    def look(self, arrivals: Sequence[Arrival]) -> None:
        """On the timer, with the processes that are new since the last call."""
        for process, parent, program in arrivals:
            if program == "condor_startd":
                self._meet(process)
            elif program == "condor_starter" and parent and self._htcondor.startd(parent):
                with contextlib.suppress(RefusedError, ProcessLookupError):
                    slot = starters.slot_name(processes.command_line(process))
                    self._starters.setdefault(process, _Starter(slot))
        for process, parent, _ in arrivals:
            if parent in self._starters and not starters.is_before_its_job(process):
                self._starters[parent].children.add(process)
        self._forget_the_dead()
        self._read_changed_wirings()
        self._note_leases()
        self._give_orders()
        for starter, known in self._starters.items():
            is_idle = known.look is None or known.look.done()
            if known.children and is_idle and not known.is_settled:
                known.look = in_background(self._look_at_children(starter, known))

    def _meet(self, process: ProcessId) -> None:
        if startd := self._htcondor.startd(process):
            self._wirings.setdefault(startd, None)

    def _list_starters(self) -> None:
        for startd in self._wirings:
            for starter, slot in starters.of_startd(startd.process).items():
                self._starters.setdefault(starter, _Starter(slot))

    def _forget_the_dead(self) -> None:
        self._wirings = {s: w for s, w in self._wirings.items() if processes.is_alive(s.process)}
        for starter in [each for each in self._starters if not processes.is_alive(each)]:
            del self._starters[starter]
            self._missed.forget_failure(starter)

    def _note_leases(self) -> None:
        """A job that has had a lease, and has lost it, was released or evicted."""
        for lease in (each for each in self._ledger if each.origin == self._htcondor.name):
            if lease.owner and lease.slot:
                known = self._starters.setdefault(lease.owner, _Starter(lease.slot))
                known.may_lack_wrapper |= not lease.enforced and self._keeper.enforcing
                known.has_had_lease |= not lease.provisional

    def _read_changed_wirings(self) -> None:
        is_due = any(not each or each.is_outdated for each in self._wirings.values())
        if is_due and (self._reading is None or self._reading.done()):
            self._reading = in_background(self._readings.result())

    def _give_orders(self) -> None:
        """Says which new cgroups to pause: those of any starter that may not have our wrapper."""
        wirings = list(filter(None, self._wirings.values()))
        doubted = (s for s in self._starters.values() if s.may_lack_wrapper and not s.is_settled)
        orders = Orders(
            parents=sorted({parent for each in wirings for parent in each.job_parents}),
            seconds=_LONGEST_PAUSE_SECONDS,
            always=any(each.flaw for each in wirings),
            name_parts=sorted({f"_{each.slot}@" for each in doubted}),
            changes={path: at for each in wirings for path, at in each.changes.items()},
        )
        self._new_cgroups.follow(orders)

    async def _read_wirings(self) -> None:
        for startd, last in list(self._wirings.items()):
            unread = Wiring.unread(last)
            try:
                self._wirings[startd] = wiring = await Wiring.read(startd)
            except (GpufenceError, OSError) as error:
                log.warning("cannot read HTCondor's configuration: %s", describe(error))
                self._wirings[startd] = unread
                continue
            for starter, slot in starters.of_startd(startd.process).items():
                began = time.time() - processes.seconds_since(starter.started)
                known = self._starters.setdefault(starter, _Starter(slot))
                known.may_lack_wrapper |= bool(last or wiring.flaw) or began < wiring.last_change
        self._give_orders()

    async def _lease_early(self, cgroup: Cgroup) -> None:
        """The cgroup is frozen meanwhile, as a rule before the job's first instruction."""
        self._read_changed_wirings()
        self._list_starters()
        slots = {starter: known.slot for starter, known in self._starters.items()}
        own = [each for each, slot in slots.items() if starters.is_named_for(cgroup.path, slot)]
        if not own:
            return
        starter = max(own, key=lambda each: each.started)
        known = self._starters[starter]
        known.may_lack_wrapper = True
        job = Job(starter, known.slot, cgroup)
        try:
            lease = await self._lease(job, known, starters.job_uid(starter))
        except (BlockedError, UnusableGpuError):
            # It must not begin without its GPUs. The wrapper would have it requeued too.
            if not known.children:
                starters.send_job_back(starter)
            return
        if lease:
            self._jobs.awaited_wrappers[starter] = cgroup
            in_background(self._report_unless_wrapper_asks(starter, known, lease))
            if self._was_denied(cgroup, lease):
                log.warning("sending %s back to the queue: it asked for a GPU too early", lease)
                starters.send_job_back(starter)

    def _was_denied(self, cgroup: Cgroup, lease: Lease) -> bool:
        """Whether the freeze came too late, as it can when many jobs start on a busy node."""
        if all(map(starters.is_before_its_job, members(self._hierarchy, cgroup))):
            return False
        ids = {each.id for each in (cgroup, *self._hierarchy.descendants(cgroup.path, 1))}
        denied = {(d.major, d.minor) for d, _ in self._fence.denials() if d.cgroup_id in ids}
        return not denied.isdisjoint(lease.devices)

    async def _report_unless_wrapper_asks(
        self, starter: ProcessId, known: _Starter, lease: Lease
    ) -> None:
        await asyncio.sleep(_WRAPPER_SECONDS)
        if self._jobs.awaited_wrappers.pop(starter, None):
            self._report(lease, known)

    async def _look_at_children(self, starter: ProcessId, known: _Starter) -> None:
        """A child stays on the list for as long as its job's lease cannot be had."""
        for child in list(known.children):
            try:
                job, uid = self._htcondor.job_of(child), processes.credentials(child).uids[0]
            except (RefusedError, OSError):
                known.children.discard(child)  # it has exited, or is a plugin outside the job
                continue
            with contextlib.suppress(GpufenceError, OSError):
                if lease := await self._lease(job, known, uid):
                    self._report(lease, known)
                known.children.discard(child)

    async def _lease(self, job: Job, known: _Starter, uid: int) -> Lease | None:
        """Returns the job's lease, if it is new."""
        assert job.owner
        if known.is_settled or (known.has_had_lease and not self._ledger.owned_by(job.owner)):
            known.is_settled = True
            return None
        try:
            lease = await self._jobs.lease_unasked(job, uid, not known.began_unfenced)
        except JobEndedError:
            return None
        except (BlockedError, UnusableGpuError) as error:
            self._missed.note_failure(job.owner, f"the job in {job.slot}", error)
            raise
        self._missed.forget_failure(job.owner)
        known.is_settled = not self._ledger.owned_by(job.owner)
        return lease

    def _report(self, lease: Lease, known: _Starter) -> None:
        if known.began_unfenced:
            return
        flaw = next((each.flaw for each in self._wirings.values() if each and each.flaw), None)
        if flaw:
            cause = f"HTCondor's configuration lacks gpufence's lines, for {flaw}; {_FIX}"
            self._missed.report(lease, Miss.MISSING_CONFIGURATION, cause)
        elif known.may_lack_wrapper:
            cause = (
                "gpufence's lines were missing from HTCondor's configuration when its starter "
                f"began; to update them in one step, {_FIX}"
            )
            self._missed.report(lease, Miss.MISSING_CONFIGURATION, cause)
        else:
            self._missed.report(lease, Miss.SKIPPED_HOOK, "no wrapper asked; run: gpufence doctor")
