"""The daemon and its scanner, while eight jobs run and nothing happens."""

import time

from support.node import Node
from support.usage import usage_of

from . import Row, scaled

MOST_MEGABYTES, MOST_OF_A_CORE = 60, 0.003


def measure(scale):
    seconds = scaled(120, scale)
    with Node(8) as node:
        daemon = node.start_daemon().pid
        for gpu in node.status()["gpus"]:
            node.hold(gpu["device"], cgroup=node.grant(f"job{gpu['index']}", gpu["id"]))
        time.sleep(scaled(10, scale))
        before = node.call(usage_of, daemon)
        time.sleep(seconds)
        after = node.call(usage_of, daemon)
    share = (after.cpu_seconds - before.cpu_seconds) / seconds
    yield Row(
        "The daemon and its scanner at rest",
        f"{after.megabytes:.0f} MiB resident, {share:.2%} of a core",
        f"under {MOST_MEGABYTES} MiB and {MOST_OF_A_CORE:.1%}",
        after.megabytes < MOST_MEGABYTES and share < MOST_OF_A_CORE,
    )
