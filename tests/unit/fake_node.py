"""The daemon's policy with no kernel, no scheduler and no real time. Minutes pass at once."""

import asyncio
import itertools
import selectors
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from gpufence import background, paths
from gpufence.config import Config
from gpufence.daemon.audit.log import AuditLog
from gpufence.daemon.leases.adoption import Adoption
from gpufence.daemon.leases.doubts import Doubts
from gpufence.daemon.leases.holders import HolderScans
from gpufence.daemon.leases.negotiation import Negotiator
from gpufence.daemon.leases.preemption import Preemptions
from gpufence.daemon.leases.processes import Kill
from gpufence.daemon.leases.queue import LeaseQueue
from gpufence.daemon.leases.state import LeaseState
from gpufence.daemon.leases.teardown import Teardowns
from gpufence.errors import NodeError, SchedulerError
from gpufence.fence.rules import Rules
from gpufence.ledger import Ledger
from gpufence.model import Cgroup, Holder, Lease, ProcessId
from gpufence.node.gpu_memory import Usage
from gpufence.schedulers.api import JobState
from gpufence.timeouts import now

from .gpus import GPUS

CONTROL = (195, 255)


class _Clock(selectors.DefaultSelector):
    """Where the loop would sleep, the time jumps."""

    seconds = 0.0

    def select(self, timeout=None):
        assert timeout is not None and self.seconds < 1e5, "it would wait for ever"
        self.seconds += timeout
        return super().select(0)


def run(test, folder, **settings):
    """Calls a coroutine function with a FakeNode. Threads run inline."""
    clock = _Clock()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.seconds
    files = {name: folder / name for name in ("LEDGER", "LEASED_CGROUPS", "MODE")}
    inline = SimpleNamespace(run=lambda work: work())
    bugs = []
    loop.set_exception_handler(lambda _, context: bugs.append(context))

    async def main():
        try:
            await test(FakeNode(Config(**settings)))
        finally:
            rest = asyncio.all_tasks() - {asyncio.current_task()}
            for task in rest:
                task.cancel()
            await asyncio.gather(*rest, return_exceptions=True)

    with mock.patch.multiple(paths, **files), mock.patch.object(background, "_threads", inline):
        loop.run_until_complete(main())
    loop.close()
    assert not bugs


class FakeKernel:
    """Stands in for the guard, the cgroups, the processes and the scanner."""

    cpu_seconds = 0

    def __init__(self):
        self.grants = set()
        self.running = {}  # a Holder for each live process
        self.signals = []  # when, which, and to which pid
        self.dies_after = {}  # seconds from a signal to a process's exit; by default, see below
        self.check_seconds = self.send_back_seconds = 0
        self.requeues = False
        self.is_full = self.scan_fails = False
        self.memory_at = lambda seconds: 0
        self.usages = {}  # by GPU index
        self.driver_questions = self.driver_seconds = 0
        self._exits = {}
        self._pids = itertools.count(100)

    def spawn(self, cgroup, *indices, uid=1000):
        process = ProcessId(next(self._pids), 0)
        devices = tuple(GPUS[index].numbers for index in indices)
        self.running[process] = Holder(process, "train", (uid, uid), cgroup, devices)
        self._exits[process] = asyncio.Event()
        return process

    def change(self, process, **fields):
        self.running[process] = replace(self.running[process], **fields)
        return process

    def exit(self, process):
        self.running.pop(process, None)
        self._exits[process].set()

    def _signal(self, process, name, usual_seconds):
        self.signals.append((round(now(), 2), name, process))
        if (seconds := self.dies_after.get((name, process), usual_seconds)) is not None:
            asyncio.get_running_loop().call_later(seconds, self.exit, process)

    # FenceWriter

    def apply(self, leases, exemptions, only_revoke):
        wanted = Rules.of(list(leases), exemptions).grants
        self.grants &= wanted
        if self.is_full and wanted - self.grants:
            raise NodeError("the map is full")
        self.grants |= set() if only_revoke else wanted

    def arm(self, fenced, audit, stops_at_containers):
        pass

    # Admission

    async def first_check(self, lease, cgroup):
        pass

    async def last_check(self, lease, cgroup, *_):
        await asyncio.sleep(self.check_seconds if lease.name == "slow" else 0)
        return ()

    # JobProcesses

    def is_alive(self, process):
        return process in self.running

    def is_dying(self, process):
        return process not in self.running or self.running[process].dying

    def is_a_schedulers(self, process):
        return False

    def has_cgroup(self, lease):
        return True

    def why_finished(self, lease):
        return "its owner exited" if lease.owner and not self.is_alive(lease.owner) else None

    async def first_exit_of(self, watched):
        exits = [asyncio.ensure_future(self._exits[each].wait()) for each in watched]
        await asyncio.wait(exits or [asyncio.Future()], return_when=asyncio.FIRST_COMPLETED)

    async def all_exits_of(self, watched):
        for process in watched:
            await self._exits[process].wait()

    async def until_gone(self, lease, dying):
        await self.all_exits_of(dying)

    async def memory_of(self, lease):
        return {"cgroup": self.memory_at(now())}

    async def of_lease(self, lease):
        return [each for each, holder in self.running.items() if lease.covers(holder.cgroup)]

    async def send_back(self, lease):
        await asyncio.sleep(self.send_back_seconds)
        return self.requeues

    async def ask_to_exit(self, victims):
        for process in victims:
            self._signal(process, "TERM", None)

    async def kill(self, lease, may_kill):
        victims, really = await self.of_lease(lease), may_kill()
        for process in victims if really else ():
            self.running[process] = replace(self.running[process], dying=True)
            self._signal(process, "KILL", 0)
        return Kill(victims, "some", victims if really else [], really)

    # ScannerChild

    async def scan(self, gpus, also):
        if self.scan_fails:
            raise NodeError("the scanner died")
        return list(self.running.values())

    # GpuMemory

    async def keepers(self):
        return {"nvidia": frozenset([CONTROL]), "amd": frozenset()}

    async def usage(self, gpus):
        self.driver_questions += 1
        await asyncio.sleep(self.driver_seconds)
        return {gpu: self.usages.get(gpu.index, Usage()) for gpu in gpus}


