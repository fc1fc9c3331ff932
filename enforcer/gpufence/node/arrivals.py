"""Finds the processes that are new since the last look, at little cost on a quiet node."""

import os
from typing import NamedTuple

from ..model import ProcessId
from . import processes
from .members import root_program_name

_LOOKS_BETWEEN_FULL_ONES = 150  # these catch a late exec, and a pid that was reused in between


class Arrival(NamedTuple):
    """A new process."""

    process: ProcessId
    parent: ProcessId | None
    program: str | None  # its name, if the process is root's
    parent_program: str | None


class Arrivals:
    """Reports each process twice, since the first look may come between its fork and its exec."""

    def __init__(self) -> None:
        self._seen_once: set[str] = set()
        self._seen_twice: set[str] = set()
        self._looks = 0

    def take(self) -> list[Arrival]:
        """The first call gives every process."""
        self._looks += 1
        present = {name for name in os.listdir("/proc") if name.isdecimal()}
        new = present if self._looks % _LOOKS_BETWEEN_FULL_ONES == 0 else present - self._seen_twice
        self._seen_once, self._seen_twice = present, present & self._seen_once
        found = filter(None, map(processes.identify, sorted(map(int, new))))
        parents = {each: next(processes.ancestors(each), None) for each in found}
        names = {each: root_program_name(each) for each in {*parents, *parents.values()} if each}
        return [
            Arrival(each, parent, names[each], parent and names[parent])
            for each, parent in parents.items()
        ]
