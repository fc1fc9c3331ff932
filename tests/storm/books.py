"""What the storm has asked for. Only that excuses a signal, a lost GPU or a refusal."""

import asyncio
import time
from collections import Counter

from .jobs import MINORS

# These may delay a job, and excuse nothing else.
_HARMLESS = {
    *("slow directory", "stalled log disk", "stalled driver", "large bystander"),
    *("full log disk", "lost hook configuration", "hook killed", "scanner killed"),
}


class Violation(Exception):
    pass


class Books:
    def __init__(self):
        self.jobs = []  # from their request until nothing of them is left
        self.counts = Counter()
        self.strays = {}  # the GPUs of each process that has left its lease, by its pid
        self.orphaned_until = {}  # by GPU: when the last job went that had outlived its ledger
        self.violation = asyncio.get_running_loop().create_future()
        self._faults = Counter()
        self._fault_ended_at = {}

    def violate(self, what):
        if not self.violation.done():
            self.violation.set_result(what)

    def enter(self, job):
        for other in self.jobs:
            is_contested = not set(job.gpus).isdisjoint(other.gpus)
            if (is_contested or job.cgroup == other.cgroup) and not other.is_only_clearing():
                job.has_rival = other.has_rival = True
            for one, victim in ((job, other), (other, job)) if is_contested else ():
                victim.may_be_ended |= one.preempts and not one.is_answered.is_set()
        self.jobs.append(job)

    def unclaimed(self):
        return [gpu for gpu in range(len(MINORS)) if not any(gpu in job.gpus for job in self.jobs)]

    def begin_fault(self, name):
        self._faults[name] += 1
        self.counts[f"fault: {name}"] += 1

    def end_fault(self, name):
        self._faults[name] -= 1
        self._fault_ended_at[name] = time.monotonic()

    def faults_since(self, moment):
        ended = (name for name, at in self._fault_ended_at.items() if at >= moment)
        return {*+self._faults, *ended}

    def failures_since(self, moment):
        return self.faults_since(moment) - _HARMLESS


async def until(condition, what, seconds=120):
    """`condition` can be a coroutine function."""
    deadline, pause = time.monotonic() + seconds, 0.005
    while not (await met if asyncio.iscoroutine(met := condition()) else met):
        if time.monotonic() > deadline:
            raise Violation(f"stuck: waited {seconds} s for {what}")
        await asyncio.sleep(pause := min(1.5 * pause, 0.2))
