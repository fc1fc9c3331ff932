"""Reads HTCondor's configuration through condor_config_val."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from gpufence_hooks.tools import run

from ...errors import SchedulerError
from .. import tools
from . import DOCKER_WRAPPER_FILE, WRAPPER_FILE

WRAPPER = "USER_JOB_WRAPPER"

_FOR_STARTER = re.compile(f"^STARTER|{WRAPPER}|BASE_CGROUP|DOCKER|_HOOK_|MOUNT_UNDER|USE_PID_NAME")

Settings = Mapping[str, str]  # by names in upper case


async def run_from_path(tool: str, *arguments: str, **variables: str) -> str:
    """Runs one of HTCondor's tools where no startd says which."""
    environment = {**os.environ, **variables}
    return await tools.ask(run, tool, arguments, environment, tools.ANSWER_SECONDS)


class Reader:
    """The configuration as the files have it now, which a running daemon may not have loaded."""

    def __init__(self, run: Callable[..., Awaitable[str]] = run_from_path) -> None:
        self._run = run

    async def settings(self) -> dict[str, str]:
        """Reads each setting as the daemon that uses it does: it can be under `if $(IsStarter)`."""
        startd, starter = await asyncio.gather(*map(self._dump, ("STARTD", "STARTER")))
        for_startd = {name: v for name, v in startd.items() if not _FOR_STARTER.search(name)}
        return for_startd | {name: v for name, v in starter.items() if _FOR_STARTER.search(name)}

    async def _dump(self, daemon: str) -> dict[str, str]:
        dump = await self._run("condor_config_val", "-subsystem", daemon, "-dump", "-expand")
        return {name.upper(): v for name, v in re.findall(r"^([\w.]+) = *(.*?) *$", dump, re.M)}

    async def sources(self) -> list[str]:
        """The files in the order in which they are read. A command ends in "|"."""
        listing = await self._run("condor_config_val", "-config")
        return re.findall(r"^\t(\S.*?) *$", listing, re.M)

    async def directories(self) -> list[str]:
        """Lists the directories of LOCAL_CONFIG_DIR."""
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
    return Path(value).name == WRAPPER_FILE


def wrapper_flaw(settings: Settings) -> str | None:
    """Why some or all jobs do not run our wrapper."""
    names = [name for name in settings if name.endswith(f".{WRAPPER}")]
    names += [] if f"STARTER.{WRAPPER}" in settings else [WRAPPER]
    for name in names:
        if not is_our_wrapper(value := settings.get(name, "")):
            return f"{name} is {value or 'not set'}"
    return None


def docker_names(settings: Settings) -> list[str]:
    """The names under which DOCKER is set for a starter. An empty one switches Docker off."""
    names = (name for name in settings if name.split(".")[-1] == "DOCKER" and settings[name])
    return sorted((name for name in names if not name.startswith("STARTD.")), key=len)


def unwrapped_docker(settings: Settings) -> str | None:
    """The name of a setting by which Docker jobs go round our wrapper."""
    names = (n for n in docker_names(settings) if n != "DOCKER" or "STARTER.DOCKER" not in settings)
    return next((name for name in names if Path(settings[name]).name != DOCKER_WRAPPER_FILE), None)
