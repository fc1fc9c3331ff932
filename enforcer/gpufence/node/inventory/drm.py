"""Each adapter's /dev/dri nodes. Their numbers follow the order of probing, and no GPU's minor."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from ... import files
from ...gpu import DeviceFile, pci_address

_NODE = re.compile(r"(card|renderD)[0-9]+")
_NUMBERS = re.compile(rb"([0-9]{1,4}):([0-9]{1,6})\s*")


class Adapter(NamedTuple):
    """A graphics adapter, with its DRM nodes."""

    name: str  # its PCI address, but for a platform device
    files: tuple[DeviceFile, ...]
    has_connectors: bool
    is_amd: bool


def read_adapters(root: Path) -> list[Adapter]:
    directory = f"{root}/sys/class/drm"
    names = sorted(files.names_in(directory))
    owners: dict[str, list[DeviceFile]] = {}
    for name in filter(_NODE.fullmatch, names):
        with contextlib.suppress(OSError):  # it has just gone
            owner = os.path.basename(os.readlink(f"{directory}/{name}/device"))
            if numbers := _NUMBERS.fullmatch(files.read(f"{directory}/{name}/dev")):
                file = DeviceFile(f"/dev/dri/{name}", int(numbers[1]), int(numbers[2]))
                owners.setdefault(owner, []).append(file)
    # Such as card0-DP-1. An accelerator in a virtual machine has a virtual one.
    screens = (name for name in names if re.match(r"card\d+-(?!Writeback|Virtual)", name))
    with_screens = {f"/dev/dri/{name.partition('-')[0]}" for name in screens}
    return [
        Adapter(
            owner,
            tuple(own),
            any(file.path in with_screens for file in own),
            _is_amd(owner, f"{directory}/{os.path.basename(own[0].path)}"),
        )
        for owner, own in owners.items()
    ]


def _is_amd(owner: str, node: str) -> bool:
    with contextlib.suppress(OSError):
        return files.read(f"{node}/device/vendor").strip() == b"0x1002"
    return owner.startswith("amdgpu_xcp")


def files_at(address: str, adapters: list[Adapter]) -> tuple[DeviceFile, ...]:
    found = (each.files for each in adapters if pci_address(each.name) == pci_address(address))
    return next(found, ())
