"""Reads HTCondor's configuration through condor_config_val."""

import os
import re
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import gpufence_hooks

from ...errors import SchedulerError
from .. import tools

WRAPPER = "USER_JOB_WRAPPER"

Settings = Mapping[str, str]  # by names in upper case


async def run_from_path(tool: str, *arguments: str, **variables: str) -> str:
    """Runs one of HTCondor's tools where no startd says which."""
    return await tools.run(tools.find(tool) or tool, arguments, {**os.environ, **variables})


class Reader:
    """The configuration as the files have it now, which a running daemon may not have loaded."""

    def __init__(self, run: Callable[..., Awaitable[str]] = run_from_path) -> None:
        self._run = run

    async def settings(self) -> dict[str, str]:
        dump = await self._run("condor_config_val", "-dump", "-expand")
        return {name.upper(): v for name, v in re.findall(r"^([\w.]+) = *(.*?) *$", dump, re.M)}

    async def sources(self) -> list[str]:
        """The files in the order in which they are read. A command ends in "|"."""
        listing = await self._run("condor_config_val", "-config")
        return re.findall(r"^\t(\S.*?) *$", listing, re.M)

    async def directories(self) -> list[str]:
        """Those of LOCAL_CONFIG_DIR."""
        dump = await self._run("condor_config_val", "-dump", "-expand", "^LOCAL_CONFIG_DIR$")
        found = re.search(r"^LOCAL_CONFIG_DIR = (.*)", dump, re.M | re.I)
        return re.findall(r"[^,\s]+", found[1]) if found else []

    async def file_that_sets(self, name: str) -> str:
        try:
            text = await self._run("condor_config_val", "-verbose", name)
        except SchedulerError:
            text = ""
        found = re.search(r"^ # at: (.*?)(?:, line .*)?$", text, re.M)
        return found[1] if found else "another file"


def is_our_wrapper(value: str) -> bool:
    return Path(value).name == gpufence_hooks.HTCONDOR_WRAPPER


def wrapper_flaw(settings: Settings) -> str | None:
    """Why some or all jobs do not run our wrapper."""
    names = [name for name in settings if name.endswith(f".{WRAPPER}")]
    names += [] if f"STARTER.{WRAPPER}" in settings else [WRAPPER]
    for name in names:
        if not is_our_wrapper(value := settings.get(name, "")):
            return f"{name} is {value or 'not set'}"
    return None
