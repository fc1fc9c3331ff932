"""The daemon, restarted whenever it dies, as systemd would."""

import asyncio
import json
import subprocess
from pathlib import Path

from gpufence import paths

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
        self._command = [*entering(CGROUP, "root"), *command]
        self.daemon = None

    def restart_if_dead(self):
        if self.daemon is None or self.daemon.exit.done():
            with LOG.open("ab") as log:
                self.daemon = Child(self._command, stdin=subprocess.DEVNULL, stderr=log)

    async def start(self):
        async def is_up():
            self.restart_if_dead()
            return await ask("status")

        await until(is_up, "the daemon to start")
