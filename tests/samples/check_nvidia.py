"""Real drivers' files, which are not part of the project: make test-samples SAMPLES=FOLDER."""

import os
import re
from pathlib import Path

import pytest

from gpufence import gpulist
from gpufence.gpu import pci_address
from gpufence.node import inventory
from gpufence.node.inventory import mig, nvidia

SAMPLES = Path(os.environ["SAMPLES"])


def check_information(root, text):
    address = re.search(r"Bus Location:\s*(\S+)", text)[1]
    write(root / f"proc/driver/nvidia/gpus/{address}/information", text)
    [gpu] = inventory.read_gpus(root=root)
    assert gpu.uuid == next(iter(re.findall(r"GPU-[0-9a-f-]{36}", text)), None)
    if "Device Minor" in text:
        assert (gpu.device, gpu.problem) == ("/dev/nvidia0", None)
    else:
        assert "no usable Device Minor" in gpu.problem


def check_devices(root, text):
    write(root / "proc/devices", text)
    assert nvidia.gpu_major(root) == 195
    assert f"{mig.capability_major(root)} nvidia-caps\n" in text


def check_capabilities(root, text):
    write(root / "proc/driver/nvidia-caps/mig-minors", text)
    assert mig.capability_span(root) == (3, 4322)
    assert len(mig.capability_minors(root)) == text.count("/access")


def check_order(root, text):
    cards = re.findall(r"Index: +(\d).*?Minor: +(\d).*?UUID: +(\S+).*?Location: +(\S+)", text, re.S)
    for _, minor, uuid, location in cards:
        information = f"GPU UUID: {uuid}\nDevice Minor: {minor}\n"
        write(root / f"proc/driver/nvidia/gpus/{location[4:]}/information", information)
    gpus = inventory.read_gpus(root=root)
    for index, minor, uuid, location in cards:
        found = {gpulist.resolve(name, gpus) for name in (index, f"nvidia{minor}", uuid, location)}
        assert [pci_address(gpu.address) for gpu in found] == [pci_address(location)]
    assert cards


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


CHECKS = {
    "information/*": check_information,
    "proc-devices/*": check_devices,
    "caps/*mig-minors*": check_capabilities,
    "order/*": check_order,
}
FILES = {path: check for pattern, check in CHECKS.items() for path in sorted(SAMPLES.glob(pattern))}
assert FILES, f"{SAMPLES} has none of {', '.join(CHECKS)}"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_it_reads_right(tmp_path, path):
    write(tmp_path / "proc/devices", "")
    FILES[path](tmp_path, path.read_text())
