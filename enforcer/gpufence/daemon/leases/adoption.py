"""Brings the ledger in line with the jobs that a scheduler is running."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...background import in_thread
from ...errors import RefusedError, SchedulerError
from ...ledger import obstacles
from ...model import Identity, Lease, State
from ...node.members import members
from ...schedulers.api import Assignment, Job, Jobs, JobState, Verdict
from ...timeouts import now, wait_for
from ..audit.log import AuditLog
from ..watch.gpus import GpuWatch
from ..watch.users import Users
from .processes import JobProcesses
from .queue import LeaseQueue
from .state import LeaseState

# Jobs wait in their hooks meanwhile, and give up after 5 seconds.
_FIRST_ANSWER_SECONDS = 2
_CHECK_SECONDS = 60

log = logging.getLogger(__name__)


class Adoption:
    """Leases one scheduler's jobs that began unfenced, and ends the leases of its ended jobs."""

    def __init__(
        self,
        jobs: Jobs,
        state: LeaseState,
        queue: LeaseQueue,
        processes: JobProcesses,
        gpus: GpuWatch,
        users: Users,
        audit_log: AuditLog,
    ) -> None:
        self._jobs = jobs
        self._state = state
        self._ledger = state.ledger
        self._queue = queue
        self._processes = processes
        self._gpus = gpus
        self._users = users
        self._audit_log = audit_log
        self._checks_at = 0.0
        self._is_starting = True  # the first scan is still to come
        self._unknown_since: dict[Identity, float] = {}

    async def start(self, node_was_open: bool) -> None:
        """Call it before enforcement begins. On a node that was closed, it gives no new lease."""
        self._is_starting = True
        if node_was_open or any(lease.origin == "recovered" for lease in self._ledger):
            for job in await in_thread(self._jobs.running):
                with contextlib.suppress(RefusedError):
                    await self._adopt(job, node_was_open)
        if provisional := [lease for lease in self._own_leases() if lease.provisional]:
            try:
                await wait_for(self.ask_about(provisional), _FIRST_ANSWER_SECONDS)
            except (SchedulerError, asyncio.TimeoutError) as error:
                cause = str(error) or "the scheduler is slow"
                log.warning("the running jobs' GPUs are not known yet: %s", cause)
        self._is_starting = False

    async def tick(self) -> None:
        leases = self._own_leases()
        is_urgent = self._unknown_since or any(lease.provisional for lease in leases)
        if not leases:
            self._unknown_since = {}
        elif is_urgent or now() >= self._checks_at:
            await self.check()

    async def check(self) -> None:
        """Ends the leases of jobs that ended unseen."""
        asked_at = now()
        self._checks_at = asked_at + _CHECK_SECONDS
        since, self._unknown_since = self._unknown_since, {}
        leases = await self._worth_asking_about(self._own_leases())
        states = await self.ask_about(leases) if leases else {}
        for lease in self._own_leases():
            state = states.get(lease.identity)
            if state and state.verdict is Verdict.HAS_ENDED:
                self._state.end(lease, "its job has ended")
            elif state and state.verdict is Verdict.IS_UNKNOWN:
                self._unknown_since[lease.identity] = since.get(lease.identity, asked_at)
                # It takes two such answers in a row, and the grace.
                unknown_for = asked_at - since.get(lease.identity, math.inf)
                if unknown_for >= self._state.config.grace_seconds and self._state.kills(lease):
                    self._state.end(lease, "its scheduler no longer knows it")

    async def ask_about(self, leases: Sequence[Lease]) -> dict[Identity, JobState]:
        """Asks the scheduler, and gives provisional leases their jobs' names and GPUs."""
        gpus = await self._gpus.gpus()
        unsure = {each.identity for each in leases if each.provisional and self._gpus.awaits_nvml}
        found = await self._jobs.states(leases, gpus)
        # Such a job may own an instance whose name only NVML knows. That is no answer yet.
        states = {job: each for job, each in found.items() if each.assignment or job not in unsure}
        self._settle(states)
        return states

    def give_up_recovered(self, job: Job) -> None:
        """A new job is in the cgroup of a rebuilt lease, so that lease's job has ended unseen."""
        lease = self._ledger.on_cgroup(job.cgroup.id)
        if lease and lease.origin == "recovered" and lease.state is State.LEASED:
            self._state.end(lease, f"its cgroup has passed to the job in {job.slot}", kills=False)

    def _own_leases(self) -> list[Lease]:
        return self._ledger.live(self._jobs.name)

    async def _worth_asking_about(self, leases: list[Lease]) -> list[Lease]:
        is_worth_it = self._jobs.is_worth_asking_about
        return await in_thread(lambda: [e for e in leases if e.provisional or is_worth_it(e)])

    async def _adopt(self, job: Job, node_was_open: bool) -> None:
        own = self._ledger.owned_by(job.owner) if job.owner else None
        found = self._ledger.on_cgroup(job.cgroup.id)
        recovered = found if found and found.origin == "recovered" else None
        if not (recovered or node_was_open):
            return
        if recovered and not (job.is_awaited or self._processes.is_populated(recovered)):
            return  # its grants may be an earlier job's
        if own:
            await self._queue.attach(own, job.cgroup, has_begun=True, instead_of=recovered)
            return
        name = None if job.uid is None else await self._users.name(job.uid)
        lease = recovered or await self._watched_lease(job)
        uid, user = job.uid or lease.uid, name or lease.user
        lease = replace(lease, owner=job.owner, slot=job.slot, job_id=job.id, uid=uid, user=user)
        self._state.put(replace(lease, origin=self._jobs.name, provisional=True))

    async def _watched_lease(self, job: Job) -> Lease:
        """Makes a lease on every GPU, so that none is granted before the scheduler answers."""
        hierarchy = self._jobs.hierarchy

        def holds_a_daemon() -> bool:
            present = members(hierarchy, job.cgroup)
            return bool(self._processes.find_daemon(p for p in present if not self._jobs.is_own(p)))

        self._refuse_nesting(job)
        if await in_thread(holds_a_daemon):
            raise RefusedError(f"the job in {job.slot} has no cgroup of its own")
        try:
            uid = hierarchy.owner(job.cgroup.path)
        except FileNotFoundError:
            raise RefusedError(f"the job in {job.slot} has ended") from None
        user = await self._users.name(uid)
        gpus = tuple(gpu for gpu in await self._gpus.gpus() if not gpu.mig)
        self._refuse_nesting(job)  # again, as that took time
        name = f"adopted-{job.owner.pid if job.owner else job.cgroup.id}"
        return Lease(name, "", uid, user, gpus, (job.cgroup,), enforced=False, began=time.time())

    def _refuse_nesting(self, job: Job) -> None:
        for other in self._ledger.live():
            has_ended = other.owner and not self._processes.is_alive(other.owner)
            if not has_ended and obstacles.nesting([job.cgroup], other):
                raise RefusedError(f"the job in {job.cgroup.path} is inside {other}")

    def _settle(self, states: Mapping[Identity, JobState]) -> None:
        for name in [each.name for each in self._ledger.live() if each.provisional]:
            lease = self._ledger.get(name)  # afresh, since each change can end another lease
            state = states.get(lease.identity) if lease and lease.state is State.LEASED else None
            if not (lease and state):
                continue
            if state.assignment and (state.assignment.gpus or state.is_running):
                self._assign(lease, state.assignment)
            elif state.is_running:
                log.warning("cannot tell which GPUs %s owns", lease)
                gpus = lease.gpus if lease.enforced else ()
                self._state.put(replace(lease, gpus=gpus, provisional=False))

    def _assign(self, lease: Lease, assignment: Assignment) -> None:
        gpus = assignment.gpus
        if lease.enforced and not all(map(lease.holds, gpus)):
            gpus = lease.gpus  # CUDA has already numbered these
        if gpus:
            names = (assignment.job_id, f"{assignment.job_id}@{lease.slot}")
            name = next((each for each in names if not self._ledger.get(each)), lease.name)
            new = replace(lease, name=name, gpus=gpus, shared=assignment.shared, provisional=False)
            new = replace(
                new, known_as=assignment.known_as if any(assignment.known_as) else new.known_as
            )
            if assignment.uid is not None:
                new = replace(new, uid=assignment.uid, user=assignment.user)
            self._audit_log.adopted(self._state.put(new, instead_of=lease))
        elif self._is_starting:
            self._state.forget(lease)
        else:
            # The job may have opened a GPU meanwhile, so a scan must come before the next grant.
            self._state.end(lease, "the job in its cgroup owns no GPU", kills=False)
