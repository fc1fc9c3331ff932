"""Finding a GPU's holder among many processes."""

import asyncio
import subprocess
from statistics import median

from gpufence.node import inventory
from gpufence.node.scans import ScannerChild
from support.node import Node

from . import Row, in_turns, ms, ratio, scaled, seconds_for, times

GPU = "/dev/nvidia0"
DESCRIPTORS = 16

# On the node. Like the daemon, it keeps its child from one scan to the next.
_loop, _scanner = asyncio.new_event_loop(), ScannerChild()


def measure(scale):
    count = scaled(5000, scale)
    with Node(8) as node:
        node.call(_populate, count)
        holder = node.hold(GPU).pid

        def timed(search, *arguments):
            return node.call(seconds_for, search, holder, *arguments)

        timed(_scan)
        seconds = in_turns(
            scaled(7, scale),
            ours=lambda: timed(_scan),
            fuser=lambda: timed(_tool, "fuser", GPU),
            lsof=lambda: timed(_tool, "lsof", "-t", GPU),
        )
        node.call(_stop)
    fuser, lsof = (ratio(seconds[each], seconds["ours"]) for each in ("fuser", "lsof"))
    yield Row(
        f"Holder scan, {count:,} processes",
        f"{ms(median(seconds['ours']))}, {times(fuser)} as fast as `fuser` and {times(lsof)} as "
        "`lsof`",
        "faster than both",
        min(fuser, lsof) > 1,
    )


def _populate(count):
    files = " ".join(f"{fd}</etc/passwd" for fd in range(3, DESCRIPTORS))
    script = f"exec {files}; for ((n = 0; n < {count}; n++)); do sleep 3600 & done"
    nothing = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
    subprocess.run(["bash", "-c", script], check=True, **nothing)


def _scan(holder):
    holders = _loop.run_until_complete(_scanner.scan(inventory.read_gpus()))
    assert holder in (each.process.pid for each in holders)


def _stop():
    _loop.run_until_complete(_scanner.stop())


def _tool(holder, *command):
    assert holder in map(int, subprocess.run(command, capture_output=True).stdout.split())
