"""Changes a running simulated node's hardware, and looks at it as a job would."""

import socket
import struct
import sys

from gpufence.sim import hardware

from .node import PROBE

_NETLINK_KOBJECT_UEVENT, _LEAST_MESSAGE_TYPE, _REQUEST = 15, 0x10, 1

# The user may read anything, so that it finds Python wherever that is.
AS_ALICE = (
    *("setpriv", "--reuid", "alice", "--regid", "alice", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
)
LIST_BY_NVML = """
import contextlib, pynvml
pynvml.nvmlInit()
for index in range(pynvml.nvmlDeviceGetCount()):
    with contextlib.suppress(pynvml.NVMLError):
        gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
        print(pynvml.nvmlDeviceGetUUID(gpu))
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
            print(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot)))
"""


def change(node, machine, uevent="pci"):
    node.call(hardware.change_to, machine)
    if uevent:
        node.call(_raise_uevent, uevent)


def _raise_uevent(subsystem):
    """The kernel passes it on, within the node's own network namespace."""
    event = f"bind@/devices/gpu\0ACTION=bind\0SUBSYSTEM={subsystem}\0".encode()
    header = struct.pack("=IHHII", 16 + len(event), _LEAST_MESSAGE_TYPE, _REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_KOBJECT_UEVENT) as kernel:
        kernel.sendto(header + event, (0, 0))


def seen_by_nvml(node, **options):
    return node.output(*AS_ALICE, sys.executable, "-c", LIST_BY_NVML, **options).split()


def open_files(node, pattern, **options):
    """The names of the files that alice can really open."""
    script = f'for f in {pattern}; do [ "$({PROBE} $f)" = opened: ] || echo "${{f##*/}}"; done'
    return set(node.sh(script, user="alice", **options).split())


def capabilities(node, minor, gi, ci=0):
    """By the driver's own table."""
    table = dict(map(str.split, node.read("/proc/driver/nvidia-caps/mig-minors").splitlines()))
    names = (f"gpu{minor}/gi{gi}/access", f"gpu{minor}/gi{gi}/ci{ci}/access")
    return [f"nvidia-cap{table[name]}" for name in names]
