"""How long one user's wrapper takes while another user floods the node."""

import subprocess
import time
from statistics import median

from support.floods import FLOODS, flooding
from support.node import Node
from support.stand_in_startd import JOB_START, one_slot_startd

from . import Row, ms, percentile, scaled, seconds_for

MOST_DELAY_SECONDS = 0.1


def measure(scale):
    count = scaled(200, scale, least=3)
    with Node() as node:
        node.start_daemon()
        one_slot_startd(node)
        quiet = node.call(_start_jobs, count)
        for kind, name in FLOODS.items():
            with flooding(node, kind):
                seconds = node.call(_start_jobs, count)
            delay = percentile(seconds, 0.99) - percentile(quiet, 0.99)
            yield Row(
                f"A job's start beside {name}",
                f"{_spread(seconds)}; quiet {_spread(quiet)}",
                f"under {ms(MOST_DELAY_SECONDS)} more at p99",
                delay < MOST_DELAY_SECONDS,
            )


def _spread(seconds):
    return f"median {ms(median(seconds))}, p99 {ms(percentile(seconds, 0.99))}"


def _start_jobs(count):
    """Spread over several turns of the daemon's timer."""
    return [time.sleep(0.05) or seconds_for(_start_job) for _ in range(count)]


def _start_job():
    output = subprocess.check_output(JOB_START, text=True)
    assert output == "0\n", output
