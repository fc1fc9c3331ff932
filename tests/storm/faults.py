"""What goes wrong on the node. Each lasts a moment, and they can overlap."""

import asyncio
import contextlib
import itertools
import os
import signal

import psutil

from gpufence import paths
from support.crashing import FUSE

from .books import until
from .boots import DISKS
from .jobs import Job, folder
from .neighbours import Neighbours
from .origins import remove_cgroup
from .service import insist
from .tools import FAILS, HANGS

_BEYOND_A_TOOLS_TIMEOUT = 35


class Faults:
    def __init__(self, books, service, lives, random):
        self._books, self._service, self._random = books, service, random
        self._one_crash_at_a_time = asyncio.Lock()
        self._ballast = itertools.count()
        self.crashes = {
            "daemon killed": self._kill_daemon,
            "daemon killed at a chosen step": self._kill_daemon_at_a_step,
            "daemon restarted": self._restart_daemon,
            "damaged ledger": lambda: self._kill_daemon(and_then=self._damage_ledger),
        }
        self.others = {
            "daemon stopped": self._stop_daemon,
            "scanner killed": self._kill_scanner,
            "hanging scheduler": lambda: self._while_present(HANGS),
            "failing scheduler": lambda: self._while_present(FAILS),
            "full map of leases": lambda: self._fill_map(shares_a_gpu=False),
            "full map of grants": lambda: self._fill_map(shares_a_gpu=True),
            "lost hook configuration": lives.lose_hook,
            **{name: lambda disk=disk: self._fill_disk(disk) for name, disk in DISKS.items()},
            **Neighbours(random).faults,
        }

    async def cause(self, name):
        if name == "full map of grants":  # not as part of the fault: some jobs wait for its end
            await until(self._books.unclaimed, "a GPU for ballast")
        self._books.begin_fault(name)
        await (self.crashes | self.others | {"upgrade": self._upgrade})[name]()
        self._books.end_fault(name)

    async def _a_moment(self):
        await asyncio.sleep(self._random.uniform(0, 1))

    async def _upgrade(self):
        os.kill(self._service.daemon.pid, self._random.choice([signal.SIGTERM, signal.SIGKILL]))
        await self._service.daemon.exit
        await self._service.upgrade()

    async def _restart_daemon(self):
        """As systemd does, which signals its children too."""
        async with self._one_crash_at_a_time:
            for process in (psutil.Process(self._service.daemon.pid), *self._workers()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
            await self._service.daemon.exit
            await self._service.start()

    async def _kill_scanner(self):
        async with self._one_crash_at_a_time:
            for worker in self._workers():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if "scan.worker" in " ".join(worker.cmdline()):
                        worker.kill()
            await asyncio.sleep(2)

    def _workers(self):
        return psutil.Process(self._service.daemon.pid).children()

    async def _kill_daemon(self, and_then=lambda: None):
        async with self._one_crash_at_a_time:
            self._service.daemon.kill()
            await self._service.daemon.exit
            and_then()
            await self._a_moment()
            await self._service.start()

    async def _kill_daemon_at_a_step(self):
        """Its successor counts from its own start, so that it can die in its recovery."""
        async with self._one_crash_at_a_time:
            for _ in range(self._random.choice([1, 1, 2])):
                FUSE.with_suffix(".new").write_text(str(self._random.randrange(40)))
                FUSE.with_suffix(".new").replace(FUSE)
                self._service.restart_if_dead()
                await asyncio.wait([self._service.daemon.exit], timeout=2)
                self._service.daemon.kill()
                await self._service.daemon.exit
            FUSE.unlink()
            await self._service.start()

    async def _stop_daemon(self):
        async with self._one_crash_at_a_time:
            os.kill(self._service.daemon.pid, signal.SIGSTOP)
            await self._a_moment()
            os.kill(self._service.daemon.pid, signal.SIGCONT)

    def _damage_ledger(self):
        with contextlib.suppress(FileNotFoundError), paths.LEDGER.open("r+b") as ledger:
            at = self._random.randrange(len(ledger.read()) + 1)
            match self._random.choice(["cut", "overwritten", "deleted"]):
                case "cut":
                    ledger.truncate(at)
                case "overwritten":
                    os.pwrite(ledger.fileno(), self._random.choice([b"7", b"\0", b"}"]), at)
                case "deleted":
                    paths.LEDGER.unlink()

    async def _while_present(self, file):
        file.touch()
        is_long = file == HANGS and self._random.random() < 0.05
        await asyncio.sleep(_BEYOND_A_TOOLS_TIMEOUT * is_long)
        await self._a_moment()
        file.unlink(missing_ok=True)

    async def _fill_disk(self, disk):
        with open(os.open(disk, os.O_TMPFILE | os.O_WRONLY), "wb", buffering=0) as filler:
            with contextlib.suppress(OSError):
                while True:
                    filler.write(bytes(1 << 16))
            await self._a_moment()

    async def _fill_map(self, shares_a_gpu):
        """With leases of its own, since the daemon removes entries that it did not make."""
        claim = Job(self._books, "ballast", self._random)
        if shares_a_gpu:
            claim.gpus = self._books.unclaimed()[:1]
        self._books.enter(claim)
        gpus, cgroups = "".join(map(str, claim.gpus)) or "none", []
        while True:
            name = f"ballast{next(self._ballast)}"
            cgroups.append(f"/jobs/{name}")
            folder(cgroups[-1]).mkdir()
            reply = await insist("grant", name=name, cgroup=cgroups[-1], gpus=gpus, share=True)
            if not reply["ok"]:
                break
        self._books.counts["a map was full"] += "is full" in reply["error"]
        await self._a_moment()
        assert all(map(remove_cgroup, cgroups))
        await insist("status")
        self._books.jobs.remove(claim)
