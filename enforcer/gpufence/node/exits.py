"""Waits for processes to exit, without polling."""

import asyncio
import os
from collections.abc import Iterable

from ..model import ProcessId
from . import processes


async def exit_of(process: ProcessId) -> None:
    pidfd = processes.open_pidfd(process)
    if pidfd is None:
        return
    loop, exited = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pidfd, exited.set)
    try:
        await exited.wait()
    finally:
        loop.remove_reader(pidfd)
        os.close(pidfd)


async def first_exit_of(watched: Iterable[ProcessId]) -> None:
    """Returns when any of them has exited. With no process to watch, it never returns."""
    exits: list[asyncio.Future[None]] = [asyncio.ensure_future(exit_of(each)) for each in watched]
    try:
        done, _ = await asyncio.wait(
            exits or [asyncio.Future()], return_when=asyncio.FIRST_COMPLETED
        )
        done.pop().result()  # a watch that failed is no exit
    finally:
        for each in exits:
            each.cancel()
