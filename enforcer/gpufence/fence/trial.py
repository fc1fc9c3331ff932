"""A guard for one cgroup alone. It is pinned nowhere, so it cannot outlive this process."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gpufence_bpf import features, guard, maps, program, syscalls
from gpufence_bpf.asm import assemble
from gpufence_bpf.containers import Host
from gpufence_bpf.syscalls import closing

from ..errors import NodeError
from ..gpu import Device
from ..model import Cgroup
from ..node.cgroups import Hierarchy
from . import as_node_error


@contextlib.contextmanager
def guarding(
    hierarchy: Hierarchy, cgroup: Cgroup, fenced: Iterable[tuple[int, int, int]]
) -> Iterator[Callable[[Iterable[Device]], None]]:
    """Nobody in the cgroup is exempt. Yields a function that sets which devices it is granted."""
    with as_node_error(), contextlib.ExitStack() as stack:
        guard.raise_memlock_limit()
        tables = {spec.name: maps.Map(spec, Path("/nonexistent")) for spec in maps.SPECS}
        fds = {name: stack.enter_context(closing(each.fd)) for name, each in tables.items()}
        policy = program.Policy(tuple(program.DeviceRange(*each) for each in fenced))
        code = assemble(program.build(policy, features.detect(), Host.ours(hierarchy.root)), fds)
        loaded = stack.enter_context(closing(syscalls.program_load("gpufence_trial", code)))
        place = stack.enter_context(
            closing(os.open(hierarchy.directory(cgroup.path), os.O_DIRECTORY))
        )
        before = set(syscalls.programs_in_effect(place))
        stack.enter_context(closing(syscalls.link_create(loaded, place)))
        if lost := before.difference(syscalls.programs_in_effect(place)):
            raise NodeError(f"a guard here would switch off device program {min(lost)}")
        tables[maps.LEASED.name].add([(cgroup.id,)])

        def grant(devices: Iterable[Device]) -> None:
            grants = tables[maps.GRANTS.name]
            grants.discard(grants.keys())
            grants.add((cgroup.id, *device) for device in devices)

        yield grant
