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

from ...background import in_background, in_thread
from ...coalesce import SharedCall
from ...errors import GpufenceError, JobEndedError, RefusedError, UnusableGpuError, describe
from ...ledger.obstacles import BlockedError
from ...model import Cgroup, Lease, Miss, ProcessId, is_within
from ...node import processes
from ...node.arrivals import Arrival
from ...node.members import members
from ...node.pauser import Orders
from ..api import Job
from ..new_cgroups import NewCgroups
from ..services import Daemon
from . import NAME, starters
from .advertiser import StartdAdvertiser
from .jobs import HtcondorJobs
from .leases import HtcondorLeases
from .startd import Startd
from .wiring import Wiring

_READING_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 600
_WRAPPER_SECONDS = 5  # by when a wrapper, if there is one, has asked
_YOUNG_SECONDS = 60  # a job that is older has work to lose, and is never sent back
_SEND_BACK_SECONDS = 15
_FIX = "run: gpufence integrate htcondor --write"
_PARENT_FIX = "set it in DOCKER_EXTRA_ARGUMENTS instead"

log = logging.getLogger(__name__)


@dataclass
class _Starter:
    """What is known of one starter and its job."""

    slot: str
    may_lack_wrapper: bool = False
    began_unfenced: bool = False  # it is older than enforcement on this node
    has_had_lease: bool = False
    is_reported: bool = True  # False while the daemon waits to see whether a wrapper asks
    is_settled: bool = False  # its job has no GPU, or an admin has released it
    children: set[ProcessId] = field(default_factory=set)  # those that are yet to be looked at
    look: asyncio.Task[None] | None = None


