"""The jobs that were leased before their first instruction, until their wrapper has its answer.

Such a lease may be a watched one, which the wrapper's request turns into a fenced one. The list
is kept in a file, since that request can go to the next daemon.
"""

import contextlib
import json

from ... import files, paths
from ...model import Cgroup, ProcessId
from ...node import processes

_FILE = paths.RUN / "htcondor-awaited.json"


class AwaitedWrappers:
    """Each awaited job's starter, with the job's cgroup."""

    def __init__(self) -> None:
        self._cgroups: dict[ProcessId, Cgroup] = {}
        self._have_asked: set[ProcessId] = set()
        with contextlib.suppress(OSError, ValueError, TypeError):
            saved = {ProcessId(*a): Cgroup(*b) for a, b in json.loads(files.read(_FILE))}
            self._cgroups = {each: saved[each] for each in saved if processes.is_alive(each)}

    def is_silent(self, starter: ProcessId) -> bool:
        return starter in self._cgroups and starter not in self._have_asked

    def add(self, starter: ProcessId, cgroup: Cgroup) -> None:
        self._cgroups[starter] = cgroup
        self._save()

    def note_request(self, starter: ProcessId) -> Cgroup | None:
        """The job stays on the list, since this daemon may die before it answers."""
        if cgroup := self._cgroups.get(starter):
            self._have_asked.add(starter)
        return cgroup

    def remove(self, starter: ProcessId) -> None:
        self._have_asked.discard(starter)
        if self._cgroups.pop(starter, None):
            self._save()

    def _save(self) -> None:
        with contextlib.suppress(OSError):
            files.replace(_FILE, f"{json.dumps(list(self._cgroups.items()))}\n", 0o600)
