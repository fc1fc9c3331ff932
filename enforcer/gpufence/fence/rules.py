"""What the guard's maps hold, and what its program makes of that."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from ..gpu import Device, Gpu
from ..model import Lease, State


class Rule(Enum):
    """The first that applies decides. Each value is the reason that `verify` gives."""

    GRANTED = "granted to its cgroup"
    NOT_IN_LEASE = "not in its lease"
    WATCHED = "its lease is only watched"
    EXEMPT_CGROUP = "exempt cgroup"
    EXEMPT_USER = "exempt user"
    NO_LEASE = "no lease"


@dataclass(frozen=True)
class Exemptions:
    """The uids and the cgroups that may open every GPU outside a lease."""

    uids: frozenset[int]
    cgroup_ids: frozenset[int]

    def rule(self, cgroup_ids: Collection[int], uids: Iterable[int]) -> Rule | None:
        """Which exemption applies to a process with these cgroups, real uid and filesystem uid."""
        if not self.cgroup_ids.isdisjoint(cgroup_ids):
            return Rule.EXEMPT_CGROUP
        return Rule.EXEMPT_USER if self.uids.issuperset(uids) else None


@dataclass(frozen=True)
class Rules:
    """What the maps hold."""

    grants: frozenset[tuple[int, ...]]  # cgroup id, major, minor
    leased: frozenset[int]
    watched: frozenset[int]
    exemptions: Exemptions

    @classmethod
    def of(cls, leases: Sequence[Lease], exemptions: Exemptions) -> "Rules":
        grants = frozenset(
            (cgroup.id, *device)
            for lease in leases
            if lease.state is State.LEASED
            for cgroup in lease.cgroups
            for device in lease.devices
        )
        leased = frozenset(c.id for lease in leases if lease.enforced for c in lease.cgroups)
        watched = frozenset(c.id for lease in leases if not lease.enforced for c in lease.cgroups)
        return cls(grants, leased, watched, exemptions)

    def rule(self, device: Device, cgroup_ids: Collection[int], uids: Iterable[int]) -> Rule:
        if any((each, *device) in self.grants for each in cgroup_ids):
            return Rule.GRANTED
        if not self.leased.isdisjoint(cgroup_ids):
            return Rule.NOT_IN_LEASE
        if not self.watched.isdisjoint(cgroup_ids):
            return Rule.WATCHED
        return self.exemptions.rule(cgroup_ids, uids) or Rule.NO_LEASE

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
