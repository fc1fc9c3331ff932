"""The daemon, restarted whenever it dies, as systemd would."""

import asyncio
import json
import subprocess
from pathlib import Path

from gpufence import paths
from support.node import RELEASED

from .books import until
from .jobs import Child, entering

LOG = Path("/dev/shm/daemon.log")
CGROUP = "/system.slice/gpufence.service"


async def ask(operation, **fields):
    """None if no daemon answers."""
    try:
        reader, writer = await asyncio.open_unix_connection(paths.SOCKET, limit=1 << 24)
    except OSError:
        return None
    try:
        writer.write(json.dumps({"version": 1, "op": operation, **fields}).encode() + b"\n")
        line = await reader.readline()
        return json.loads(line) if line.strip() else None
    except OSError:
        return None
    finally:
        writer.close()


async def insist(operation, **fields):
    reply = None

    async def is_answered():
        nonlocal reply
        return (reply := await ask(operation, **fields))

    await until(is_answered, f"an answer to {operation}")
    return reply


class Service:
    def __init__(self, command):
        self._command = command
        self.daemon = None
        self.is_released = False  # whether it is the first release that runs
        self._is_upgrading = False

    async def upgrade(self):
        """Until the new daemon answers, the guard is still the first release's."""
        self._is_upgrading = True
        await self.start()
        self.is_released = self._is_upgrading = False

    def restart_if_dead(self):
        if self.daemon is None or self.daemon.exit.done():
            is_old = self.is_released and not self._is_upgrading
            program = [RELEASED, "daemon"] if is_old else self._command
            with LOG.open("ab") as log:
                command = [*entering(CGROUP, 0), *program]
                self.daemon = Child(command, stdin=subprocess.DEVNULL, stderr=log)

    async def start(self):
        async def is_up():
            self.restart_if_dead()
            return await ask("status")

        await until(is_up, "the daemon to start")
