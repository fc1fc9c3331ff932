"""Whether HTCondor's files give each new starter our wrapper. A starter reads them as it starts."""

import math
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from ... import files
from ...background import in_thread
from ...node import processes
from ...timeouts import now
from . import SKIP_VARIABLE, configuration, docker
from .startd import Startd

_RETRY_SECONDS = 60


@dataclass(frozen=True)
class Wiring:
    """One reading of a startd's configuration."""

    flaw: str | None  # why jobs do not get the wrapper
    job_parents: frozenset[str]  # the cgroups below which the starters may make their jobs'
    changes: dict[str, int]  # of each file and directory that was read, in nanoseconds
    docker_flaw: str | None = None  # why Docker jobs do not get theirs
    expires: float = math.inf  # on the daemon's clock

    @classmethod
    async def read(cls, startd: Startd) -> "Wiring":
        config = configuration.Reader(startd.run)
        # Before the settings, so that an edit in between shows as a change at the next look.
        read = [*await config.sources(), *await config.directories()]
        changes = await in_thread(files.change_times, read)
        settings = await config.settings()
        base = settings.get("STARTER.BASE_CGROUP", settings.get("BASE_CGROUP", "htcondor"))
        own = PurePosixPath(processes.cgroup_path(startd.process))
        tops = (own, own.parent, PurePosixPath("/")) if base.strip("/") else ()
        parents = frozenset(str(top / base.strip("/")) for top in tops)
        unwrapped = configuration.unwrapped_docker(settings)
        if configuration.docker_names(settings):
            client = await startd.starters_setting("DOCKER", None, **{SKIP_VARIABLE: "true"})
            in_thread(docker.save_client, client)
        docker_flaw = unwrapped and f"{unwrapped} is {settings[unwrapped]}"
        return cls(configuration.wrapper_flaw(settings), parents, changes, docker_flaw)

    @classmethod
    async def unread(cls, last: "Wiring | None") -> "Wiring":
        """Stands in for a reading that fails, until a file changes again or a minute has passed."""
        last = last or cls(None, frozenset(), {})
        changes = await in_thread(files.change_times, last.changes)
        return replace(last, changes=changes, expires=now() + _RETRY_SECONDS)

    async def is_outdated(self) -> bool:
        return now() >= self.expires or await in_thread(files.have_changed, self.changes)

    @property
    def last_change(self) -> float:
        """When a file last changed, as a Unix time."""
        return max(self.changes.values(), default=0) / 1e9
