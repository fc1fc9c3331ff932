"""The daemon, with a planted bug or none. Each shows that one of the storm's checks can fail."""

import asyncio
import contextlib
import os
import signal
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from gpufence.daemon.leases.admission import Admission
from gpufence.daemon.leases.own_cgroups import OwnCgroups
from gpufence.daemon.leases.state import LeaseState
from gpufence.daemon.leases.teardown import Teardowns
from gpufence.errors import RefusedError
from gpufence.fence.writer import FenceWriter
from gpufence.ledger.writable import WritableLedger
from gpufence.model import Lease
from gpufence.node import processes
from gpufence.scan.child import ScannerChild
from gpufence.schedulers.htcondor import ads
from gpufence.schedulers.slurm.health import SlurmHealth
from support import crashing, event_loop


def _grants_a_neighbour():
    devices = Lease.devices.fget
    Lease.devices = property(lambda lease: {(a, b ^ 1) for a, b in devices(lease)} | devices(lease))


def _revokes_too_soon():
    def has_begun(lease):
        with contextlib.suppress(OSError, IndexError):
            pid = Path(f"/sys/fs/cgroup{lease.cgroups[0].path}/cgroup.procs").read_text().split()[0]
            return "(job) S" in Path(f"/proc/{pid}/stat").read_text()
        return False

    apply = FenceWriter.apply
    FenceWriter.apply = lambda it, leases, *rest: apply(it, filterfalse(has_begun, leases), *rest)


def _leases_only_the_first_gpu():
    assignment = ads.assignment

    def smaller(*arguments):
        return replace(found := assignment(*arguments), gpus=found.gpus[:1])

    ads.assignment = smaller


def _blames_an_exempt_holder():
    LeaseState.is_exempt = lambda *_: False


def _drains_a_sound_node():
    SlurmHealth.quarantine_on = lambda *_: "GPU 0 (a0) at 0000:41:00.0 is quarantined: no"


def _drains_with_no_refusal():
    SlurmHealth.quarantine_on = lambda *_: "something was wrong"


def _refuses_everyone():
    def refuse(*_):
        raise RefusedError("no")

    Admission.last_check = refuse


def _skips_teardown():
    async def nobody(*_):
        return [], []

    Teardowns._kill_and_scan = nobody
    ScannerChild.scan = lambda *_: asyncio.sleep(0, [])


def _kills_every_holder():
    judge = WritableLedger.judge

    def judge_and_kill(ledger, holders, *rest):
        for holder in holders:
            processes.kill(holder.process, signal.SIGKILL)
        judge(ledger, holders, *rest)

    WritableLedger.judge = judge_and_kill


def _keeps_cgroups():
    OwnCgroups.follow = lambda _: None


def _leaks_a_descriptor():
    forget = WritableLedger.forget
    WritableLedger.forget = lambda *arguments: (os.dup(0), forget(*arguments))


# Each with words of the violation that it must cause.
BUGS = {
    "wrong open": _grants_a_neighbour,
    "lost /dev": _revokes_too_soon,
    "too few GPUs": _leases_only_the_first_gpu,
    "needless quarantine": _blames_an_exempt_holder,
    "needless drain": _drains_a_sound_node,
    "something was wrong": _drains_with_no_refusal,
    "needless refusal": _refuses_everyone,
    "overlap": _skips_teardown,
    "wrong signal": _kills_every_holder,
    "left behind": _keeps_cgroups,
    "growth": _leaks_a_descriptor,
}


def main(bug):
    if bug:
        BUGS[bug]()
    event_loop.forbid_stalls()
    crashing.main()
