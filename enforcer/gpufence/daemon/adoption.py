"""Brings the ledger in line with the jobs that a scheduler is running."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..errors import RefusedError, SchedulerError
from ..ledger import obstacles
from ..model import Identity, Lease, State
from ..node import processes
from ..node.cgroups import Hierarchy
from ..node.members import find_daemon
from ..schedulers import Assignment, Job, Scheduler, Standing, Verdict, job_members
from ..timeouts import wait_for
from . import users
from .chronicle import chronicle
from .handover import Handovers
from .hardware import hardware
from .keeper import Keeper

# Jobs wait in their hooks meanwhile, and give up after 5 seconds.
_FIRST_ANSWER_SECONDS = 2
_CHECK_SECONDS = 60

log = logging.getLogger(__name__)


class Adoption:
    def __init__(
        self, hierarchy: Hierarchy, keeper: Keeper, handovers: Handovers, scheduler: Scheduler
    ) -> None:
        self._hierarchy = hierarchy
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._handovers = handovers
        self._scheduler = scheduler
        self._checks_at = 0.0
        self._is_starting = True  # the first scan is still to come
        self._unknown_since: dict[Identity, float] = {}

    async def start(self, node_was_open: bool) -> None:
        """Before the guard is armed. On a node that was closed, a job with no lease gets none."""
        self._is_starting = True
        if node_was_open or any(lease.origin == "recovered" for lease in self._ledger):
            for job in self._scheduler.running_jobs():
                with contextlib.suppress(RefusedError):
                    await self._adopt(job, node_was_open)
        if provisional := [lease for lease in self._own_leases() if lease.provisional]:
            try:
                self._settle(await wait_for(self._ask(provisional), _FIRST_ANSWER_SECONDS))
            except (SchedulerError, asyncio.TimeoutError) as error:
                log.warning(
                    "the running jobs' GPUs are not known yet: %s",
                    str(error) or "the scheduler is slow",
                )
        self._is_starting = False

    async def tick(self) -> None:
        leases = self._own_leases()
        is_urgent = self._unknown_since or any(lease.provisional for lease in leases)
        if not leases:
            self._unknown_since = {}
        elif is_urgent or time.monotonic() >= self._checks_at:
            await self.check()

    async def check(self) -> None:
        """Ends the leases of jobs that ended unseen."""
        now = time.monotonic()
        self._checks_at = now + _CHECK_SECONDS
        since, self._unknown_since = self._unknown_since, {}
        is_worth_it = self._scheduler.is_worth_asking_about
        leases = [lease for lease in self._own_leases() if lease.provisional or is_worth_it(lease)]
        standings = await self.ask_about(leases) if leases else {}
        for lease in self._own_leases():
            standing = standings.get(lease.identity)
            if standing and standing.verdict is Verdict.HAS_ENDED:
                self._end(lease, "its job has ended")
            elif standing and standing.verdict is Verdict.IS_UNKNOWN:
                self._unknown_since[lease.identity] = since.get(lease.identity, now)
                # It takes two answers in a row, and the grace.
                is_due = (
                    now - since.get(lease.identity, math.inf) >= self._keeper.config.grace_seconds
                )
                if is_due and self._keeper.kills(lease):
                    self._end(lease, "its scheduler no longer knows it")

    async def ask_about(self, leases: Sequence[Lease]) -> dict[Identity, Standing]:
        standings = await self._ask(leases)
        if self._settle(standings):
            self._keeper.reconcile()
        return standings

    def give_up_recovered(self, job: Job) -> None:
        """A new job in the cgroup of a rebuilt lease: that lease's own job has ended unseen."""
        lease = self._ledger.on_cgroup(job.cgroup.id)
        if lease and lease.origin == "recovered" and lease.state is State.LEASED:
            self._end_without_kill(lease, f"its cgroup has passed to the job in {job.slot}")
            self._keeper.reconcile()

    async def _ask(self, leases: Sequence[Lease]) -> dict[Identity, Standing]:
        gpus = await hardware.gpus()
        unsure = {lease.identity for lease in leases if lease.provisional and hardware.awaits_nvml}
        found = await self._scheduler.standings(leases, gpus)
        # Such a job may own an instance whose name only NVML knows. That is no answer yet.
        return {job: each for job, each in found.items() if each.assignment or job not in unsure}

    def _own_leases(self) -> list[Lease]:
        return [lease for lease in self._ledger.live() if lease.origin == self._scheduler.name]

    def _end(self, lease: Lease, why: str) -> None:
        self._keeper.end(lease, why)
        self._keeper.reconcile()

    async def _adopt(self, job: Job, node_was_open: bool) -> None:
        own = self._ledger.owned_by(job.owner) if job.owner else None
        found = self._ledger.on_cgroup(job.cgroup.id)
        is_recovered = found is not None and found.origin == "recovered"
        if not is_recovered and not node_was_open:
            return
        if found and is_recovered:
            if not self._hierarchy.is_populated(job.cgroup):
                return  # its grants may be an earlier job's
            self._ledger.forget(found.name)
        if own:
            self._handovers.attach(own, job.cgroup, has_begun=True)
            return
        lease = found if found and is_recovered else await self._watched_lease(job)
        lease = replace(lease, owner=job.owner, slot=job.slot, job_id=job.id)
        self._ledger.put(replace(lease, origin=self._scheduler.name, provisional=True))

    async def _watched_lease(self, job: Job) -> Lease:
        """On every GPU, so that none is granted under the job before its scheduler answers."""
        for other in self._ledger.live():
            has_ended = other.owner and not processes.is_alive(other.owner)
            if not has_ended and obstacles.nesting([job.cgroup], other):
                raise RefusedError(f"the job in {job.cgroup.path} is inside {other}")
        if find_daemon(job_members(self._hierarchy, job.cgroup, self._scheduler)):
            raise RefusedError(f"the job in {job.slot} has no cgroup of its own")
        uid = self._hierarchy.owner(job.cgroup.path)
        user, gpus = (
            await users.user_name(uid),
            tuple(g for g in await hardware.gpus() if not g.mig),
        )
        name = f"adopted-{job.owner.pid if job.owner else job.cgroup.id}"
        return Lease(name, "", uid, user, gpus, (job.cgroup,), enforced=False, began=time.time())

    def _settle(self, standings: Mapping[Identity, Standing]) -> bool:
        """Gives provisional leases their jobs' names and GPUs. Returns whether any changed."""
        before = list(self._ledger)
        for lease in self._ledger.live():
            standing = standings.get(lease.identity) if lease.provisional else None
            if standing is None:
                continue
            is_running = standing.verdict in (Verdict.RUNS, Verdict.YIELDS)
            if standing.assignment and (standing.assignment.gpus or is_running):
                self._assign(lease, standing.assignment)
            elif is_running:
                log.warning("cannot tell which GPUs %s owns", lease)
                gpus = lease.gpus if lease.enforced else ()
                self._ledger.put(replace(lease, gpus=gpus, provisional=False))
        return list(self._ledger) != before

    def _assign(self, lease: Lease, assignment: Assignment) -> None:
        if lease.enforced and not all(map(lease.holds, assignment.gpus)):
            assignment = replace(assignment, gpus=lease.gpus)  # CUDA has numbered these
        # It may have opened one meanwhile, so a scan must come before the next grant.
        if not assignment.gpus and not self._is_starting:
            self._end_without_kill(lease, "the job in its cgroup owns no GPU")
            return
        self._ledger.forget(lease.name)
        if assignment.gpus:
            names = (assignment.job_id, f"{assignment.job_id}@{lease.slot}", lease.name)
            name = next(name for name in names if not self._ledger.get(name))
            gpus, shared = assignment.gpus, assignment.shared
            lease = replace(lease, name=name, gpus=gpus, shared=shared, provisional=False)
            if assignment.uid is not None:
                lease = replace(lease, uid=assignment.uid, user=assignment.user)
            self._ledger.put(lease)
            chronicle.adopted(lease)

    def _end_without_kill(self, lease: Lease, why: str) -> None:
        self._keeper.end(lease, why)
        self._ledger.record_kill(lease.name, ())
