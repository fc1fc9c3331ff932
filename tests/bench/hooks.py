"""Many wrappers that ask at the same moment, each for a MIG instance."""

import fcntl
import os
import time

from gpufence.sim import machines
from support.node import WRAPPER, until
from support.pool import POOL

from . import Row, ms, scaled, times
from .crowds import Batch, crowded_pool

GATE = f"{POOL}/gate"
# Under any other name, the daemon would take the script or its shell for the job, and lease it.
HOLD_BACK_FILE = f"{POOL}/{os.path.basename(WRAPPER)}"
SHELL = f"{POOL}/shell/{os.path.basename(WRAPPER)}"
# Starters take their time, so the jobs gather here first.
HOLD_BACK = f"""#!{SHELL}
echo >>{GATE}; /usr/bin/flock --shared {GATE} /bin/true; exec {WRAPPER} "$@"
"""
JOB = "#!/bin/sh\n/bin/date +%s.%N; exec /bin/sleep 600\n"


def measure(scale):
    hooks, instances = scaled(256, scale, least=10), scaled(56, scale, least=2)
    fewer = scaled(hooks, 0.1)
    few, _ = _start_at_once(fewer, scaled(instances, 0.1))
    many, refused = _start_at_once(hooks, instances)
    yield Row(
        f"{hooks} hooks at once, {instances} MIG instances",
        f"{ms(many)}, {times(many / few)} of what {fewer} take; {refused} refused",
        f"at most {times(hooks / fewer)}, none refused",
        many / few <= hooks / fewer and not refused,
    )


def _start_at_once(hooks, instances):
    """The seconds until the last job runs, and the refusals."""
    gpus = -(-instances // 7)
    ids = [each.uuid for gpu in machines.mig(gpus).nvidia for each in gpu.instances][:instances]
    with crowded_pool(f"mig:{gpus}", ids, hooks) as pool:
        pool.output("install", "-D", "/bin/sh", SHELL)
        pool.write(HOLD_BACK_FILE, HOLD_BACK, 0o755)
        pool.write(f"{POOL}/job", JOB, 0o755)
        pool.write(GATE, "", 0o666)
        pool.integrate()
        pool.write(f"{POOL}/config.d/99-hold-back", f"USER_JOB_WRAPPER = {HOLD_BACK_FILE}\n")
        pool.start_daemon()
        pool.start_condor()
        gate = pool.call(_close_gate)
        batch = Batch(pool, hooks, 1, f"{POOL}/job")
        until(lambda: len(pool.read(GATE)) == hooks, "the jobs to gather", 600, pause=1)
        time.sleep(3)  # for the startd to settle
        assert not pool.leases()
        opened_at = pool.call(_open_gate, gate)
        last = max(map(float, batch.outputs()))
        status = pool.status()
        assert len(status["leases"]) == hooks
        assert len({gpu for lease in status["leases"] for gpu in lease["gpus"]}) == instances
        return last - opened_at, int(status["totals"].get("refusals", 0))


def _close_gate():
    gate = os.open(GATE, os.O_RDONLY)
    fcntl.flock(gate, fcntl.LOCK_EX)
    return gate


def _open_gate(gate):
    now = time.time()
    os.close(gate)
    return now
