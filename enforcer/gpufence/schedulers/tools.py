"""Runs a scheduler's command-line tools."""

import asyncio
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import SchedulerError, describe
from ..timeouts import wait_for

_USUAL_SECONDS = 30  # the startd takes 3 to 4 just after a reconfig
_LONGEST_COMPLAINT = 300


def find(name: str, also_in: Sequence[Path] = ()) -> str | None:
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *map(str, also_in)]))


async def run(
    tool: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    seconds: float = _USUAL_SECONDS,
    answers_on_stderr: bool = False,
) -> str:
    name = Path(tool).name
    try:
        child = await asyncio.create_subprocess_exec(
            tool,
            *arguments,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT if answers_on_stderr else asyncio.subprocess.PIPE,
            env=environment,
        )
    except OSError as error:
        raise SchedulerError(f"cannot run {name}: {describe(error)}") from error
    try:
        output, complaint = await wait_for(child.communicate(), seconds)
    except asyncio.TimeoutError:
        raise SchedulerError(f"{name} gave no answer in {seconds} s") from None
    finally:
        if child.returncode is None:
            child.kill()
    if child.returncode != 0:
        words = " ".join((complaint or output).decode(errors="replace").split())
        # In a log, the cause comes last.
        cause = words[-_LONGEST_COMPLAINT:] if answers_on_stderr else words[:_LONGEST_COMPLAINT]
        raise SchedulerError(f"{name} failed: {cause or child.returncode}")
    return output.decode(errors="replace")
