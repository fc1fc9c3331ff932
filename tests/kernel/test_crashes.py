"""The daemon is killed between every two of its steps, and the next start puts things right."""

import itertools
import sys

import pytest

from support.crashing import FUSE
from support.node import GPUFENCE, MINORS, UUIDS, until

CRASHING = (sys.executable, "-c", "from support.crashing import main; main()")
pytestmark = pytest.mark.slow

MINOR_OF = dict(zip(UUIDS, MINORS, strict=True))


def settled_leases(node):
    def settled():
        status = node.status()
        return status if all(gpu["state"] in ("free", "leased") for gpu in status["gpus"]) else None

    return {lease["name"]: lease for lease in until(settled, "every teardown")["leases"]}


@pytest.mark.parametrize("newcomer", ["grant", "run"])
def test_a_crash_at_any_step_of_a_preemption(bare, newcomer):
    bare.configure("[handover]\ngrace_seconds = 0")
    bare.start_daemon(*CRASHING)
    neighbours = bare.grant("neighbour", "3")
    neighbour = bare.hold("/dev/nvidia1", cgroup=neighbours)
    old, new = bare.cgroup("/jobs/old"), bare.cgroup("/jobs/new")
    request = ("--name", "new", "--gpus", "1,2", "--preempt")
    request += ("--cgroup", new) if newcomer == "grant" else ("true",)

    for steps in itertools.count():
        bare.grant("old", "0,1")
        victim = bare.hold("/dev/nvidia3", before="trap '' TERM", cgroup=old)
        bare.write(f"{FUSE}.new", str(steps))
        bare.sh(f"mv {FUSE}.new {FUSE}")
        outcome = bare.gpufence(newcomer, *request)
        bare.sh(f"rm {FUSE}")
        if outcome.returncode == 0 and bare.gpufence("status").returncode == 0:
            break
        bare.daemon.wait()
        assert not (victim.running and bare.opens(cgroup=new)), steps
        assert (bare.opens(cgroup=neighbours), bare.opens()) == ({1}, set())

        bare.start_daemon(*CRASHING)
        leases = settled_leases(bare)
        assert victim.running == ("old" in leases) and not {"old", "new"} <= leases.keys(), steps
        for name, cgroup in (("old", old), ("new", new), ("neighbour", neighbours)):
            leased = {MINOR_OF[gpu] for gpu in leases[name]["gpus"]} if name in leases else set()
            assert bare.opens(cgroup=cgroup) == leased, (steps, name)
        assert not bare.sh("find /sys/fs/cgroup -name 'gpufence-*'"), steps
        for name in leases.keys() - {"neighbour"}:
            bare.release(name)
    assert steps > 10 and neighbour.running and not victim.running


def test_a_crash_at_any_step_of_the_first_start(bare):
    for steps in itertools.count():
        bare.write(FUSE, str(steps))
        daemon = bare.start(*CRASHING, GPUFENCE, "daemon")
        until(
            lambda d=daemon: not d.running or "armed on" in d.peek().stderr, "the start's outcome"
        )
        if daemon.running:
            break
        bare.start_daemon()
        assert (bare.opens(cgroup=bare.grant("a", "0")), bare.opens()) == ({2}, set()), steps
        bare.stop_daemon()
        bare.sh("rm -r /run/gpufence /sys/fs/bpf/gpufence")
    assert steps > 10
