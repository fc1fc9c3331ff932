"""Whether HTCondor's files give each new starter our wrapper. A starter reads them as it starts."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from ... import files
from ...node import processes
from . import configuration
from .startd import Startd

_RETRY_SECONDS = 60


@dataclass(frozen=True)
class Wiring:
    """One reading of a startd's configuration."""

    flaw: str | None  # why jobs do not get the wrapper
    job_parents: frozenset[str]  # the cgroups below which the starters may make their jobs'
    changes: dict[str, int]  # of each file and directory that was read, in nanoseconds
    expires: float = math.inf  # on the monotonic clock

    @classmethod
    async def read(cls, startd: Startd) -> "Wiring":
        config = configuration.Reader(startd.run)
        # Before the settings, so that an edit in between shows as a change at the next look.
        read = [*await config.sources(), *await config.directories()]
        changes = {path: files.changed_at(path) for path in read}
        settings = await config.settings()
        base = settings.get("STARTER.BASE_CGROUP", settings.get("BASE_CGROUP", "htcondor"))
        own = PurePosixPath(processes.cgroup_path(startd.process))
        tops = (own, own.parent, PurePosixPath("/")) if base.strip("/") else ()
        parents = frozenset(str(top / base.strip("/")) for top in tops)
        return cls(configuration.wrapper_flaw(settings), parents, changes)

    @classmethod
    def unread(cls, last: "Wiring | None") -> "Wiring":
        """Stands in for a reading that fails, until a file changes again or a minute has passed."""
        last = last or cls(None, frozenset(), {})
        changes = {path: files.changed_at(path) for path in last.changes}
        return replace(last, changes=changes, expires=time.monotonic() + _RETRY_SECONDS)

    @property
    def is_outdated(self) -> bool:
        return time.monotonic() >= self.expires or files.have_changed(self.changes)

    @property
    def last_change(self) -> float:
        """As a Unix time."""
        return max(self.changes.values(), default=0) / 1e9
