"""Runs HTCondor's command-line tools."""

import asyncio
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...errors import SchedulerError, describe

# The startd takes 3 to 4 seconds just after a reconfig.
TIMEOUT_SECONDS = 30


def find(name: str, also_in: Sequence[Path] = ()) -> str | None:
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *map(str, also_in)]))


async def run(tool: str, arguments: Sequence[str], environment: Mapping[str, str]) -> str:
    name = Path(tool).name
    try:
        child = await asyncio.create_subprocess_exec(
            tool,
            *arguments,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=environment,
        )
    except OSError as error:
        raise SchedulerError(f"cannot run {name}: {describe(error)}") from error
    try:
        output, complaint = await asyncio.wait_for(child.communicate(), TIMEOUT_SECONDS)
    except asyncio.TimeoutError:
        raise SchedulerError(f"{name} gave no answer in {TIMEOUT_SECONDS} s") from None
    finally:
        if child.returncode is None:
            child.kill()
    if child.returncode != 0:
        words = (complaint or output).decode(errors="replace").split()
        raise SchedulerError(f"{name} failed: {' '.join(words)[:300] or child.returncode}")
    return output.decode(errors="replace")
