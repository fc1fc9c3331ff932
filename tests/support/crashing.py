"""The daemon, made to die by SIGKILL just before its Nth change to the node."""

import os
import signal
import sys
from pathlib import Path

import gpufence.cli
from gpufence import files
from gpufence.node import linux
from gpufence.node.cgroups import Hierarchy
from gpufence_bpf import syscalls

FUSE = Path("/dev/shm/crash-after")  # N, counted from when it appears; /run can be full

_CHANGES = {
    files: ["replace"],
    syscalls: ["map_update", "map_delete", "pin", "link_create", "link_update"],
    Hierarchy: ["create", "write", "remove"],
    linux: ["pidfd_send_signal"],
}


def main():
    made = 0

    def counted(change):
        def call(*arguments, **options):
            nonlocal made
            if FUSE.exists() and (made := made + 1) > int(FUSE.read_text()):
                os.kill(os.getpid(), signal.SIGKILL)
            return change(*arguments, **options)

        return call

    for owner, names in _CHANGES.items():
        for name in names:
            setattr(owner, name, counted(getattr(owner, name)))
    del sys.argv[1]  # the path of the command that this stands in for
    gpufence.cli.main()
