"""What the guard's maps hold, and what its program makes of that."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ..gpu import Device, Gpu
from ..model import Lease, State


class Rule(Enum):
    """The first that applies decides. Each value is the reason that `verify` gives."""

    GRANTED = "granted to its cgroup"
    NOT_IN_LEASE = "not in its lease"
    WATCHED = "its lease is only watched"
    EXEMPT_CGROUP = "exempt cgroup"
    EXEMPT_CONTAINER = "exempt container"
    EXEMPT_USER = "exempt user"
    IN_CONTAINER = "no lease, and a user's exemption stops at containers"
    NO_LEASE = "no lease"

    @property
    def is_exemption(self) -> bool:
        return self in (Rule.EXEMPT_CGROUP, Rule.EXEMPT_CONTAINER, Rule.EXEMPT_USER)

    @property
    def is_the_last(self) -> bool:
        """Whether it is the guard's last rule, which denies unless the mode is audit."""
        return self in (Rule.IN_CONTAINER, Rule.NO_LEASE)


class Opener(NamedTuple):
    """All that the guard looks at in a process."""

    cgroup_ids: Collection[int]  # its own and those above it
    uids: Collection[int]  # real and filesystem
    in_container: bool = False
    container_ids: Collection[str] = ()


@dataclass(frozen=True)
class Exemptions:
    """The uids, the cgroups and the containers that may open every GPU outside a lease."""

    uids: frozenset[int]
    cgroup_ids: frozenset[int]
    container_ids: frozenset[str] = frozenset()
    spared_ids: frozenset[int] = frozenset()  # of containers' cgroups in which the uids still count
    stop_at_containers: bool = False

    def rule(self, opener: Opener) -> Rule:
        """Which rule applies to a process that is in no lease."""
        if not self.cgroup_ids.isdisjoint(opener.cgroup_ids):
            return Rule.EXEMPT_CGROUP
        if not self.container_ids.isdisjoint(opener.container_ids):
            return Rule.EXEMPT_CONTAINER
        if not self.uids.issuperset(opener.uids):
            return Rule.NO_LEASE
        is_stopped = opener.in_container and self.stop_at_containers
        is_spared = not self.spared_ids.isdisjoint(opener.cgroup_ids)
        return Rule.IN_CONTAINER if is_stopped and not is_spared else Rule.EXEMPT_USER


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

    def rule(self, device: Device, opener: Opener) -> Rule:
        cgroup_ids = opener.cgroup_ids
        if any((each, *device) in self.grants for each in cgroup_ids):
            return Rule.GRANTED
        if not self.leased.isdisjoint(cgroup_ids):
            return Rule.NOT_IN_LEASE
        if not self.watched.isdisjoint(cgroup_ids):
            return Rule.WATCHED
        return self.exemptions.rule(opener)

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
