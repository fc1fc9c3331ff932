"""Talks to the local startd. The collector's copy of its slots is too old to trust."""

import asyncio
import contextlib
import itertools
import json
import os
import shutil
import signal
from pathlib import Path
from typing import NamedTuple

from gpufence_hooks.tools import run

from ...coalesce import SharedCall
from ...errors import SchedulerError, describe
from ...model import ProcessId
from ...node import processes
from ...timeouts import dismiss, now
from .. import tools
from .ads import Ad, find_slot

_FRESH_SECONDS = 0.5


class _Ahead(NamedTuple):
    """A query that began before any wrapper asked."""

    starters: set[int]  # the pids of those that the startd had begun by then
    expires: float
    slots: "asyncio.Task[list[Ad]]"


class Startd:
    """One running startd, and the tools that belong to it."""

    def __init__(self, process: ProcessId) -> None:
        self.process = process
        self.offline_since: dict[str, int] = {}  # the ids that we took out, and at which tick
        self._address_file: Path | None = None
        self._wanted_slots: set[str] = set()
        self._queries = SharedCall(self._query)
        self._ahead: _Ahead | None = None
        # A tarball install is on no PATH, and has its configuration wherever the startd was told.
        program = processes.root_program(process)
        self._tool_directories = [program.parent, program.parent.parent / "bin"] if program else []
        self._environment = dict(os.environ)
        with contextlib.suppress(PermissionError):  # doctor, run by a user
            if config := processes.environment_variable(process, "CONDOR_CONFIG"):
                self._environment["CONDOR_CONFIG"] = config

    async def slot_ads(self, *slots: str) -> list[Ad]:
        """Returns the ads of at least those slots, and of every slot that has GPUs."""
        self._wanted_slots.update(slots)
        return await self._queries.result()

    def ask_ahead(self) -> None:
        """Begins a query, for a starter that has just been forked."""
        if starters := processes.child_pids(self.process):
            slots = asyncio.create_task(self.slot_ads())
            slots.add_done_callback(dismiss)
            self._ahead = _Ahead(starters, now() + _FRESH_SECONDS, slots)

    async def ads_for_new_job(self, starter: ProcessId, slot: str) -> list[Ad]:
        """Like slot_ads, but a query will do that has only just begun, and after the starter."""
        ahead = self._ahead
        is_usable = ahead and starter.pid in ahead.starters and now() < ahead.expires
        if ahead and is_usable and not (ahead.slots.done() and ahead.slots.exception()):
            ahead.starters.remove(starter.pid)  # whoever asks again is to hear the latest
            slots = await asyncio.shield(ahead.slots)
            if (find_slot(slots, slot) or {}).get("activity") == "Busy":
                return slots
        return await self.slot_ads(slot)

    async def _query(self) -> list[Ad]:
        slots, self._wanted_slots = sorted(self._wanted_slots), set()
        return await tools.ask(self._read_ads, slots)

    def _read_ads(self, slots: list[str]) -> list[Ad]:
        named = f'stringListMember(splitSlotName(Name)[0], "{",".join(slots)}")'
        wanted = f"AssignedGPUs =!= undefined || {named}"
        address = self._address()
        output = self._run("condor_status", "-direct", address, "-json", "-constraint", wanted)
        try:
            # Attribute names ignore case.
            ads = json.loads(
                output.strip() or "[]",
                object_hook=lambda ad: {name.lower(): value for name, value in ad.items()},
                strict=False,
            )
        except (ValueError, RecursionError) as error:
            raise SchedulerError(f"condor_status printed no JSON: {error}") from error
        if not isinstance(ads, list) or not all(isinstance(ad, dict) for ad in ads):
            raise SchedulerError("condor_status printed no list of ads")
        return ads

    def reconfigure(self) -> None:
        """Has the startd read its configuration again, and returns before it has done so.

        SIGHUP does what condor_reconfig does, and needs no ADMINISTRATOR right in the pool.
        """
        processes.kill(self.process, signal.SIGHUP)

    def _address(self) -> str:
        if self._address_file is None or not self._address_file.exists():
            question = ("-subsystem", "STARTD", *local_name(self.process), "STARTD_ADDRESS_FILE")
            self._address_file = Path(self._run("condor_config_val", *question).strip())
        try:
            address = self._address_file.read_text(errors="replace").partition("\n")[0].strip()
        except OSError as error:
            raise SchedulerError(f"cannot find the startd: {describe(error)}") from error
        if not address.startswith("<"):
            raise SchedulerError(f"cannot find the startd: {self._address_file} holds no address")
        return address

    async def starters_setting(
        self, name: str, starter: ProcessId | None = None, **variables: str
    ) -> str:
        """Reads one setting as a starter does. It is empty if it is not defined."""
        question = ("-subsystem", "STARTER", *(local_name(starter) if starter else ()), name)
        try:
            return (await self.run("condor_config_val", *question, **variables)).strip()
        except SchedulerError as error:
            if "Not defined" not in str(error):
                raise
            return ""

    async def run(self, name: str, *arguments: str, **variables: str) -> str:
        return await tools.ask(self._run, name, *arguments, **variables)

    def _run(self, name: str, *arguments: str, **variables: str) -> str:
        search = [*os.get_exec_path(), *map(str, self._tool_directories)]
        tool = shutil.which(name, path=os.pathsep.join(search))
        if tool is None:
            raise SchedulerError(f"cannot ask the startd: {name} is not on the daemon's PATH")
        return run(tool, arguments, self._environment | variables, tools.ANSWER_SECONDS)


def local_name(daemon: ProcessId) -> tuple[str, ...]:
    pairs = itertools.pairwise(processes.command_line(daemon))
    return next((pair for pair in pairs if pair[0] == "-local-name"), ())
