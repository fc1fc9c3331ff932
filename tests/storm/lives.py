"""A job's life, from the choice of its GPUs until nothing of it is left."""

import asyncio
import contextlib
import time

from .books import until
from .htcondor import Docker, Htcondor, Startd
from .jobs import MANNERS, Job
from .origins import Grant, Hookless, RootContainer, Run, remove_cgroup
from .service import insist
from .slurm import Slurm

STRAYS = "/user.slice/strays"

_APPROACHES = {"free": 10, "follows": 4, "preempts": 3, "doubles": 1, "waits": 1, "shares": 2}
_HOOK_SECONDS = {
    Htcondor: 0.1,
    Docker: 0.1,
    Slurm: 0.5,
    Run: 0.8,
}  # a little longer than each takes
_ADMINS_PATIENCE_SECONDS = 1


def _weighted(random, weights):
    return random.choices(list(weights), list(weights.values()))[0]


class Lives:
    def __init__(self, books, service, harm):
        self._books, self._service, self._harm = books, service, harm
        self._slurm, self._htcondor = Slurm(harm), Htcondor(startd := Startd())
        self._origins = {Grant(): 8, self._htcondor: 8, self._slurm: 2, Run(): 1, Hookless(): 1}
        self._containers = {Docker(startd): 2, RootContainer(): 1}  # the first release has none
        self._one_loss_at_a_time = asyncio.Lock()

    async def lose_hook(self):
        """Until the jobs that were planned meanwhile have begun."""
        async with self._one_loss_at_a_time, self._htcondor.without_hook():
            self._htcondor.has_lost_its_hook = True
            await asyncio.sleep(1)
            self._htcondor.has_lost_its_hook = False
            for job in [each for each in self._books.jobs if each.misses_hook]:
                await job.is_answered.wait()

    async def plan(self, name, slot, random):
        containers = {} if self._service.is_released else self._containers
        job = Job(self._books, name, random)
        job.origin = origin = _weighted(random, self._origins | containers)
        if origin.gives_gpus:
            job.manner = _weighted(random, MANNERS)
            await until(lambda: self._choose_gpus(job), "a GPU to ask for")
        job.began = time.monotonic()
        origin.place(job, slot)
        self._books.enter(job)
        return job

    def _choose_gpus(self, job):
        random, origin = job.random, job.origin
        approach, free = _weighted(random, _APPROACHES), self._books.unclaimed()
        if approach == "free":
            job.gpus = sorted(random.sample(free, min(len(free), random.choice([1, 1, 1, 2, 3]))))
            job.shares = origin.can_ask_for_more and random.random() < 0.2
            job.misses_hook = origin.has_lost_its_hook and bool(job.gpus)
            job.manner = "plain" if job.misses_hook else job.manner
            return job.gpus
        fitting = [
            other
            for other in self._books.jobs
            if other.pid and other.gpus and other.may_be_ended == (approach == "follows")
            if approach != "shares" or (other.shares and origin.can_ask_for_more)
            if approach != "waits" or origin.can_ask_for_more
            if approach != "preempts" or origin.can_ask_for_more or other.origin is origin
        ]
        if not fitting or (not free and approach != "preempts" and random.random() < 0.8):
            return None
        other = random.choice(fitting)
        job.gpus = sorted({random.choice(other.gpus), *free[: random.choice([0, 0, 1])]})
        job.shares, job.waits = approach == "shares", approach in ("waits", "follows")
        job.preempts = approach == "preempts" and origin.can_ask_for_more
        if approach == "preempts" and not origin.can_ask_for_more:
            other.may_be_ended = True
            origin.evict(other)
        if not job.waits:
            other.stays_for.append(job)
        self._books.counts[f"a job {approach}"] += 1
        return job.gpus

    async def live(self, job):
        """Until its scheduler is done with it."""
        async with self._hook_at_risk(job):
            await job.origin.start(job)
        if job.pid:
            await self._run(job)
        else:
            self._harm.judge_refusal(job)
        job.may_be_ended = True
        async with self._hook_at_risk(job):
            await job.origin.end(job)
        job.is_over = True

    async def _run(self, job):
        random = job.random
        self._books.counts["leases"] += bool(job.gpus)
        self._books.counts[f"started by {job.origin}"] += 1
        self._books.counts[f"manner: {job.manner}"] += 1
        self._books.counts["started without its hook"] += job.misses_hook
        await asyncio.sleep(random.uniform(0, 0.1))
        if random.random() < 0.3:
            await until(
                lambda: not self._books.failures_since(time.monotonic()), "the faults to end"
            )
        while job.stays_for:
            await job.stays_for.pop().is_answered.wait()
        can_stray = job.gpus and not (
            job.has_children or job.misses_hook or type(job.origin) is Run
        )
        # The manual's limit: no scan sees what a process outside any lease holds during its exit.
        if can_stray and job.manner != "slow" and random.random() < 0.03:
            job.leave_its_lease(STRAYS)
            self._books.counts["a holder left its lease"] += job.is_stray

    @contextlib.asynccontextmanager
    async def _hook_at_risk(self, job):
        def kill():
            if not job.is_stray:
                self._books.begin_fault("hook killed")
                job.may_be_ended = job.has_rival = job.may_keep_its_lease = True
                job.origin.kill_hook(job)
                self._books.end_fault("hook killed")

        seconds, timer = _HOOK_SECONDS.get(type(job.origin)), None
        if seconds and job.random.random() < 0.1:
            timer = asyncio.get_running_loop().call_later(job.random.uniform(0, seconds), kill)
        try:
            yield
        finally:
            if timer:
                timer.cancel()

    async def pass_away(self, job):
        """gpufence alone must end what is left of it."""
        was_stray = job.is_stray
        if was_stray:
            await asyncio.sleep(job.random.uniform(0, 0.5))
            job.is_stray = False
            job.finish()
        ended = time.monotonic()

        async def is_gone():
            if time.monotonic() - ended > _ADMINS_PATIENCE_SECONDS:
                await self._follow_up(job)
            return job.is_gone.is_set()

        await until(is_gone, f"the end of {job}: left behind", seconds=60)
        await until(lambda: self._remove_cgroup(job), f"the cgroup of {job} to empty")
        if was_stray or job.faults():
            await until(lambda: self._is_forgotten(job), f"the lease of {job} to go: left behind")
        if "damaged ledger" in job.faults():
            self._books.orphaned_until |= dict.fromkeys(job.gpus, time.monotonic())
        self._books.jobs.remove(job)

    def _remove_cgroup(self, job):
        """The daemon removes those that it has made."""
        job.needs_its_cgroup = False
        is_needed = any(o.needs_its_cgroup and o.cgroup == job.cgroup for o in self._books.jobs)
        return is_needed or job.origin.daemon_makes_cgroup or remove_cgroup(job.cgroup)

    async def _is_forgotten(self, job):
        await self._follow_up(job)
        status = await insist("status")
        is_held = any(status["gpus"][gpu]["state"] == "quarantined" for gpu in job.gpus)
        return not is_held and not any(_is_of(job, lease) for lease in status["leases"])

    async def _follow_up(self, job):
        """What the manual leaves to the next health check, or to the admin after a lost ledger."""
        faults = job.faults()
        if faults and job.origin is self._slurm:
            await self._slurm.check_health()
        if "damaged ledger" not in faults:
            return
        leases = [each for each in (await insist("status"))["leases"] if _is_of(job, each)]
        for lease in leases:
            # A reused cgroup can be the next job's.
            if lease["origin"] == "recovered" and not job.cgroup_is_reused:
                await insist("release", name=lease["name"])
                self._books.counts["the admin released a recovered lease"] += 1
        # A scheduler's job that was in teardown is rebuilt with no GPU, and so keeps no lease.
        lost_its_teardown = type(job.origin) in (Docker, Slurm) and not leases
        if (job.cgroup_is_reused or lost_its_teardown) and not job.is_gone.is_set():
            job.kill_by_hand()
            self._books.counts["the admin killed the orphans of a recovered lease"] += 1


def _is_of(job, lease):
    if lease["origin"] != "recovered":
        return lease["name"] == job.name
    if job.cgroup_id:
        return lease["name"] == f"recovered-{job.cgroup_id}"
    return f"{lease['cgroups'][0]}/".startswith(job.cgroup + "/" * (type(job.origin) is not Run))
