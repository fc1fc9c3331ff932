"""What the kernel offers, and which device programs it runs, whoever attached them."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from gpufence_bpf import features, guard, syscalls
from gpufence_bpf.errors import BpfError
from gpufence_bpf.program import PROBE_GID as PROBE_GID
from gpufence_bpf.syscalls import closing

from .. import paths
from ..errors import NodeError
from ..node.cgroups import Hierarchy, lineage
from . import Fence, as_node_error
from .loaded import Loaded
from .rules import Rules


class Program(NamedTuple):
    """A device program that is in effect for some cgroup."""

    id: int
    name: str
    map_ids: frozenset[int]
    cgroup: str | None  # None if it is attached above our cgroup namespace
    allows_others: bool

    def __str__(self) -> str:
        where = f"on cgroup {self.cgroup}" if self.cgroup else "above this cgroup namespace"
        return f"device program {self.id} ({self.name or 'no name'}) {where}"


class GuardState(NamedTuple):
    """The guard as the kernel has it."""

    rules: Rules | None = None  # None unless a guard of ours is in force
    program_id: int | None = None
    loaded: Loaded | None = None
    foreign: str | None = None  # why what stands in its place is not ours


class Abilities(NamedTuple):
    """What this kernel lets the guard do."""

    walks_ancestors: bool
    cannot_read_because: str | None


def is_forbidden(error: Exception) -> bool:
    """Whether bpf(2) itself refused the caller."""
    cause = error.__cause__
    return isinstance(cause, BpfError) and isinstance(OSError(cause.errno, ""), PermissionError)


@as_node_error()
def abilities() -> Abilities:
    guard.raise_memlock_limit()
    found = features.detect()
    return Abilities(
        found.walk is not None, None if found.credentials else found.unreadable_because
    )


@as_node_error()
def programs_for(hierarchy: Hierarchy, path: str) -> list[Program]:
    """Lists the device programs that run for a cgroup, from the root down."""
    places: dict[int, tuple[str | None, bool]] = {}
    for ancestor in lineage(path):
        with closing(os.open(hierarchy.directory(ancestor), os.O_DIRECTORY)) as fd:
            attached, in_effect = syscalls.programs_attached(fd), syscalls.programs_in_effect(fd)
        places |= dict.fromkeys(attached.program_ids, (ancestor, attached.allows_others))
    found = []
    for program_id in reversed(in_effect):
        if (program := syscalls.program_open(program_id)) is not None:
            with closing(program):
                info = syscalls.program_info(program)
            found.append(Program(*info, *places.get(program_id, (None, True))))
    return found


@contextlib.contextmanager
def also_attached(hierarchy: Hierarchy, program: Program, path: str) -> Iterator[None]:
    with as_node_error(), contextlib.ExitStack() as stack:
        if (fd := syscalls.program_open(program.id)) is None:
            raise NodeError(f"{program} is gone")
        stack.enter_context(closing(fd))
        cgroup = stack.enter_context(closing(os.open(hierarchy.directory(path), os.O_DIRECTORY)))
        stack.enter_context(closing(syscalls.link_create(fd, cgroup)))
        yield


def guard_state(hierarchy: Hierarchy) -> GuardState:
    try:
        fence = Fence(hierarchy) if paths.PINS.exists() else None
    except NodeError as error:
        cause = error.__cause__
        if isinstance(cause, guard.AttachedElsewhereError) and (
            path := hierarchy.path_of(cause.cgroup_id)
        ):
            return GuardState(foreign=f"the pinned guard is on cgroup {path}, and not on the root")
        raise
    pinned_id = fence.program_id if fence else None
    on_root = [each for each in programs_for(hierarchy, "/") if each.cgroup]
    pinned = next((each for each in on_root if each.id == pinned_id), None)
    stray = next((p for p in on_root if p.name == guard.PROGRAM_NAME and p != pinned), None)
    foreign = stray and f"{stray} is a guard that is not pinned in {paths.PINS}"
    if not (fence and pinned):
        return GuardState(foreign=foreign)
    loaded = Loaded.read()
    if pinned.name != guard.PROGRAM_NAME or (loaded and loaded.program_id != pinned.id):
        return GuardState(foreign=f"the guard's link runs {pinned}, which the daemon did not load")
    if not fence.is_read_by(pinned.map_ids):
        return GuardState(foreign=f"{pinned} reads other maps than those in {paths.PINS}")
    return GuardState(fence.rules(), pinned.id, loaded, foreign)
