"""Runs on the simulated node, and prints what happened as JSON."""

import asyncio
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from random import Random

from support.agent import COMPLAINTS
from support.node import GPUFENCE
from support.usage import usage_of

from . import boots, leftovers
from .books import Books, Violation, until
from .faults import Faults
from .harm import Harm
from .jobs import MINORS, Job, entering
from .lives import Lives
from .service import LOG, Service, insist

SLOTS = 10
LEASES_BETWEEN_FAULTS = 18
LEASES_BETWEEN_BOOTS = 1000
MOST_GROWTH_MEGABYTES = 3


class Storm:
    def __init__(self, seed, sabotage):
        self.books = Books()
        self.usage = []
        self._seed = seed
        self._random = Random(seed)
        self._dealer, self._decks = Random(f"{seed}/faults"), {}  # no timing changes their order
        self._numbers = itertools.count(1)
        self._jobs, self._troubles, self._bystanders = set(), set(), []
        self._is_raging = False
        self._harm = Harm(self.books)
        program = f"from storm.sabotage import main; main({sabotage!r})"
        self._service = Service([sys.executable, "-c", program, GPUFENCE, "daemon"])
        self._lives = self._faults = None  # of this boot

    async def run(self, leases):
        """In the second half the daemon lives on, so that its growth would show."""
        boots.make_disks_small()
        self._in_background(self._harm.follow_quarantines(), set())
        await self._boot()
        before = leftovers.stock(await insist("status"))
        lifetimes = max(leases // 2 // LEASES_BETWEEN_BOOTS, 2)
        for number in range(1, lifetimes + 1):
            if self._service.is_released:
                await self._rage(self.books.counts["leases"] + leases / 20 / lifetimes, [])
                await self._faults.cause("upgrade")
            faults = [*3 * [*self._faults.crashes], *self._faults.others]
            await self._rage(leases / 2 * number / lifetimes, faults)
            await self._reboot(into_release=number < lifetimes)

        # A daemon takes some 1,000 leases to reach its working size, so only the last quarter is
        # judged. Each counts from its own start, since jobs go on while a slow fault runs out.
        for _ in range(2):
            await self._rage(self.books.counts["leases"] + leases / 4, list(self._faults.others))
            await self._settle(before)
            self.usage.append((self.books.counts["leases"], usage_of(self._service.daemon.pid)))
        if os.path.exists(COMPLAINTS):
            raise Violation(f"on the event loop: {Path(COMPLAINTS).read_text()[:3000]}")
        if "Traceback" in (said := LOG.read_text()):
            raise Violation(f"a bug: {said[said.index('Traceback') :][:3000]}")
        for bystander in self._bystanders:
            bystander.may_be_ended = True
            bystander.finish()
            await bystander.is_gone.wait()
        for check in ("verify", "log"):
            result = subprocess.run([GPUFENCE, check], capture_output=True, text=True)
            if result.returncode:
                raise Violation(f"{check} fails: {result.stdout[-2000:]}{result.stderr}")
        self._judge_growth(*(usage for _, usage in self.usage))

    async def _boot(self):
        boots.boot()
        self._lives = Lives(self.books, self._service, self._harm)
        self._faults = Faults(self.books, self._service, self._lives, self._random)
        await self._service.start()
        self._bystanders = [Job(self.books, "bystander", self._random) for _ in boots.BYSTANDERS]
        monitor = self._bystanders[0]
        monitor.user, monitor.manner, monitor.gpus = "carol", "monitor", range(len(MINORS))
        for bystander, cgroup in zip(self._bystanders, boots.BYSTANDERS, strict=True):
            bystander.cgroup = cgroup
            await bystander.start([*entering(cgroup, bystander.uid), *bystander.command])

    async def _reboot(self, into_release):
        """Under running jobs."""
        self.books.begin_fault("reboot")
        self._is_raging = False
        for job in (*self.books.jobs, *self._bystanders):
            job.may_be_ended, job.is_stray = True, False
        for task in (tasks := list(self._jobs)):
            task.cancel()
        await asyncio.wait(tasks)
        self._service.daemon.kill()  # first, or it would see its children die
        await boots.cut_power()
        self.books.jobs.clear()
        self._service.is_released = into_release
        await self._boot()
        self.books.end_fault("reboot")

    def _in_background(self, work, tasks):
        def finish(task):
            tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                if not isinstance(error, Violation):
                    sys.excepthook(type(error), error, error.__traceback__)
                self.books.violate(str(error) or repr(error))

        tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(finish)

    async def _rage(self, leases, faults):
        """Each kind of fault has its turn before any comes again. The jobs go on afterwards."""
        counts, deck = self.books.counts, self._decks.setdefault(tuple(faults), [])
        for slot in range(1, SLOTS + 1) if not self._is_raging else ():
            self._in_background(self._fill_slot(slot), self._jobs)
        self._is_raging = True
        while counts["leases"] < leases:
            due = min(counts["leases"] + self._dealer.uniform(0, 2 * LEASES_BETWEEN_FAULTS), leases)
            deck += [] if deck else self._dealer.sample(faults, len(faults))
            if deck:
                self._in_background(self._faults.cause(deck.pop()), self._troubles)
            await until(lambda due=due: counts["leases"] >= due, "more leases", seconds=300)
        while self._troubles:
            await asyncio.wait(self._troubles)

    async def _fill_slot(self, slot):
        while self._is_raging:
            name = str(next(self._numbers))
            job = await self._lives.plan(name, slot, Random(f"{self._seed}/{name}"))
            await self._lives.live(job)
            self._in_background(self._lives.pass_away(job), self._jobs)

    async def _settle(self, before):
        self._is_raging = False
        while self._jobs:
            await asyncio.wait(self._jobs)
        deadline = time.monotonic() + 20
        while found := leftovers.differences(before, leftovers.stock(await insist("status"))):
            if time.monotonic() > deadline:
                raise Violation(f"left behind: {'; '.join(found)}")
            await asyncio.sleep(0.5)
        await asyncio.sleep(1)

    def _judge_growth(self, first, last):
        is_larger = last.megabytes > first.megabytes + MOST_GROWTH_MEGABYTES
        if is_larger or last.descriptors > first.descriptors:
            raise Violation(f"growth: from {first} to {last}")


async def _main(seed, leases, sabotage):
    storm, began = Storm(seed, sabotage), time.monotonic()
    running = asyncio.create_task(storm.run(leases))
    await asyncio.wait([running, storm.books.violation], return_when=asyncio.FIRST_COMPLETED)
    try:
        violation = storm.books.violation.result() if not running.done() else running.result()
    except Violation as error:
        violation = str(error)
    report = {
        "violation": violation,
        "seconds": time.monotonic() - began,
        "counts": storm.books.counts,
        "usage": [{"leases": count, **usage._asdict()} for count, usage in storm.usage],
    }
    print(json.dumps(report), flush=True)
    os._exit(0)  # without waiting for the jobs, which end with the node


def main():
    asyncio.run(_main(*json.loads(sys.argv[1])))
