"""Where a process runs: in a cgroup of version 1, or far from a GPU."""

import contextlib
import functools
import os
from collections.abc import Iterable
from pathlib import Path

from ..model import ProcessId
from . import mounts, processes


def v1_devices_cgroup(process: ProcessId) -> Path | None:
    path = processes.v1_cgroup_path(process, "devices")
    return root / path.lstrip("/") if path and (root := _v1_devices_root()) else None


@functools.cache
def _v1_devices_root() -> Path | None:
    roots = (mount.point for mount in mounts.visible("cgroup") if mount.root == "/")
    return next((each for each in roots if (each / "devices.list").exists()), None)


def cpus_of(running: Iterable[ProcessId]) -> set[int]:
    cpus = set()
    for process in running:
        with contextlib.suppress(OSError):
            cpus |= os.sched_getaffinity(process.pid)
    return cpus


def numa_home(pci_address: str) -> tuple[int, set[int]] | None:
    """A device's NUMA node, and that node's CPUs."""
    folder = Path("/sys/bus/pci/devices", pci_address.lower())
    with contextlib.suppress(OSError, ValueError):
        node = int((folder / "numa_node").read_text())
        spans = (each.partition("-") for each in (folder / "local_cpulist").read_text().split(","))
        cpus = {cpu for low, _, high in spans for cpu in range(int(low), int(high or low) + 1)}
        return (node, cpus) if node >= 0 else None
    return None
