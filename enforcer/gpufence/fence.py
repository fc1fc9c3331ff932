"""Makes the guard say what the ledger says. The only module that talks to gpufence_bpf."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpufence_bpf import features, guard, maps
from gpufence_bpf.errors import BpfError
from gpufence_bpf.program import MAX_LEVELS, DeviceRange, Policy

from . import paths
from .errors import NodeError
from .model import Gpu, Lease, State
from .node import mounts
from .node.cgroups import Hierarchy

# The rest is room for the levels above our cgroup namespace, which we cannot count.
MAX_LEASE_DEPTH = MAX_LEVELS // 2


@dataclass(frozen=True)
class Exemptions:
    uids: frozenset[int]
    cgroup_ids: frozenset[int]


@dataclass(frozen=True)
class Rules:
    """What the maps hold."""

    grants: frozenset[maps.Key]  # cgroup id, major, minor
    leased: frozenset[int]
    watched: frozenset[int]
    exemptions: Exemptions

    def grantees(self, gpu: Gpu) -> set[int]:
        """Cgroup ids. A GPU's include those of its instances."""
        own = gpu.numbers
        return {key[0] for key in self.grants if key[1:] == own}

    def granted_to(self, cgroup_id: int, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
        """A lease on an instance opens its parent too, but not all that the parent has."""
        devices = {key[1:] for key in self.grants if key[0] == cgroup_id}
        found = [gpu for gpu in gpus if gpu.numbers in devices]
        instances = [gpu for gpu in found if gpu.mig]
        whole = [
            gpu
            for gpu in found
            if not gpu.mig
            and (not any(map(gpu.overlaps, instances)) or (gpu.drm and gpu.devices <= devices))
        ]
        return tuple(g for g in found if g in whole or (g.mig and not any(map(g.overlaps, whole))))


class Denial(NamedTuple):
    cgroup_id: int
    major: int
    minor: int
    uid: int


@contextlib.contextmanager
def _as_node_error() -> Iterator[None]:
    try:
        yield
    except BpfError as error:
        raise NodeError(str(error)) from error


class Fence:
    @_as_node_error()
    def __init__(self, hierarchy: Hierarchy) -> None:
        bpffs = paths.PINS.parent
        if bpffs not in (mount.point for mount in mounts.visible("bpf")):
            # Not mounted by us: in a private mount namespace the pins would die with the daemon.
            raise NodeError(f"no bpffs is mounted on {bpffs}; run: mount -t bpf bpf {bpffs}")
        self._guard = guard.Guard(paths.PINS, hierarchy.root)
        self._features: features.Features | None = None
        self._policy: Policy | None = None

    @property
    @_as_node_error()
    def armed(self) -> bool:
        return self._guard.armed

    @property
    def has_grants_in_force(self) -> bool:
        """Whether rules() gives what the kernel goes by, and not a map that we had to make."""
        return self.armed and self._guard.map(maps.GRANTS).pin_path.exists()

    @property
    def warnings(self) -> list[str]:
        if self._features is None or self._features.credentials:
            return []
        return [
            f"the guard sees real uids only, because {self._features.unreadable_because}: "
            "a GPU named as a job's input or output can reach that job"
        ]

    @property
    def walks_ancestors(self) -> bool:
        return bool(self._features and self._features.walk)

    @_as_node_error()
    def arm(self, fenced: Iterable[tuple[int, int, int]], audit: bool) -> None:
        """Cheap when the right program is already attached and pinned."""
        policy = Policy(tuple(DeviceRange(*each) for each in fenced), audit)
        if policy == self._policy and self._guard.armed:
            self._guard.pin()
            return
        self._features = self._features or features.detect()
        self._guard.arm(policy, self._features)
        self._policy = policy

    @_as_node_error()
    def detach(self) -> None:
        self._guard.detach()

    @_as_node_error()
    def apply(self, leases: Iterable[Lease], exemptions: Exemptions, only_revoke: bool) -> None:
        """Writes only the difference, so what stays allowed is never denied in between."""
        wanted = _rules_for(list(leases), exemptions)
        # Every step must leave a safe state: a cgroup is marked before it gets its grants, and
        # loses them before its mark.
        steps = [
            (self._guard.map(maps.LEASED), _as_keys(wanted.leased)),
            (self._guard.map(maps.WATCHED), _as_keys(wanted.watched)),
            (self._guard.map(maps.EXEMPT_UIDS), _as_keys(exemptions.uids)),
            (self._guard.map(maps.EXEMPT_CGROUPS), _as_keys(exemptions.cgroup_ids)),
        ]
        grants = self._guard.map(maps.GRANTS)
        granted = grants.keys()
        grants.discard(granted - wanted.grants)
        if only_revoke:
            return
        for table, keys in steps:
            present = table.keys()
            table.discard(present - keys)
            table.add(keys - present)
        grants.add(wanted.grants - granted)

    @_as_node_error()
    def rules(self) -> Rules:
        def ids(spec: maps.MapSpec) -> frozenset[int]:
            return frozenset(key[0] for key in self._guard.map(spec).keys())

        exemptions = Exemptions(ids(maps.EXEMPT_UIDS), ids(maps.EXEMPT_CGROUPS))
        grants = frozenset(self._guard.map(maps.GRANTS).keys())
        return Rules(grants, ids(maps.LEASED), ids(maps.WATCHED), exemptions)

    @_as_node_error()
    def denials(self) -> set[Denial]:
        return {Denial(*key) for key in self._guard.map(maps.DENIALS).keys()}


def rules_in_force(hierarchy: Hierarchy) -> Rules | None:
    """None if no guard is armed."""
    fence = Fence(hierarchy) if paths.PINS.exists() else None
    return fence.rules() if fence and fence.armed else None


@_as_node_error()
def remove_guard() -> bool:
    """Returns whether there was one."""
    return guard.remove(paths.PINS)


def _rules_for(leases: list[Lease], exemptions: Exemptions) -> Rules:
    grants = frozenset(
        (cgroup.id, *device)
        for lease in leases
        if lease.state is State.LEASED
        for cgroup in lease.cgroups
        for device in lease.devices
    )
    leased = frozenset(c.id for lease in leases if lease.enforced for c in lease.cgroups)
    watched = frozenset(c.id for lease in leases if not lease.enforced for c in lease.cgroups)
    return Rules(grants, leased, watched, exemptions)


def _as_keys(ids: Iterable[int]) -> set[maps.Key]:
    return {(each,) for each in ids}