class HtcondorWatch:
    """Follows the startds and their starters, and leases the jobs that ran no wrapper."""

    def __init__(
        self,
        jobs: HtcondorJobs,
        daemon: Daemon,
        leases: HtcondorLeases,
        advertiser: StartdAdvertiser,
    ) -> None:
        self._jobs = jobs
        self._daemon = daemon
        self._ledger = daemon.state.ledger
        self._missed = daemon.missed
        self._leases = leases
        self._advertiser = advertiser
        self._wirings: dict[Startd, Wiring | None] = {}
        self._last_wirings: list[Wiring] = []  # they stand while the startd restarts
        self._starters: dict[ProcessId, _Starter] = {}
        self._readings = SharedCall(self._read_wirings)
        self._reading: asyncio.Task[None] | None = None
        self._new_cgroups = NewCgroups(daemon.hierarchy, self._lease_early)
        jobs.unfenced_starters = self._unfenced_starters

    async def start(self, node_was_open: bool) -> None:
        """Finds the starters that are already there. Some may still be transferring their input."""
        await self._find_startds()
        await self._list_starters()
        for each in self._starters.values():
            each.began_unfenced |= node_was_open
        self.note_leases()
        if self._wirings:
            await asyncio.wait([in_background(self._readings.result())], timeout=_READING_SECONDS)

    async def look(self, arrivals: Sequence[Arrival]) -> None:
        for process, parent, program, _ in arrivals:
            if program == "condor_startd":
                self._meet(process)
            elif program == "condor_starter" and parent and self._jobs.startd(parent):
                with contextlib.suppress(RefusedError, ProcessLookupError):
                    slot = starters.slot_name(processes.command_line(process))
                    self._starters.setdefault(process, _Starter(slot))
        if children := [each for each in arrivals if each.parent in self._starters]:
            for child in await in_thread(_past_the_wrapper, children):
                assert child.parent
                self._starters[child.parent].children.add(child.process)
        self._forget_the_dead()
        self._read_changed_wirings()
        self.note_leases()
        self._give_orders()
        for starter, known in self._starters.items():
            is_idle = known.look is None or known.look.done()
            if known.children and is_idle and not known.is_settled:
                known.look = in_background(self._look_at_children(starter, known))

    def _unfenced_starters(self) -> list[ProcessId]:
        """One may still be pulling its image, and its container will meet no wrapper."""
        return [
            starter
            for starter, known in self._starters.items()
            if known.began_unfenced and not (known.has_had_lease or known.is_settled)
        ]

    async def _find_startds(self) -> None:
        for process in await in_thread(starters.running_startds):
            self._meet(process)

    def _meet(self, process: ProcessId) -> None:
        if startd := self._jobs.startd(process):
            self._wirings.setdefault(startd, None)

    async def _list_starters(self) -> None:
        for startd in list(self._wirings):
            for starter, slot in (await in_thread(starters.of_startd, startd.process)).items():
                self._starters.setdefault(starter, _Starter(slot))

    def _forget_the_dead(self) -> None:
        self._wirings = {s: w for s, w in self._wirings.items() if processes.is_alive(s.process)}
        reported = (starter for starter, known in self._starters.items() if known.is_reported)
        for starter in [each for each in reported if not processes.is_alive(each)]:
            del self._starters[starter]
            self._leases.awaited_wrappers.remove(starter)
            self._missed.forget_failure(starter)

    def note_leases(self) -> None:
        """A job that has had a lease, and has lost it, was released or evicted."""
        for lease in (each for each in self._ledger if each.origin == NAME):
            if lease.owner and lease.slot:
                known = self._starters.setdefault(lease.owner, _Starter(lease.slot))
                known.may_lack_wrapper |= not lease.enforced and self._daemon.state.enforcing
                known.has_had_lease |= not lease.provisional

    def _read_changed_wirings(self) -> None:
        async def read_if_changed() -> None:
            wirings = list(self._wirings.values())
            if any([not each or await each.is_outdated() for each in wirings]):
                await self._readings.result()

        if self._wirings and (self._reading is None or self._reading.done()):
            self._reading = in_background(read_if_changed())

    def _give_orders(self) -> None:
        """Says which new cgroups to pause: those of any starter that may not have our wrapper."""
        wirings = list(filter(None, self._wirings.values())) or self._last_wirings
        self._last_wirings = wirings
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
            unread = await Wiring.unread(last)
            try:
                self._wirings[startd] = wiring = await Wiring.read(startd)
            except (GpufenceError, OSError) as error:
                log.warning("cannot read HTCondor's configuration: %s", describe(error))
                self._wirings[startd] = unread
                continue
            for starter, slot in (await in_thread(starters.of_startd, startd.process)).items():
                began = time.time() - processes.seconds_since(starter.started)
                known = self._starters.setdefault(starter, _Starter(slot))
                known.may_lack_wrapper |= bool(last or wiring.flaw) or began < wiring.last_change
        self._give_orders()

    async def _lease_early(self, cgroup: Cgroup) -> None:
        """The cgroup is frozen meanwhile, as a rule before the job's first instruction."""
        if not any(processes.is_alive(startd.process) for startd in self._wirings):
            await self._find_startds()
        self._read_changed_wirings()
        await self._list_starters()
        slots = {starter: known.slot for starter, known in self._starters.items()}
        own = [each for each, slot in slots.items() if starters.is_named_for(cgroup.path, slot)]
        if not own:
            return
        starter = max(own, key=lambda each: each.started)
        known = self._starters[starter]
        known.may_lack_wrapper = True
        job = Job(starter, known.slot, cgroup)
        uid = starters.job_uid(starter)
        try:
            lease = await self._lease(job, known, uid, is_early=True)
        except (BlockedError, UnusableGpuError) as error:
            if not known.children:
                await self._refuse(starter, uid, error)
            return
        if lease:
            known.is_reported = False
            in_background(self._report_unless_wrapper_asks(starter, known, lease))
            await self._send_back_if_denied(job, lease)

    async def _refuse(self, starter: ProcessId, uid: int, error: Exception) -> None:
        """The job must not begin without its GPUs, nor come straight back."""
        await self._advertiser.note_refusal(starter, uid, error)
        if not self._advertiser.has_listener:
            await asyncio.sleep(_SEND_BACK_SECONDS)  # nothing tells the startd to keep it away
        starters.send_job_back(starter)

    async def _send_back_if_denied(self, job: Job, lease: Lease) -> None:
        assert job.owner
        if await self._was_denied(job.cgroup, lease):
            log.warning("sending %s back to the queue: it asked for a GPU too early", lease)
            starters.send_job_back(job.owner)

    async def _was_denied(self, cgroup: Cgroup, lease: Lease) -> bool:
        """Whether the lease came too late, as it can when many jobs start on a busy node."""

        def has_begun() -> bool:
            return not all(map(starters.is_before_its_job, members(self._jobs.hierarchy, cgroup)))

        return await in_thread(has_begun) and await self._daemon.leases.was_denied(lease, cgroup)

    async def _report_unless_wrapper_asks(
        self, starter: ProcessId, known: _Starter, lease: Lease
    ) -> None:
        await asyncio.sleep(_WRAPPER_SECONDS)
        if self._leases.awaited_wrappers.is_silent(starter):
            self._report(lease, known)
        known.is_reported = True

    async def _look_at_children(self, starter: ProcessId, known: _Starter) -> None:
        """A child stays on the list for as long as its job's lease cannot be had."""
        for child in list(known.children):
            try:
                job = await in_thread(self._jobs.job_behind, child, starter)
                uid = processes.credentials(child).uids[0]
            except (RefusedError, OSError):
                known.children.discard(child)  # it has exited, or is a plugin outside the job
                continue
            if job:  # or else its container is still starting
                with contextlib.suppress(GpufenceError, OSError):
                    await self._look_at_job(job, known, job.uid or uid, child)
                    known.children.discard(child)

    async def _look_at_job(self, job: Job, known: _Starter, uid: int, child: ProcessId) -> None:
        assert job.owner
        before = self._ledger.owned_by(job.owner)
        if lease := await self._lease(job, known, uid):
            if self._reading:  # it may be about to find the cause
                await asyncio.wait([self._reading], timeout=_READING_SECONDS)
            self._report(lease, known, is_container=job.uid is not None)
        elif job.uid and before and job.cgroup not in before.cgroups:
            lease = before
            cause = f"the site's own DOCKER has replaced --cgroup-parent; {_PARENT_FIX}"
            self._missed.report(lease, Miss.SKIPPED_HOOK, cause)
        was_fenced = self._daemon.state.enforcing and not known.began_unfenced
        is_young = processes.seconds_since(child.started) < _YOUNG_SECONDS
        if lease and is_young and (lease.enforced or (job.uid and was_fenced)):
            await self._send_back_if_denied(job, lease)

    async def _lease(
        self, job: Job, known: _Starter, uid: int, is_early: bool = False
    ) -> Lease | None:
        """Returns the job's lease, if it is new."""
        assert job.owner
        if known.is_settled or (known.has_had_lease and not self._ledger.owned_by(job.owner)):
            known.is_settled = True
            return None
        # A container in an exempt cgroup may have opened every GPU already.
        exempt = (each.rstrip("/") for each in self._daemon.state.config.exempt_cgroups if job.uid)
        is_open = known.began_unfenced or any(is_within(job.cgroup.path, each) for each in exempt)
        try:
            lease = await self._leases.lease_unasked(job, uid, not is_open, is_early)
        except JobEndedError:
            return None
        except (BlockedError, UnusableGpuError) as error:
            self._missed.note_failure(job.owner, f"the job in {job.slot}", error)
            raise
        self._missed.forget_failure(job.owner)
        known.is_settled = not self._ledger.owned_by(job.owner)
        return lease

    def _report(self, lease: Lease, known: _Starter, is_container: bool = False) -> None:
        if known.began_unfenced:
            return
        wirings = filter(None, self._wirings.values())
        flaws = (each.docker_flaw if is_container else each.flaw for each in wirings)
        if flaw := next(filter(None, flaws), None):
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


def _past_the_wrapper(children: Sequence[Arrival]) -> list[Arrival]:
    return [each for each in children if not starters.is_before_its_job(each.process)]
