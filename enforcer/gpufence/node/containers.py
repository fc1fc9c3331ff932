"""Whether a process is in a container, by the same two signs that the guard goes by."""

import contextlib
import os
import re
from pathlib import Path

from ..errors import RefusedError
from ..model import Cgroup, ProcessId
from . import mounts, processes
from .cgroups import Hierarchy, lineage

# The monitor of podman and CRI-O has the container's id too, and is on the host.
_ID_AT_END = re.compile(r"(?<!-conmon-)([0-9a-f]{64})(\.scope)?\Z")
_DEEPEST_CGROUP = 8


def ids_in(cgroup_path: str) -> dict[str, str]:
    """Maps the id of each container around a cgroup to that container's cgroup, outermost first."""
    return {found[1]: path for path in lineage(cgroup_path) if (found := _ID_AT_END.search(path))}


def genuine_ids_in(hierarchy: Hierarchy, cgroup_path: str) -> frozenset[str]:
    """Leaves out the cgroups that a user has made, since those can have any name."""

    def is_roots(path: str) -> bool:
        with contextlib.suppress(OSError):
            return hierarchy.owner(path) == 0
        return True  # it is gone, and so its last process is exiting

    return frozenset(each for each, path in ids_in(cgroup_path).items() if is_roots(path))


def is_inside(process: ProcessId, cgroup_path: str) -> bool:
    return bool(ids_in(cgroup_path)) or has_own_pids_and_root(process)


def has_own_pids_and_root(process: ProcessId) -> bool:
    try:
        ours, its = (os.readlink(f"/proc/{pid}/ns/pid") for pid in ("self", process.pid))
        return ours != its and _root_of(1) != _root_of(process.pid)
    except OSError:
        return False


def _root_of(pid: int) -> tuple[str, str] | None:
    """Finds a process's root in its mount table, as the directory may be on a dead mount."""
    roots = [(each.device, each.root) for each in mounts.table(pid) if each.point == Path("/")]
    return roots[-1] if roots else None


def cgroup_around(hierarchy: Hierarchy, process: ProcessId) -> Cgroup | None:
    """Returns the cgroup of the container that a process is in, if it is in one."""
    with contextlib.suppress(RefusedError, OSError):
        path = processes.cgroup_path(process)
        if path != "/" and is_inside(process, path):
            return hierarchy.look_up([path, *ids_in(path).values()][-1])
    return None


def around_us(hierarchy: Hierarchy) -> set[Cgroup]:
    """Returns the cgroup of the container that gpufence itself runs in, or nothing."""
    me = processes.identify(os.getpid())
    return set(filter(None, [me and cgroup_around(hierarchy, me)]))


def running(hierarchy: Hierarchy) -> set[Cgroup]:
    return set(filter(None, (cgroup_around(hierarchy, each) for each in processes.everyone())))


def find_cgroup(hierarchy: Hierarchy, container_id: str) -> Cgroup | None:
    """None unless the container runs."""
    for cgroup in hierarchy.descendants("/", _DEEPEST_CGROUP):
        if container_id in cgroup.path and container_id in genuine_ids_in(hierarchy, cgroup.path):
            return cgroup
    return None
