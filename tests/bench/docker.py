"""Empty Docker universe jobs, back to back on one claim of a real HTCondor."""

from support.docker import IN_DOCKER, ON_HTCONDOR, Docker
from support.pool import Pool

from . import gap_between, in_turns, job_row, scaled
from .crowds import Batch

SITE = f"NUM_CPUS = 1\n{ON_HTCONDOR}"
JOBS = 8


def measure(scale):
    with Pool("25", SITE) as native, Pool("25", SITE) as fenced:
        Docker(native), Docker(fenced)
        native.start_condor()
        fenced.start_fenced()
        gaps = in_turns(
            scaled(6, scale), native=lambda: _gap(native, scale), fenced=lambda: _gap(fenced, scale)
        )
        assert fenced.status()["totals"]["leases"], "the wrapper is not in use"
    yield job_row("Empty Docker universe jobs with one GPU", gaps, "the native pool's", 1.1)


def _gap(pool, scale):
    """By the node's uptime, since BusyBox's date has only whole seconds."""
    extra = f"{IN_DOCKER}\ntransfer_executable = false"
    batch = Batch(pool, scaled(JOBS, scale, least=2), 1, "/bin/cat", "/proc/uptime", extra)
    starts = [each.split()[0] for each in batch.outputs()]
    pool.await_idle()
    return gap_between(starts)
