"""Empty jobs, back to back on one claim of a real HTCondor."""

from support.pool import Pool

from . import gap_between, in_turns, job_row, scaled
from .crowds import Batch

SITE = "NUM_CPUS = 1"
JOBS = 30


def measure(scale):
    with Pool("25", SITE) as native, Pool("25", SITE) as fenced:
        native.start_condor()
        fenced.start_fenced()
        for gpus, name, target in ((0, "without GPUs", 1.03), (1, "with one GPU", 1.25)):
            gaps = in_turns(
                scaled(24, scale),
                native=lambda gpus=gpus: _gap(native, scaled(JOBS, scale, least=3), gpus),
                fenced=lambda gpus=gpus: _gap(fenced, scaled(JOBS, scale, least=3), gpus),
            )
            leases = fenced.status()["totals"].get("leases", 0)
            assert bool(leases) == bool(gpus), "the wrapper is not in use"
            yield job_row(f"Empty HTCondor jobs {name}", gaps, "the native pool's", target)


def _gap(pool, count, gpus):
    starts = Batch(pool, count, gpus, "/bin/date", "+%s.%N").outputs()
    pool.await_idle()
    return gap_between(starts)
