"""From a job's last instruction to the first of the job that waits for its GPU."""

import subprocess
import time
from statistics import median

from gpufence import client, protocol
from support.node import GPUFENCE, MINORS, Node, until

from . import Row, ms, percentile, scaled

TARGET_SECONDS = 0.05
# Both times are taken with the GPU open or about to be, and include starting date(1).
JOB = f"date +%s.%N; exec 9<>/dev/nvidia{MINORS[0]}; read -r _; exec date +%s.%N"


def measure(scale):
    with Node() as node:
        node.start_daemon()
        gaps = node.call(_relay, scaled(300, scale, least=2))
    worst = percentile(gaps, 0.99)
    yield Row(
        "Last holder's exit to the newcomer's exec",
        f"{ms(worst)} at p99 of {len(gaps)}; median {ms(median(gaps))}",
        f"under {ms(TARGET_SECONDS)}",
        worst < TARGET_SECONDS,
    )


def _relay(count):
    def start():
        command = [GPUFENCE, "run", "--gpus", "0", "--user", "alice", "--wait", "60"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen([*command, "sh", "-c", JOB], **pipes)

    gaps, holder = [], start()
    holder.stdout.readline()
    for _ in range(count):
        newcomer = start()
        until(lambda: client.ask(protocol.Status())["waiting"], "the newcomer to wait")
        time.sleep(0.1)  # moving into a cgroup is quicker just after another move
        ended = float(holder.communicate(b"\n")[0])
        gaps.append(float(newcomer.stdout.readline()) - ended)
        holder = newcomer
    holder.communicate(b"\n")
    return gaps
