"""One job's processes, and what they report."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

from gpufence.node import processes
from gpufence.node.exits import exit_of
from gpufence.sim import machines
from support.node import UIDS

GPUS = machines.plain(8).nvidia
MINORS = [gpu.minor for gpu in GPUS]
# Only the user directory knows carol, who is exempt. It is asked in vain about the last uid.
USERS = {"root": 0, "carol": 70001, "70002": 70002, **UIDS}
SLOW_DISK = "/dev/shm/slow"  # job.c has a copy of this
PROGRAM = "/dev/shm/job"
MANNERS = {"plain": 8, "deaf": 2, "orphan": 3, "lazy": 2, "brood": 1, "forks": 2, "slow": 0.5}


def folder(cgroup):
    return Path(f"/sys/fs/cgroup{cgroup}")


def entering(cgroup, uid):
    return ["/dev/shm/enter", folder(cgroup), str(uid)]


class Child:
    def __init__(self, command, **options):
        self._popen = subprocess.Popen(command, start_new_session=True, **options)
        self.pid, self.began = self._popen.pid, time.monotonic()
        self.exit = asyncio.create_task(self._wait())

    async def _wait(self):
        if process := processes.identify(self.pid):
            await exit_of(process)
        return self._popen.wait()

    def kill(self):
        if not self.exit.done():
            os.kill(self.pid, signal.SIGKILL)


class Job:
    def __init__(self, books, name, random, gpus=(), manner="plain"):
        self.name, self.random, self.gpus, self.manner = name, random, gpus, manner
        self.user = random.choice(["alice", "bob", "70002"])
        self.origin = self.cgroup = self.cgroup_id = self.child = self.hook = self.pid = None
        self.shares = self.preempts = self.waits = False
        self.has_rival = self.may_be_ended = self.is_stray = False
        self.misses_hook = self.is_told_its_gpus = self.cgroup_is_reused = False
        self.is_short = self.was_ended_at_start = False
        self.is_over = self.may_keep_its_lease = False
        self.needs_its_cgroup = True
        self.stays_for = []  # jobs that are to meet it alive
        self.refusal = ""
        self.began = time.monotonic()
        self.is_answered, self.is_gone = asyncio.Event(), asyncio.Event()
        self._books = books
        self._writer = self._listener = None

    def __str__(self):
        return f"job {self.name} ({self.origin}, {self.manner}, GPUs {self.gpus}, {self.cgroup})"

    @property
    def uid(self):
        return USERS[self.user]

    @property
    def command(self):
        minors = "".join(str(MINORS[gpu]) for gpu in self.gpus)
        return [PROGRAM, self.manner, "share" if self.shares else "own", minors]

    @property
    def has_children(self):
        return self.manner not in ("plain", "deaf", "slow")

    def faults(self):
        return self._books.failures_since(self.began)

    def can_be_refused(self):
        return self.has_rival or bool(self.faults())

    def is_only_clearing(self):
        """Whether its lease has ended in order. A later job must wait, and not be refused."""
        return self.is_over and not (self.may_keep_its_lease or self.faults())

    async def start(self, command, **options):
        """Returns once it runs, or has been refused."""
        ours, its = socket.socketpair()
        with its:
            self.child = Child(command, stdin=its, stdout=its, stderr=its, **options)
        reader, self._writer = await asyncio.open_unix_connection(sock=ours)
        self._listener = asyncio.create_task(self._listen(reader))
        await self.is_answered.wait()

    def refuse(self, why):
        self.refusal = why
        self.is_answered.set()
        self.is_gone.set()

    def finish(self):
        if self._writer and not self.is_gone.is_set():
            self._writer.write_eof()

    def kill_by_hand(self):
        if not self.is_gone.is_set():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)

    def leave_its_lease(self, cgroup):
        """With its descriptors, so from now on it is a holder that nobody may signal."""
        if not self.may_be_ended:
            (folder(cgroup) / "cgroup.procs").write_text(str(self.pid))
            self.is_stray = self.may_be_ended = self.may_keep_its_lease = True
            self._books.strays[self.pid] = self.gpus

    async def _listen(self, reader):
        """The stream ends only with the last of its processes."""
        async for line in reader:
            self._judge(line.decode().strip())
        if self.pid or not self.refusal:
            self._judge("killed")
        self._writer.close()
        self.refuse(self.refusal)

    def _judge(self, report):
        word, _, rest = report.partition(" ")
        if word == "started":
            pid, _, visible = rest.partition(" ")
            self.pid = int(pid)
            self.is_answered.set()
            if self.is_told_its_gpus and visible != ",".join(map(str, range(len(self.gpus)))):
                self._books.violate(f"too few GPUs: {self} was told {visible!r}")
        elif word == "short":
            # The manual's limit: without its hook it can begin first, and must then be sent back.
            self.is_short = self.misses_hook
            self.may_be_ended |= self.is_short
            if not self.may_be_ended:
                self._books.violate(f"too few GPUs: {self} began without {rest}")
        elif report == "sent back":
            if not (self.is_short or self.can_be_refused()):
                self._books.violate(f"needless refusal: {self} was sent back")
            self._books.counts["a job without its hook was sent back"] += 1
            self.refusal, self.may_be_ended, self.has_rival = report, True, True
        elif word == "gpufence:":
            self.refusal = rest
        elif word in ("signalled", "killed"):
            if self.is_stray or not self.may_be_ended:
                self._books.violate(f"wrong signal: {self} was {word}")
        elif word != "lost" or not self.may_be_ended:
            self._books.violate(f"{report}, says {self}")