class FakeScheduler:
    name = "batch"

    def __init__(self):
        self.verdicts = {}  # by job
        self.is_silent = False

    def is_worth_asking_about(self, lease):
        return True

    async def states(self, leases, gpus):
        if self.is_silent:
            raise SchedulerError("no answer")
        return {lease.identity: JobState(self.verdicts[lease.name]) for lease in leases}


class FakeNode:
    """The real state, queue, teardowns, preemptions, scans, negotiation and adoption."""

    def __init__(self, config):
        self.kernel = kernel = FakeKernel()
        self.scheduler = FakeScheduler()
        self.records = []
        self.undecided_uids = set()
        self._cgroup_ids = itertools.count(1)
        gpus = SimpleNamespace(
            last_seen=list(GPUS), has_been_seen=True, fenced=(), awaits_nvml=False
        )
        gpus.gpus = lambda: asyncio.sleep(0, gpus.last_seen)
        users = SimpleNamespace(name=lambda uid: asyncio.sleep(0, "bob"))
        exempt_users = SimpleNamespace(may_be_exempt=lambda uid: uid in self.undecided_uids)
        audit_log = AuditLog(SimpleNamespace(add=self.records.append))
        self.state = state = LeaseState(config, Ledger(), kernel, None, gpus, kernel, audit_log)
        doubts = Doubts(state, kernel)
        self.scans = scans = HolderScans(state, kernel, doubts, gpus, kernel, users, exempt_users)
        self.queue = queue = LeaseQueue(state, kernel, kernel, scans, audit_log)
        self.teardowns = Teardowns(state, kernel, scans, doubts, audit_log)
        self.adoption = Adoption(self.scheduler, state, queue, kernel, gpus, users, audit_log)
        self.negotiator = Negotiator(state, queue, kernel, self.adoption)
        parts = (self.teardowns, Preemptions(state, kernel), scans)
        state.start(lambda: [part.follow() for part in parts])

    def wanted(self, name, indices, origin="grant"):
        cgroups = (Cgroup(next(self._cgroup_ids), f"/{name}"),)
        return Lease(name, origin, 1000, "alice", tuple(GPUS[at] for at in indices), cgroups)

    def ask(self, name, *indices, wait=0, preempt=False, callers=()):
        waiter = self.queue.waiter(self.wanted(name, indices), wait)
        waiter.grace = self.state.config.grace_seconds if preempt else None
        return asyncio.ensure_future(self.queue.acquire(waiter, callers))

    def submit(self, name, verdict, *indices):
        self.scheduler.verdicts[name] = verdict
        wanted = self.wanted(name, indices, self.scheduler.name)
        return asyncio.ensure_future(self.negotiator.acquire(wanted, []))

    def opens(self, lease):
        granted = {key[1:] for key in self.kernel.grants if key[0] == lease.cgroups[0].id}
        return {gpu.index for gpu in GPUS if gpu.numbers in granted}

    def states(self):
        return [self.state.ledger.state_of(gpu).value for gpu in GPUS]
