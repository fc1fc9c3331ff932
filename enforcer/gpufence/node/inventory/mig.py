"""MIG instances. procfs says which exist and what their capabilities are; NVML has their UUIDs."""

import functools
import os
import re
from dataclasses import replace
from pathlib import Path

from ... import files
from ...gpu import DeviceFile, Gpu, Mig
from ..nvml import Survey
from . import nvidia

# Both go by the GPU's minor, not its index.
_MINORS = "proc/driver/nvidia-caps/mig-minors"
_TREE = "proc/driver/nvidia/capabilities"
_USUAL_SPAN = (3, 4322)  # 1 and 2 are for configuring and monitoring, and later ones not MIG's


def capability_major(root: Path) -> int | None:
    return nvidia.character_majors(root).get("nvidia-caps")


def capability_span(root: Path) -> tuple[int, int]:
    minors = capability_minors(root).values()
    return (min(minors), max(minors)) if minors else _USUAL_SPAN


def capability_minors(root: Path) -> dict[str, int]:
    """Maps names such as gpu0/gi1 and gpu0/gi1/ci0 to their capabilities' minors."""
    try:
        return _parse_minors(files.read_text(root / _MINORS))
    except OSError:
        return {}


@functools.lru_cache(maxsize=1)
def _parse_minors(text: str) -> dict[str, int]:
    found = re.findall(r"^(gpu\d+/gi\d+(?:/ci\d+)?)/access\s+(\d+)\s*$", text, re.M)
    return {name: int(minor) for name, minor in found}


def listing(root: Path) -> list[tuple[int, int, int]]:
    """Lists each instance as its GPU's minor and its two ids."""
    trees = ((minor, f"{folder}/mig") for minor, folder in _numbered(f"{root}/{_TREE}", "gpu"))
    return sorted((minor, *ids) for minor, tree in trees for ids in _ids_in(tree))


def with_instances(gpus: list[Gpu], survey: Survey, root: Path) -> list[Gpu]:
    """Lists each GPU, followed by its instances."""
    # The driver's table has thousands of lines.
    numbers = functools.cache(lambda: (capability_major(root), capability_minors(root)))
    found = []
    for gpu in gpus:
        uuids = None if gpu.minor is None else _uuids_by_ids(gpu, survey, root)
        if uuids is None:
            found.append(gpu)
            continue
        instances = [_instance(gpu, *ids, uuids[ids], *numbers()) for ids in sorted(uuids)]
        capabilities = dict.fromkeys(file for each in instances for file in each.capabilities or ())
        is_known = not any(each.problem for each in instances)
        found += (replace(gpu, capabilities=tuple(capabilities) if is_known else None), *instances)
    return found


def _uuids_by_ids(gpu: Gpu, survey: Survey, root: Path) -> dict[tuple[int, int], str | None] | None:
    """None if nothing tells which instances it has."""
    card = survey.card(gpu.address, gpu.uuid, gpu.minor)
    named = {(each.gi, each.ci): each.uuid for each in card.instances or ()} if card else {}
    if os.path.isdir(tree := f"{root}/{_TREE}/gpu{gpu.minor}/mig"):
        return {ids: named.get(ids) for ids in _ids_in(tree)}
    return dict(named) if card and card.instances is not None else None


def _ids_in(tree: str) -> list[tuple[int, int]]:
    return [(gi, ci) for gi, folder in _numbered(tree, "gi") for ci, _ in _numbered(folder, "ci")]


def _numbered(directory: str, prefix: str) -> list[tuple[int, str]]:
    names = (name for name in files.names_in(directory) if name.startswith(prefix))
    numbers = (name.removeprefix(prefix) for name in names)
    return [(int(each), f"{directory}/{prefix}{each}") for each in numbers if each.isdecimal()]


def _instance(
    parent: Gpu, gi: int, ci: int, uuid: str | None, major: int | None, minors: dict[str, int]
) -> Gpu:
    # A render node skips the driver's checks, so no instance gets its parent's.
    uuid = uuid if uuid and not uuid.startswith("MIG-GPU-") else None
    found = replace(parent, uuid=uuid, drm=(), capabilities=(), mig=Mig(parent.uuid, gi, ci))
    names = [f"gpu{parent.minor}/gi{gi}", f"gpu{parent.minor}/gi{gi}/ci{ci}"]
    if major is None:
        return replace(found, minor=None, problem="/proc/devices lists no nvidia-caps")
    if not all(name in minors for name in names):
        return replace(found, minor=None, problem=f"/{_MINORS} does not list {names[1]}")
    own = (DeviceFile(f"/dev/nvidia-caps/nvidia-cap{minors[n]}", major, minors[n]) for n in names)
    return replace(found, capabilities=tuple(own))
