"""Neighbours that are slow or large for a while. None of them may cost a job anything but time."""

import asyncio
import contextlib
import fcntl
import mmap
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from gpufence import paths

from .jobs import Child, entering, folder
from .origins import remove_cgroup

DIRECTORY = Path("/run/directory")  # see support/directory.c

_CROWD = "/user.slice/crowd"


class Neighbours:
    def __init__(self, random):
        self._random = random
        self.faults = {
            "slow directory": self._slow_directory,
            "stalled log disk": lambda: self._stall(paths.AUDIT_LOG),
            "stalled driver": self._stall_driver,
            "large bystander": self._crowd,
        }

    async def _a_while(self):
        """Now and then for longer than each of the daemon's short limits."""
        await asyncio.sleep(self._random.uniform(0, 8 if self._random.random() < 0.1 else 2))

    async def _slow_directory(self):
        with contextlib.suppress(OSError):  # /run can be full
            DIRECTORY.write_text(self._random.choice(["slow", "hung", "failing"]))
        await self._a_while()
        DIRECTORY.unlink(missing_ok=True)

    async def _stall_driver(self):
        found = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
        await self._stall(self._random.choice(found))

    async def _stall(self, path):
        """The kernel holds up each open of a file on which somebody has a write lease."""
        with contextlib.suppress(FileNotFoundError, BlockingIOError), open(_open(path)) as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would end the storm
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            await self._a_while()
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    async def _crowd(self):
        cgroup = f"{_CROWD}-{self._random.getrandbits(32)}"
        for number in range(200):
            folder(f"{cgroup}/{number}").mkdir(parents=True)
        program = "from storm.neighbours import be_large; be_large()"
        command = [*entering(f"{cgroup}/0", 0), sys.executable, "-c", program]
        crowd = Child(command, stdin=subprocess.DEVNULL)
        await asyncio.sleep(2)
        await self._a_while()
        assert not crowd.exit.done(), "the large bystander has died"
        os.killpg(crowd.pid, signal.SIGKILL)
        while not remove_cgroup(cgroup):
            await asyncio.sleep(0.1)


def _open(path):
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # which fails if it is stalled already


def be_large():
    """A user's process with 300 children, 200 threads, 1,000 descriptors and 20,000 mappings."""
    with open(sys.executable, "rb") as file:
        os.setuid(61002)
        for _ in range(300):
            os.posix_spawn("/bin/sleep", ["sleep", "600"], {})
        kept = [os.dup(0) for _ in range(1000)]
        kept += (mmap.mmap(-1, mmap.PAGESIZE) for _ in range(20_000))
        kept.append(file)
        for _ in range(200):
            threading.Thread(target=signal.pause).start()
        signal.pause()
