"""Real faults, planted on a simulated node."""

import os
import signal
import stat
import struct
import sys
from pathlib import Path

from gpufence.node import linux

from .node import until

# bpf(2) refuses root once it has none of the capabilities that matter.
WITHOUT_BPF = ("setpriv", "--bounding-set=-all,+dac_override,+dac_read_search")

_MOUNT = Path("/run/stuck")


class Unkillable:
    """A process that holds a GPU and outlives SIGKILL, as one stuck in a driver does."""

    def __init__(self, node, cgroup, device):
        serve = "from support.faults import never_answer; never_answer()"
        self._filesystem = node.start(sys.executable, "-c", serve)
        self._filesystem.await_output("mounted")
        script = f"exec 3<>{device}; exec stat {_MOUNT}/file"
        self.process = node.start("sh", "-c", script, user="alice", cgroup=cgroup)
        self._filesystem.await_output("caught")

    def let_go(self):
        self._filesystem.signal(signal.SIGKILL)
        until(lambda: not self.process.running, "the holder to die")


def never_answer():
    """Serves FUSE. Once its request has been read, a process waits whatever signal it gets."""
    os.mknod("/dev/fuse", stat.S_IFCHR | 0o600, os.makedev(10, 229))
    _MOUNT.mkdir()
    fuse = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={fuse},rootmode=40755,user_id=0,group_id=0,allow_other"
    linux.mount("stuck", _MOUNT, "fuse", options=options)
    [unique] = struct.unpack_from("=Q", os.read(fuse, 1 << 20), 8)
    protocol_version = struct.pack("=II", 7, 22).ljust(24, b"\0")
    os.write(fuse, struct.pack("=IiQ", 16 + len(protocol_version), 0, unique) + protocol_version)
    print("mounted", flush=True)
    os.read(fuse, 1 << 20)
    print("caught", flush=True)
    signal.pause()
