"""Stand-ins for the schedulers' tools, which answer from files and can hang or fail on cue."""

from pathlib import Path

HOME = Path("/dev/shm/schedulers")
STARTD = HOME / "condor_startd"
HANGS, FAILS = HOME / "hangs", HOME / "fails"


def install_tool(name, script, can_fail=True):
    faults = f"while [ -e {HANGS} ]; do sleep 0.1; done; [ -e {FAILS} ] && exit 1"
    (HOME / name).write_text(f"#!/bin/sh\n{faults if can_fail else ''}\n{script}\n")
    (HOME / name).chmod(0o755)


def publish(name, text):
    (HOME / "new").write_text(text)
    (HOME / "new").replace(HOME / name)
