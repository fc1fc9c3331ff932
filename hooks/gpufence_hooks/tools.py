"""Runs a scheduler's command-line tool, for the hooks and for the daemon."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

_LONGEST_COMPLAINT = 300


class ToolError(Exception):
    """A tool could not be run, failed, or took too long."""


def run(
    tool: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    seconds: float,
    answers_on_stderr: bool = False,
) -> str:
    """Returns what the tool prints."""
    name = Path(tool).name
    try:
        result = subprocess.run(
            [tool, *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if answers_on_stderr else subprocess.PIPE,
            timeout=seconds,
        )
    except OSError as error:
        raise ToolError(f"cannot run {name}: {error.strerror}") from error
    except subprocess.TimeoutExpired:
        raise ToolError(f"{name} gave no answer in {seconds:.0f} s") from None
    if result.returncode != 0:
        words = " ".join((result.stderr or result.stdout).decode(errors="replace").split())
        # In a log, the cause comes last.
        cause = words[-_LONGEST_COMPLAINT:] if answers_on_stderr else words[:_LONGEST_COMPLAINT]
        raise ToolError(f"{name} failed: {cause or result.returncode}")
    return result.stdout.decode(errors="replace")
