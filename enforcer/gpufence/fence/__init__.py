"""The guard in the kernel. No other package touches its program or its maps."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpufence_bpf import features, guard, maps
from gpufence_bpf.errors import BpfError
from gpufence_bpf.program import MAX_LEVELS

from .. import paths
from ..errors import NodeError
from ..node import mounts
from ..node.cgroups import Hierarchy
from .loaded import Loaded
from .rules import Exemptions, Rules

# The rest is room for the levels above our cgroup namespace, which we cannot count.
MAX_LEASE_DEPTH = MAX_LEVELS // 2


class Denial(NamedTuple):
    """The key under which the guard counts a denied open."""

    cgroup_id: int
    major: int
    minor: int
    uid: int


@contextlib.contextmanager
def as_node_error() -> Iterator[None]:
    try:
        yield
    except BpfError as error:
        raise NodeError(str(error)) from error


def has_bpffs() -> bool:
    return paths.PINS.parent in (mount.point for mount in mounts.visible("bpf"))


class Fence:
    """Reads the guard's state and its counts of denials. FenceWriter changes its rules."""

    @as_node_error()
    def __init__(self, hierarchy: Hierarchy) -> None:
        bpffs = paths.PINS.parent
        if not has_bpffs():
            # Not mounted by us: in a private mount namespace the pins would die with the daemon.
            raise NodeError(f"no bpffs is mounted on {bpffs}; run: mount -t bpf bpf {bpffs}")
        self._guard = guard.Guard(paths.PINS, hierarchy.root)
        self._features: features.Features | None = None

    @property
    @as_node_error()
    def armed(self) -> bool:
        return self._guard.armed

    @property
    def has_grants_in_force(self) -> bool:
        """Whether rules() gives what the kernel goes by, and not a map that we had to make."""
        return self.armed and self._guard.map(maps.GRANTS).pin_path.exists()

    @property
    def warnings(self) -> list[str]:
        if self._features is None or self._features.containers:
            return []
        because = f"because {self._features.unreadable_because}"
        uids = (
            f"the guard sees real uids only, {because}: "
            "a GPU named as a job's input or output can reach that job"
        )
        containers = (
            f"the guard cannot tell a container from the host, {because}: "
            "root in a container is exempt, and exempt_containers has no effect"
        )
        return [containers] if self._features.credentials else [uids, containers]

    @property
    def sees_containers(self) -> bool:
        return bool(self._features and self._features.containers)

    @property
    def walks_ancestors(self) -> bool:
        return bool(self._features and self._features.walk)

    @property
    @as_node_error()
    def program_id(self) -> int | None:
        return self._guard.program_id if self._guard.armed else None

    @property
    @as_node_error()
    def map_ids(self) -> frozenset[int]:
        """The ids of the maps that every guard reads."""
        return self._guard.map_ids(maps.ALWAYS_READ)

    @as_node_error()
    def is_read_by(self, programs_map_ids: frozenset[int]) -> bool:
        return self.map_ids <= programs_map_ids <= self._guard.map_ids(maps.SPECS)

    @as_node_error()
    def rules(self) -> Rules:
        def ids(spec: maps.MapSpec) -> frozenset[int]:
            return frozenset(key[0] for key in self._guard.map(spec).keys())

        containers = self._guard.map(maps.EXEMPT_CONTAINERS).keys()
        exemptions = Exemptions(
            ids(maps.EXEMPT_UIDS),
            ids(maps.EXEMPT_CGROUPS),
            frozenset(key[0].decode(errors="replace") for key in containers),
            ids(maps.SPARED),
            stop_at_containers=bool(
                (loaded := Loaded.read()) and loaded.policy.stops_at_containers
            ),
        )
        grants = frozenset(self._guard.map(maps.GRANTS).keys())
        return Rules(grants, ids(maps.LEASED), ids(maps.WATCHED), exemptions)

    def denials(self) -> Iterator[tuple[Denial, int]]:
        table = self._guard.map(maps.DENIALS)
        with as_node_error():
            yield from ((Denial(*key), n) for key in table.walk() if (n := table.value(key)))

    @as_node_error()
    def forget(self, denials: Iterable[Denial]) -> None:
        self._guard.map(maps.DENIALS).discard(denials)


@as_node_error()
def remove_guard() -> bool:
    """Returns whether there was one."""
    return guard.remove(paths.PINS)
