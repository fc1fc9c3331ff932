"""Many jobs on a real HTCondor."""

import itertools
from pathlib import Path

from support.node import until
from support.pool import DISCOVERY, POOL, Pool

_batches = itertools.count()


def crowded_pool(hardware, ids, jobs):
    """It has room for all of them at once, on GPUs that it shares on purpose."""
    offered = (ids * jobs)[: max(jobs, len(ids))]
    settings = f"""
        {DISCOVERY.partition("=")[0]} =
        MACHINE_RESOURCE_GPUs = {",".join(offered)}
        NUM_CPUS = {jobs}
        MEMORY = {256 * jobs}
        DISK = {(1 << 20) * jobs}
    """
    return Pool("25", settings, hardware)


class Batch:
    def __init__(self, pool, count, gpus, executable, arguments="", extra=""):
        self._pool, self._count = pool, count
        self._directory = f"{POOL}/jobs/batch{next(_batches)}"
        description = f"""
            executable = {executable}
            arguments = {arguments}
            initialdir = {self._directory}
            should_transfer_files = NO
            output = out.$(Process)
            {f"request_gpus = {gpus}" if gpus else ""}
            {extra}
            queue {count}
        """
        pool.output("install", "-d", "-o", "alice", self._directory)
        pool.tool("condor_submit", "-", stdin=description, user="alice")

    def outputs(self):
        """Once every job has printed something. It looks seldom, to disturb them little."""

        def complete():
            found = self._pool.call(_read_all, Path(self._directory))
            return len(found) == self._count and found

        return until(complete, f"{self._count} jobs", 600, pause=1)


def _read_all(directory):
    return list(filter(None, map(Path.read_text, directory.iterdir())))
