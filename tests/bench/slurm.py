"""Empty jobs, back to back on one node of a real Slurm."""

from pathlib import Path

from gpufence_hooks.slurm import HOOKS
from support.cluster import SHARED, Cluster
from support.node import until

from . import gap_between, in_turns, job_row, scaled

VERSION = "26"
JOBS = 10
EMPTY_HOOKS = "\n".join(["PrologFlags=Contain", *(f"{key}=/bin/true" for key in HOOKS)])


def measure(scale):
    with Cluster(VERSION, False, n1=4) as native, Cluster(VERSION, False, n1=4) as fenced:
        native.set_up(EMPTY_HOOKS, integrate=False).launch()
        fenced.hosts[0].start_daemon()
        fenced.set_up().launch()
        for gpus, name, target in ((0, "without GPUs", 1.05), (1, "with one GPU", 1.25)):
            gaps = in_turns(
                scaled(6, scale),
                native=lambda gpus=gpus: _gap(native, gpus, scale),
                fenced=lambda gpus=gpus: _gap(fenced, gpus, scale),
            )
            leases = fenced.hosts[0].status()["totals"].get("leases", 0)
            assert bool(leases) == bool(gpus), "the hooks are not in use"
            yield job_row(f"Empty Slurm jobs {name}", gaps, "the empty hooks'", target)


def _gap(cluster, gpus, scale):
    """Each job takes every CPU, so the next one waits for its Epilog."""
    count, starts = scaled(JOBS, scale, least=2), f"{SHARED}/starts"
    cluster.write(starts, "", 0o666)
    options = ["--hold", "--cpus-per-task=8", *[f"--gres=gpu:{gpus}"] * bool(gpus)]
    jobs = [cluster.submit(f"date +%s.%N >>{starts}", *options) for _ in range(count)]
    cluster.output("scontrol", "release", ",".join(job.id for job in jobs))

    def complete():
        found = cluster.call(Path(starts).read_text).split()
        return len(found) == count and found

    found = until(complete, f"{count} jobs", 600, pause=1)
    cluster.await_idle()
    return gap_between(found)
