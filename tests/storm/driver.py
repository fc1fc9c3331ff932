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

from . import leftovers
from .books import Books, Violation, until
from .faults import Faults, make_room_scarce
from .jobs import Job, entering, folder
from .lives import STRAYS, Lives
from .origins import SCOPE
from .service import LOG, Service, insist

SLOTS = 10
LEASES_BETWEEN_FAULTS = 25
MOST_GROWTH_MEGABYTES = 3

# Beside the leases, above them, and with a name that theirs begin with.
_BYSTANDERS = ["/jobs", "/jobs/slot", "/htcondor", SCOPE, "/user.slice/session.scope", STRAYS]


class Storm:
    def __init__(self, seed, sabotage):
        self.books = Books()
        self.usage = []
        self._seed = seed
        self._random = Random(seed)
        self._numbers = itertools.count(1)
        self._tasks, self._bystanders = set(), []
        self._lives = Lives(self.books)
        program = f"from storm.sabotage import main; main({sabotage!r})"
        self._service = Service([sys.executable, "-c", program, GPUFENCE, "daemon"])
        self._faults = Faults(self.books, self._service, self._random)

    async def run(self, leases):
        """In the second half the daemon lives on, so that its growth would show."""
        make_room_scarce()
        for cgroup in _BYSTANDERS:
            folder(cgroup).mkdir(parents=True, exist_ok=True)
        await self._service.start()
        for cgroup in _BYSTANDERS:
            self._bystanders.append(bystander := Job(self.books, "bystander", self._random))
            bystander.cgroup = cgroup
            await bystander.start([*entering(cgroup, bystander.user), *bystander.command])
        before = leftovers.stock(await insist("status"))

        crashes, others = list(self._faults.crashes), list(self._faults.others)
        for share, faults in ((0.5, 3 * crashes + others), (0.6, others), (1, others)):
            await self._rage(share * leases, faults)
            await self._settle(before)
            self.usage.append((self.books.counts["leases"], usage_of(self._service.daemon.pid)))
        del self.usage[0]
        self._judge_growth(*(usage for _, usage in self.usage))
        if os.path.exists(COMPLAINTS):
            raise Violation(f"on the event loop: {Path(COMPLAINTS).read_text()[:3000]}")
        if "Traceback" in (said := LOG.read_text()):
            raise Violation(f"a bug: {said[said.index('Traceback') :][:3000]}")
        for check in ("verify", "log"):
            result = subprocess.run([GPUFENCE, check], capture_output=True, text=True)
            if result.returncode:
                raise Violation(f"{check} fails: {result.stdout[-2000:]}{result.stderr}")

    def _in_background(self, work):
        def finish(task):
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                if not isinstance(error, Violation):
                    sys.excepthook(type(error), error, error.__traceback__)
                self.books.violate(str(error) or repr(error))

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(finish)

    async def _rage(self, leases, faults):
        """Each kind of fault has its turn before any comes again."""
        counts, deck = self.books.counts, []
        for slot in range(1, SLOTS + 1):
            self._in_background(self._fill_slot(slot, leases))
        while counts["leases"] < leases:
            due = min(counts["leases"] + self._random.uniform(0, 2 * LEASES_BETWEEN_FAULTS), leases)
            deck = deck or self._random.sample(faults, len(faults))
            self._in_background(self._faults.cause(deck.pop()))
            await until(lambda due=due: counts["leases"] >= due, "more leases", seconds=300)
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def _fill_slot(self, slot, leases):
        while self.books.counts["leases"] < leases:
            name = str(next(self._numbers))
            job = await self._lives.plan(name, slot, Random(f"{self._seed}/{name}"))
            await self._lives.live(job)
            self._in_background(self._lives.pass_away(job))

    async def _settle(self, before):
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
