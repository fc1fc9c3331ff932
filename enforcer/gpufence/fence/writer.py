"""Makes the guard say what the ledger says."""

from collections.abc import Iterable

from gpufence_bpf import features, maps
from gpufence_bpf.program import DeviceRange, Policy

from ..model import Cgroup, Lease
from . import Fence, as_node_error, remove_guard
from .loaded import Loaded
from .rules import Exemptions, Rules


class FenceWriter(Fence):
    """A Fence that can also arm the guard and change its maps."""

    _loaded: Loaded | None = None

    @as_node_error()
    def arm(
        self, fenced: Iterable[tuple[int, int, int]], audit: bool, stops_at_containers: bool
    ) -> None:
        """Attaches and pins the right program. That is cheap if it is already there."""
        self._features = self._features or features.detect()
        ranges = tuple(DeviceRange(*each) for each in fenced)
        policy = Policy(ranges, audit, stops_at_containers and self.sees_containers)
        if self._loaded == Loaded(self.program_id or 0, policy):
            self._guard.pin()
            return
        self._loaded = Loaded(self._guard.arm(policy, self._features), policy)
        self._loaded.save()

    @as_node_error()
    def spare(self, cgroups: Iterable[Cgroup]) -> None:
        """For the daemon's own container, where NVML is needed before anything else is known."""
        self._guard.map(maps.SPARED).add(_as_keys(each.id for each in cgroups))

    @as_node_error()
    def disarm(self) -> None:
        self._guard.detach()
        remove_guard()

    @as_node_error()
    def apply(self, leases: Iterable[Lease], exemptions: Exemptions, only_revoke: bool) -> None:
        """Writes only the difference, so what stays allowed is never denied in between."""
        wanted = Rules.of(list(leases), exemptions)
        container_ids = (each.encode() for each in exemptions.container_ids)
        # Every step must leave a safe state: a cgroup is marked before it gets its grants, and
        # loses them before its mark.
        steps = [
            (self._guard.map(maps.LEASED), _as_keys(wanted.leased)),
            (self._guard.map(maps.WATCHED), _as_keys(wanted.watched)),
            (self._guard.map(maps.EXEMPT_UIDS), _as_keys(exemptions.uids)),
            (self._guard.map(maps.EXEMPT_CGROUPS), _as_keys(exemptions.cgroup_ids)),
            (self._guard.map(maps.EXEMPT_CONTAINERS), _as_keys(container_ids)),
            (self._guard.map(maps.SPARED), _as_keys(exemptions.spared_ids)),
        ]
        grants = self._guard.map(maps.GRANTS)
        granted = grants.keys()
        grants.discard(granted - wanted.grants)
        if only_revoke:
            return
        changes = [(table, table.keys(), keys) for table, keys in steps]
        # Add to every map before deleting from any: an exemption can move from a user to a cgroup.
        try:
            for table, present, keys in changes:
                if len(present | keys) > table.spec.max_entries:
                    table.discard(present - keys)
                table.add(keys - present)
        finally:
            for table, present, keys in changes:
                table.discard(present - keys)
        grants.add(wanted.grants - granted)


def _as_keys(ids: Iterable[int | bytes]) -> set[maps.Key]:
    return {(each,) for each in ids}
