"""Remembers the site's Docker settings for a minute, and passes them on to the Docker wrapper.

HTCondor runs DOCKER about ten times for each job, and reading a setting takes half as long as
one of those calls. An edit of a configuration file or a restart of dockerd ends the minute at once.
"""

import asyncio
import contextlib
import time
from typing import NamedTuple

from ... import files, paths
from ...background import in_background, in_thread
from ...errors import SchedulerError
from ...model import ProcessId
from ...node import engines
from . import SKIP_VARIABLE
from .configuration import Reader
from .requests import FenceContainer
from .startd import Startd, local_name

RECENT = paths.RUN / "htcondor-docker"

_EXTRA = "DOCKER_EXTRA_ARGUMENTS"
_SECONDS = 60


class Recent(NamedTuple):
    """One reading."""

    starter: str  # the kind that it holds for: its startd's pid, and its slot type's name
    since: int  # a Unix time
    client: str
    driver: str
    extra_arguments: str
    changes: dict[str, int]

    def for_wrapper(self) -> str:
        """As hooks/htcondor/docker/recent.c reads it."""
        lines = [self.starter, f"{self.since} {self.since + _SECONDS}", self.client, self.driver]
        lines += (f"{at} {path}" for path, at in self.changes.items())
        return "\n".join([*lines, "end\n"])

    def holds_for(self, starter: str) -> bool:
        """It can stall on a pool's file server."""
        is_current = self.starter == starter and self.since <= time.time() < self.since + _SECONDS
        return is_current and not files.have_changed(self.changes)


class DockerClient:
    """Keeps only the latest reading, since it is for jobs that follow each other closely."""

    def __init__(self) -> None:
        self._recent: Recent | None = None
        self._reading: asyncio.Task[None] | None = None

    async def extra_arguments(
        self, startd: Startd, starter: ProcessId, seen: FenceContainer
    ) -> str:
        """Returns DOCKER_EXTRA_ARGUMENTS as that starter has it."""
        kind = f"{startd.process.pid} {''.join(local_name(starter)[1:])}"
        recent = self._recent
        if recent and recent.driver == seen.driver and await in_thread(recent.holds_for, kind):
            return recent.extra_arguments
        try:
            return await startd.starters_setting(_EXTRA, starter)
        finally:
            if seen.driver and seen.client and (not self._reading or self._reading.done()):
                self._reading = in_background(self._read(startd, starter, kind, seen))

    async def _read(
        self, startd: Startd, starter: ProcessId, kind: str, seen: FenceContainer
    ) -> None:
        with contextlib.suppress(SchedulerError, OSError):  # the next job then reads for itself
            config, since = Reader(startd.run), int(time.time())
            sources = [*await config.sources(), *await config.directories()]
            # Before the settings, so that an edit in between shows as a change.
            changes = await in_thread(files.change_times, [*sources, engines.DOCKER_PID])
            client = await startd.starters_setting("DOCKER", starter, **{SKIP_VARIABLE: "true"})
            extra = await startd.starters_setting(_EXTRA, starter)
            has_command = any(each.endswith("|") for each in sources)  # its output can change
            # They differ where DOCKER depends on a variable that only HTCondor's daemons have.
            if client == seen.client and not has_command:
                self._recent = Recent(kind, since, client, seen.driver, extra, changes)
                files.replace(RECENT, self._recent.for_wrapper(), 0o644)
