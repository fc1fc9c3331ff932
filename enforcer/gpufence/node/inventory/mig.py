"""MIG instances. procfs says which exist and what their capabilities are; NVML has their UUIDs."""

import functools
import re
from dataclasses import replace
from pathlib import Path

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
    """By names such as gpu0/gi1 and gpu0/gi1/ci0."""
    try:
        return _parse_minors((root / _MINORS).read_text(errors="replace"))
    except OSError:
        return {}


@functools.lru_cache(maxsize=1)
def _parse_minors(text: str) -> dict[str, int]:
    found = re.findall(r"^(gpu\d+/gi\d+(?:/ci\d+)?)/access\s+(\d+)\s*$", text, re.M)
    return {name: int(minor) for name, minor in found}


def listing(root: Path) -> list[Path]:
    return sorted((root / _TREE).glob("gpu*/mig/gi*/ci*"))


def with_instances(gpu: Gpu, survey: Survey, root: Path) -> list[Gpu]:
    card = survey.card(gpu.address, gpu.uuid, gpu.minor)
    named = {(each.gi, each.ci): each.uuid for each in card.instances or ()} if card else {}
    if gpu.minor is None:
        return [gpu]
    tree = root / _TREE / f"gpu{gpu.minor}/mig"
    if tree.is_dir():
        paths = (re.search(r"/gi(\d+)/ci(\d+)$", str(each)) for each in tree.glob("gi*/ci*"))
        ids = [(int(each[1]), int(each[2])) for each in paths if each]
    elif card and card.instances is not None:
        ids = list(named)
    else:
        return [gpu]
    major, minors = (capability_major(root), capability_minors(root)) if ids else (None, {})
    instances = [_instance(gpu, *each, named.get(each), major, minors) for each in sorted(ids)]
    capabilities = dict.fromkeys(file for each in instances for file in each.capabilities or ())
    is_known = not any(each.problem for each in instances)
    return [replace(gpu, capabilities=tuple(capabilities) if is_known else None), *instances]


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
    files = (DeviceFile(f"/dev/nvidia-caps/nvidia-cap{minors[n]}", major, minors[n]) for n in names)
    return replace(found, capabilities=tuple(files))
