"""Finding a GPU's holder among many processes."""

import asyncio
import subprocess
import time
from statistics import median

from gpufence.node import inventory
from gpufence.node.scans import scan_once
from support.node import Node

from . import Row, in_turns, ms, ratio, scaled, times

GPU = "/dev/nvidia0"
DESCRIPTORS = 16


def measure(scale):
    count = scaled(5000, scale)
    with Node(8) as node:
        node.call(_populate, count)
        holder = node.hold(GPU).pid

        def timed(*work):
            seconds, found = node.call(_timed, *work)
            assert holder in found, work
            return seconds

        seconds = in_turns(
            scaled(7, scale),
            ours=lambda: timed(_scan),
            fuser=lambda: timed(_tool, "fuser", GPU),
            lsof=lambda: timed(_tool, "lsof", "-t", GPU),
        )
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


def _timed(work, *arguments):
    began = time.perf_counter()
    found = work(*arguments)
    return time.perf_counter() - began, found


def _scan():
    """With the start of its child, which the daemon pays only once."""
    return [holder.process.pid for holder in asyncio.run(scan_once(inventory.read_gpus()))]


def _tool(*command):
    return list(map(int, subprocess.run(command, capture_output=True).stdout.split()))
