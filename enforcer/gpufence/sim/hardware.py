"""Stand-ins for NVIDIA's device nodes and procfs files.

A stand-in is a pty of the node's own devpts, bind-mounted as /dev/nvidiaN: a real character
device that can be opened and held. /proc/devices gives the ptys' major as the driver's.
"""

import os
from pathlib import Path

from ..node import linux
from .filesystems import cover

_SHARED_NODES = {"nvidia-modeset": 254, "nvidiactl": 255}
_MINORS = 256


def install(gpus: int) -> list[int]:
    """Returns descriptors that must stay open for the stand-ins to work."""
    # All minors are taken, so that the terminals which programs open lie outside the fence.
    masters = []
    for _ in range(_MINORS):
        master, slave = os.openpty()
        os.close(slave)
        masters.append(master)
    for name, minor in ({f"nvidia{minor}": minor for minor in range(gpus)} | _SHARED_NODES).items():
        pty = Path(f"/dev/pts/{minor}")
        pty.chmod(0o666)
        Path("/dev", name).touch()
        linux.mount(str(pty), Path("/dev", name), flags=linux.MS_BIND)

    cover(Path("/proc/driver"))
    _register_driver(os.major(os.stat("/dev/nvidiactl").st_rdev))
    for index in range(gpus):
        # As on many real nodes, minors are out of PCI order: 2, 3, 0, 1 for four GPUs.
        _describe_gpu(index, minor=(index + gpus // 2) % gpus)
    return masters


def _register_driver(major: int) -> None:
    devices = Path("/proc/devices")
    lines = [line for line in devices.read_text().split("\n") if "nvidia" not in line]
    lines[1:1] = [f"{major:3} {name}" for name in ("nvidia", *_SHARED_NODES)]
    copy = Path("/run/.devices")
    copy.write_text("\n".join(lines))
    linux.mount(str(copy), devices, flags=linux.MS_BIND)


def _describe_gpu(index: int, minor: int) -> None:
    # The addresses and UUIDs that `condor_gpu_discovery -simulate` reports, so that a real
    # HTCondor can run on the node.
    address = f"0000:{0x40 + index:02x}:00.0"
    uuid = f"GPU-{(0xA0 + 0x11 * index) % 256:02x}223334-4445-5667-899a-abbccddeeff0"
    folder = Path("/proc/driver/nvidia/gpus", address)
    folder.mkdir(parents=True)
    (folder / "information").write_text(
        "Model: \t\t Simulated GPU\n"
        f"GPU UUID: \t {uuid}\n"
        "Bus Type: \t PCIe\n"
        f"Bus Location: \t {address}\n"
        f"Device Minor: \t {minor}\n"
        "GPU Excluded:\t No\n"
    )
