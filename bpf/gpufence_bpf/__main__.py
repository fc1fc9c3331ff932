"""Prints the guard as this kernel would get it: `python -m gpufence_bpf`, as root."""

import signal
import sys

from . import features, program
from .asm import disassemble
from .errors import BpfError

if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        policy = program.Policy((program.DeviceRange(195, 0, 253),))
        print(disassemble(program.build(policy, features.detect())))
    except BpfError as error:
        sys.exit(str(error))
