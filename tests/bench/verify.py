"""`gpufence verify` of a full node, from its start to its exit."""

import subprocess
from statistics import median

from gpufence.sim import machines
from support.node import GPUFENCE, PROBE
from support.pool import POOL

from . import Row, ms, scaled, seconds_for
from .crowds import Batch, crowded_pool

JOB = f"""#!/bin/sh
PATH=/usr/bin:/bin
exec 9<>/dev/nvidia$({PROBE} | sed 's/.* //'); echo holding; exec sleep 600
"""


def measure(scale):
    jobs = scaled(64, scale, least=2)
    with crowded_pool(8, [gpu.uuid for gpu in machines.plain(8).nvidia], jobs) as pool:
        pool.write(f"{POOL}/job", JOB, 0o755)
        pool.start_fenced()
        Batch(pool, jobs, 1, f"{POOL}/job").outputs()
        report = pool.check("verify", code=0)
        assert len(report["holders"]) == jobs
        assert {job["checked_by"] for job in report["jobs"]} == {"probe"}
        seconds = median(pool.call(seconds_for, _verify) for _ in range(scaled(9, scale)))
    yield Row(f"`verify`, 8 GPUs and {jobs} HTCondor jobs", ms(seconds), "under 1 s", seconds < 1)


def _verify():
    subprocess.run([GPUFENCE, "verify"], check=True, capture_output=True)
