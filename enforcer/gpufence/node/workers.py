"""Children for work that can hang in the kernel. One that is stuck is left behind."""

import asyncio
import contextlib
from asyncio.subprocess import PIPE, Process

from ..timeouts import wait_for
from . import python

_EXIT_SECONDS = 1


async def start(module: str, *arguments: str, longest_line: int) -> Process:
    command = python.command(module, *arguments)
    return await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, cwd="/", limit=longest_line
    )


async def stop(child: Process | None) -> None:
    if child and child.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await await_exit(child)


async def await_exit(child: Process) -> None:
    with contextlib.suppress(asyncio.TimeoutError):
        await wait_for(child.wait(), _EXIT_SECONDS)
