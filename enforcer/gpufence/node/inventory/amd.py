"""AMD's GPUs and partitions, from the KFD topology. Each is fenced by its render node.

/dev/kfd is shared, and the driver asks the device cgroup about the render node for it.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ...gpu import Amd, Device, Gpu, pci_address
from .drm import Adapter

_TOPOLOGY = "sys/class/kfd/kfd/topology"
_PROCESSES = "sys/class/kfd/kfd/proc"
_USED = "mem_info_vram_used"
_VENDOR = 0x1002
_MINOR = "drm_render_minor"
_UNREADABLE = f"its node in /{_TOPOLOGY} cannot be read; is root in exempt_users?"


def generation(root: Path) -> str | None:
    with contextlib.suppress(OSError):
        return (root / _TOPOLOGY / "generation_id").read_text(errors="replace")
    return None


def read_gpus(root: Path, adapters: list[Adapter], choice: Collection[str] | str) -> list[Gpu]:
    """Lists the AMD GPUs to fence, in ROCm's order."""
    gpus: list[Gpu] = []
    partitions: Counter[str] = Counter()
    for ordinal, node in enumerate(_gpu_nodes(root, adapters)):
        render = f"/dev/dri/renderD{node[_MINOR]}"
        own = next((a for a in adapters if any(file.path == render for file in a.files)), None)
        address = _address(node, own)
        partitions[address] += 1
        card = next((a for a in adapters if pci_address(a.name) == pci_address(address)), own)
        if isinstance(choice, str):
            is_apu = node.get("cpu_cores_count", 0) > 0
            is_chosen = not is_apu and card is not None and not card.has_connectors
        else:
            is_chosen = pci_address(address) in map(pci_address, choice)
        if own and is_chosen:
            [file] = (each for each in own.files if each.path == render)
            uuid = f"GPU-{node['unique_id']:016x}" if node.get("unique_id") else None
            place = Amd(partitions[address] - 1, ordinal, ordinal - len(gpus))
            gpu = Gpu(address, None, uuid, *file.device, None, own.files, (), amd=place)
            is_known = "vendor_id" in node
            gpus.append(gpu if is_known else replace(gpu, minor=None, problem=_UNREADABLE))
    # The partitions of a card can all have its UUID.
    uuids = Counter(gpu.uuid for gpu in gpus)
    return [gpu if uuids[gpu.uuid] == 1 else replace(gpu, uuid=None) for gpu in gpus]


def shared_devices(root: Path) -> set[Device]:
    """/dev/kfd, which belongs to no one GPU."""
    with contextlib.suppress(OSError, ValueError):
        major, minor = map(int, (root / "sys/class/kfd/kfd/dev").read_bytes().split(b":"))
        return {(major, minor)}
    return set()


def used_bytes(root: Path, gpu: Gpu) -> int | None:
    """The video memory in use on a whole card."""
    return _number(root / "sys/class/drm" / Path(gpu.device or "").name / "device" / _USED)


def bytes_by_pid(root: Path, gpu: Gpu) -> dict[int, int]:
    """The video memory of each process that the driver knows, which can include exited ones."""
    for node in (root / _TOPOLOGY).glob("nodes/*"):
        if gpu.device == f"/dev/dri/renderD{(_properties(node) or {}).get(_MINOR)}":
            found = (root / _PROCESSES).glob(f"[0-9]*/vram_{_number(node / 'gpu_id')}")
            return {int(each.parent.name): size for each in found if (size := _number(each))}
    return {}


def _number(path: Path) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return int(path.read_bytes())
    return None


def _gpu_nodes(root: Path, adapters: list[Adapter]) -> list[dict[str, int]]:
    folders = (each for each in (root / _TOPOLOGY).glob("nodes/*") if each.name.isdecimal())
    read = [_properties(each) for each in sorted(folders, key=lambda each: int(each.name))]
    nodes = [n for n in read if n is None or (n.get("vendor_id") == _VENDOR and _MINOR in n)]
    # The driver hides a node from whoever may not open it. That must not unfence it, or shift
    # the others, so AMD's render nodes that are left over stand in for those.
    renders = (re.search(r"renderD(\d+)", f.path) for a in adapters if a.is_amd for f in a.files)
    left = {int(each[1]) for each in renders if each} - {n[_MINOR] for n in nodes if n}
    spare = iter([{_MINOR: minor} for minor in sorted(left)] if None in nodes else [])
    return [*filter(None, (node or next(spare, None) for node in nodes)), *spare]


def _properties(folder: Path) -> dict[str, int] | None:
    try:
        text = (folder / "properties").read_text(errors="replace")
    except OSError:
        return None
    return {key: int(value) for key, value in re.findall(r"^(\w+) ([0-9]{1,20})$", text, re.M)}


def _address(node: dict[str, int], adapter: Adapter | None) -> str:
    if adapter and pci_address(adapter.name):
        return adapter.name
    # A partition is a platform device, and has its number where the PCI function would be.
    location = node.get("location_id", 0)
    return f"{node.get('domain', 0):04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}.0"
