"""A job whose starter lives on while the startd no longer lists it."""

import json

import pytest

from support.node import PROBE, opened, until
from support.stand_in_startd import EXEC_WRAPPER, answer_as_startd, stand_in_startd

STARTER = f"""
    until [ -e /run/go-$2 ]; do sleep 0.02; done
    (echo 0 >/sys/fs/cgroup/htcondor/condor_execute_$2@node/cgroup.procs
     {EXEC_WRAPPER} /bin/sh -c '{PROBE}; echo started $0 $$; exec sleep 600' $2) 2>&1
    sleep 600
"""
STARTD = "for n in 1 2; do /run/condor/sbin/condor_starter /run/starter.sh -a slot$n & done; wait"


def list_slot(node, name):
    ad = {"Name": f"{name}@node", "State": "Claimed", "JobId": name, "AssignedGPUs": "CUDA0"}
    answer_as_startd(node, f"echo '{json.dumps([ad])}'")


@pytest.fixture
def first_job(bare):
    """The startd, and the pid of the job that has GPU 0."""
    bare.configure("[handover]\ngrace_seconds = 1")
    bare.start_daemon()
    for name in ("slot1", "slot2"):
        bare.cgroup(f"/htcondor/condor_execute_{name}@node")
    startd = stand_in_startd(bare, STARTD, STARTER)
    list_slot(bare, "slot1")
    bare.write("/run/go-slot1", "")
    return startd, startd.await_output("started slot1").stdout.split()[-1]


def test_it_is_killed_for_a_newcomer(bare, first_job):
    startd, pid = first_job
    list_slot(bare, "slot2")
    bare.write("/run/go-slot2", "")
    assert opened(startd.await_output("started slot2").stdout) == [{2}, {2}]
    assert not bare.is_alive(pid) and "evicted for job slot2" in bare.daemon.peek().stderr


def test_it_is_killed_on_the_timer_but_never_on_silence(bare, first_job):
    _, pid = first_job
    for silence in ("exit 1", "echo '[]'"):
        answer_as_startd(bare, silence)
        bare.stop_daemon()
        bare.start_daemon().await_output(
            "condor_status failed" if "exit" in silence else "no slots"
        )
        assert bare.is_alive(pid) and list(bare.leases()) == ["slot1"]
    list_slot(bare, "slot2")
    bare.stop_daemon()
    bare.start_daemon().await_output("its scheduler no longer knows it")
    until(lambda: not bare.is_alive(pid), "the kill")
