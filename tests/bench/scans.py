"""Finding a GPU's holder among many processes."""

import asyncio
import subprocess
from statistics import median

from gpufence.node import inventory
from gpufence.scan.child import ScannerChild
from support.node import Node

from . import Row, in_turns, ms, ratio, scaled, seconds_for, times

GPU = "/dev/nvidia0"
DESCRIPTORS = 16
MORE = 10  # times the descriptors

# On the node. Like the daemon, it keeps its child from one scan to the next.
_loop, _scanner = asyncio.new_event_loop(), ScannerChild()


def measure(scale):
    count, rounds = scaled(5000, scale), scaled(7, scale)
    with Node(8) as usual, Node(8) as crowded:

        def timer(node, descriptors):
            node.call(_populate, count, descriptors)
            holder = node.hold(GPU).pid
            node.call(_scan, holder)
            return lambda search, *arguments: node.call(seconds_for, search, holder, *arguments)

        timed, timed_with_more = timer(usual, DESCRIPTORS), timer(crowded, MORE * DESCRIPTORS)
        seconds = in_turns(
            rounds,
            ours=lambda: timed(_scan),
            more=lambda: timed_with_more(_scan),
            fuser=lambda: timed(_tool, "fuser", GPU),
            lsof=lambda: timed(_tool, "lsof", "-t", GPU),
        )
        usual.call(_stop)
        crowded.call(_stop)
    fuser, lsof, more = (
        ratio(seconds[each], seconds["ours"]) for each in ("fuser", "lsof", "more")
    )
    yield Row(
        f"Holder scan, {count:,} processes",
        f"{ms(median(seconds['ours']))}, {times(fuser)} as fast as `fuser` and {times(lsof)} as "
        "`lsof`",
        f"at least {times(10)} `fuser`",
        fuser >= 10,
    )
    yield Row(
        f"The same with {MORE} times the descriptors",
        f"{ms(median(seconds['more']))}, {times(more)} as long",
        f"at most {times(MORE)}",
        more <= MORE,
    )


def _populate(count, descriptors):
    files = " ".join(f"{fd}</etc/passwd" for fd in range(3, descriptors))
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
