"""The daemon, with a planted bug or none. Each shows that one of the storm's checks can fail."""

import os
import signal

from gpufence.daemon.handover import Handovers
from gpufence.daemon.inspector import Inspector
from gpufence.daemon.own_cgroups import OwnCgroups
from gpufence.daemon.teardown import Teardowns
from gpufence.errors import RefusedError
from gpufence.ledger import Ledger
from gpufence.model import Lease
from gpufence.node import processes
from support import crashing


def _grants_a_neighbour():
    devices = Lease.devices.fget
    Lease.devices = property(lambda lease: {(a, b ^ 1) for a, b in devices(lease)} | devices(lease))


def _grants_nothing():
    Lease.devices = property(lambda _: set())


def _refuses_everyone():
    def refuse(*_):
        raise RefusedError("no")

    Handovers._checked = refuse


def _skips_teardown():
    async def nobody(*_):
        return []

    Teardowns._kill_and_scan = Inspector.inspect = nobody


def _kills_every_holder():
    judge = Ledger.judge

    def judge_and_kill(ledger, holders, *rest):
        for holder in holders:
            processes.kill(holder.process, signal.SIGKILL)
        judge(ledger, holders, *rest)

    Ledger.judge = judge_and_kill


def _keeps_cgroups():
    OwnCgroups.remove_spent = lambda _: None


def _leaks_a_descriptor():
    forget = Ledger.forget
    Ledger.forget = lambda *arguments: (os.dup(0), forget(*arguments))


# Each with the start of the violation that it must cause.
BUGS = {
    "wrong open": _grants_a_neighbour,
    "lost /dev": _grants_nothing,
    "needless refusal": _refuses_everyone,
    "overlap": _skips_teardown,
    "wrong signal": _kills_every_holder,
    "left behind": _keeps_cgroups,
    "growth": _leaks_a_descriptor,
}


def main(bug):
    if bug:
        BUGS[bug]()
    crashing.main()
