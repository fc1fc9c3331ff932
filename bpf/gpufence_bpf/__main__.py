"""Prints the guard as this kernel would get it: `python -m gpufence_bpf`, as root."""

import signal
import sys
from pathlib import Path

from . import features, program
from .asm import disassemble
from .containers import Host
from .errors import BpfError

if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        found = features.detect()
        fenced = (program.DeviceRange(195, 0, 253),)
        policy = program.Policy(fenced, stops_at_containers=found.containers is not None)
        print(disassemble(program.build(policy, found, Host.ours(Path("/sys/fs/cgroup")))))
    except BpfError as error:
        sys.exit(str(error))
