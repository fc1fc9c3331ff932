"""Reading a full trail beside the first release, and the trails of a cluster."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from gpufence import trail
from gpufence.gpu import Gpu
from gpufence.model import Cgroup, Lease
from gpufence.names import Names
from support.node import GPUFENCE, RELEASED, Node

from . import Row, in_turns, ratio, scaled, seconds_for, times

MEGABYTE = 1 << 20
BEGINS = 1772323200
GPUS = [
    Gpu(f"0000:4{n}:00.0", n, f"GPU-a022333{n}-4445-5667-899a-abbccddeeff0", 195, n)
    for n in range(8)
]


def records(node):
    """Each job is a new one, and takes eight minutes. They never end."""

    def record(at, event, number, **more):
        cgroup = Cgroup(number, f"/system.slice/htcondor/condor_execute_slot1_{number % 8}@{node}")
        known_as = Names(f"user{number % 50}@lab", "physics", f"ap#{number}.{node}#{BEGINS}")
        gpus, began = (GPUS[number % 8],), BEGINS + 60 * number
        lease = Lease(f"{number}.0", "htcondor", 1000, "slot", gpus, (cgroup,), began=began)
        fields = trail.of_lease(lease) | known_as._asdict() | more
        found = trail.new(event, f"{event} of {lease} on {gpus[0]}", fields)
        return trail.encode(found | {"time": trail.stamp(BEGINS + at), "node": node})

    for number in range(1 << 30):
        if number >= 8:
            yield record(60 * number - 2, "end", number - 8)
            use = {"sampled_seconds": 470.0, "held_seconds": [400.0]}
            yield record(60 * number - 1, "handover", number - 8, seconds=0.01, **use)
        yield record(60 * number, "lease", number, seconds=0.02)


def write_trail(folder, node, size):
    """In eight parts, as the daemon leaves it. Returns the time of its middle."""
    folder.mkdir(parents=True, exist_ok=True)
    lines, ends = records(node), []
    for age in reversed(range(trail.PARTS)):
        with trail.part(folder / "audit.jsonl", age).open("wb") as file:
            while file.tell() < size / trail.PARTS:
                file.write(line := next(lines))
        ends.append(json.loads(line)["time"])
    return ends[trail.PARTS // 2]


def measure(scale):
    yield _moment(scale)
    yield _cluster(scale)


def _moment(scale):
    def ask(command):
        found = json.loads(node.output(command, "log", "--json", "--at", middle))["leases"]
        assert len(found) in (7, 8)

    with Node() as node:
        middle = node.call(write_trail, Path("/var/log/gpufence"), "n1", 128 * MEGABYTE * scale)
        seconds = in_turns(
            scaled(3, scale),
            ours=lambda: seconds_for(ask, GPUFENCE),
            first=lambda: seconds_for(ask, RELEASED),
        )
    share = ratio(seconds["ours"], seconds["first"])
    measured = f"{min(seconds['ours']):.2f} s, {times(share)} of the first release's time"
    return Row("`log --at`, a trail of 128 MiB", measured, f"under {times(0.25)}", share < 0.25)


def _cluster(scale):
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, f"n{number}") for number in range(scaled(300, scale, least=4))]
        for folder in folders:
            write_trail(folder, folder.name, 4 * MEGABYTE * scale)
        quarter, _ = _report(folders[: len(folders) // 4])
        whole, memory = _report(folders)
    growth = whole / quarter
    measured = f"{whole:.0f} s, {times(growth)} of what a quarter take; {memory / MEGABYTE:.0f} MiB"
    is_met = growth <= 4.4 and memory < 200 * MEGABYTE
    what = "`report --by job`, 300 nodes with 4 MiB each"
    return Row(what, measured, f"at most {times(4.4)}, under 200 MiB", is_met)


def _report(folders):
    """By job, which has the most rows. Returns its seconds and its peak of memory."""
    began = time.perf_counter()
    command = [GPUFENCE, "report", "--by=job", "--csv", *folders]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        rows = sum(1 for _ in process.stdout)
        _, status, used = os.wait4(process.pid, 0)
        process.returncode = status
    assert status == 0 and rows > 8 * len(folders)
    return time.perf_counter() - began, used.ru_maxrss * 1024
