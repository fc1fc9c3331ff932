"""Empty jobs, back to back on one claim of a real HTCondor."""

from itertools import pairwise
from statistics import median

from support.pool import Pool

from . import Row, in_turns, ms, ratio, scaled, times
from .crowds import Batch

SITE = "NUM_CPUS = 1"
JOBS = 30


def measure(scale):
    with Pool("25", SITE) as native, Pool("25", SITE) as fenced:
        native.start_condor()
        fenced.start_fenced()
        for gpus, name, target in ((0, "without GPUs", 1.05), (1, "with one GPU", 1.5)):
            gaps = in_turns(
                scaled(8, scale),
                native=lambda gpus=gpus: _gap(native, gpus, scale),
                fenced=lambda gpus=gpus: _gap(fenced, gpus, scale),
            )
            leases = fenced.status()["totals"].get("leases", 0)
            assert bool(leases) == bool(gpus), "the wrapper is not in use"
            factor = ratio(gaps["fenced"], gaps["native"])
            yield Row(
                f"Empty HTCondor jobs {name}",
                f"{times(factor)} of the native pool's {ms(median(gaps['native']))} each",
                f"at most {times(target)}",
                factor <= target,
            )


def _gap(pool, gpus, scale):
    """From one job's start to the next's."""
    starts = Batch(pool, scaled(JOBS, scale, least=3), gpus, "/bin/date", "+%s.%N").outputs()
    pool.await_idle()
    return median(b - a for a, b in pairwise(sorted(map(float, starts))))
