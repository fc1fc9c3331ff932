"""Benchmarks. Each sets gpufence beside its alternative in one run, taking turns."""

import itertools
import math
import statistics
import time
from typing import NamedTuple

NAMES = ["opens", "jobs", "slurm", "docker", "leases", "handovers", "scans", "hooks", "verify"]
NAMES += ["floods", "rest", "trails"]


class Row(NamedTuple):
    what: str
    measured: str
    target: str
    is_met: bool

    def __str__(self):
        verdict = "met" if self.is_met else "**missed**"
        return f"| {self.what} | {self.measured} | {self.target} | {verdict} |"


def in_turns(rounds, **contenders):
    """Each one's figures. The order alternates, so that drift favours none."""
    figures = {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(contenders) if number % 2 else contenders:
            figures[name].append(contenders[name]())
    return figures


def seconds_for(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def ratio(ours, theirs):
    """The median over the rounds."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def gap_between(starts):
    """From one job's start to the next's."""
    return statistics.median(b - a for a, b in itertools.pairwise(sorted(map(float, starts))))


def job_row(what, gaps, whose, target):
    factor = ratio(gaps["fenced"], gaps["native"])
    measured = f"{times(factor)} of {whose} {ms(statistics.median(gaps['native']))} each"
    return Row(what, measured, f"at most {times(target)}", factor <= target)


def percentile(figures, share):
    return sorted(figures)[math.ceil(share * len(figures)) - 1]


def scaled(count, scale, least=1):
    return max(round(count * scale), least)


def times(factor):
    return f"{factor:.2f}\N{MULTIPLICATION SIGN}"


def ms(seconds):
    return f"{seconds * 1000:.{1 if seconds < 0.1 else 0}f} ms"
