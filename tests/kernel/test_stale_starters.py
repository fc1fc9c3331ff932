"""Two starters for one slot, and a startd that gives no usable answer."""

import json

import pytest

from support.node import PROBE, opened, until
from support.stand_in_startd import EXEC_WRAPPER, SLOT, answer_as_startd, stand_in_startd

STARTER = f"""
    echo $$ >/run/starter-$1
    until [ -e /run/go-$1 ]; do sleep 0.02; done
    (echo 0 >/sys/fs/cgroup/htcondor/condor_execute_slot1_1@node/cgroup.procs
     {EXEC_WRAPPER} {PROBE}) 2>&1
    echo "done $1"
"""


@pytest.fixture
def startd(node):
    """It has an older and a newer starter for one slot, and each starts its job when told."""
    node.cgroup("/htcondor/condor_execute_slot1_1@node")
    starters = """
        for age in older newer; do
            /run/condor/sbin/condor_starter /run/starter.sh $age -a slot1_1 &
            until [ -s /run/starter-$age ]; do sleep 0.02; done; sleep 0.05
        done; wait
    """
    process = stand_in_startd(node, starters, STARTER)
    until(lambda: node.run("test", "-s", "/run/starter-newer").returncode == 0, "the starters")
    return process


def start_job(node, startd, age):
    node.write(f"/run/go-{age}", "")
    return startd.await_output(f"done {age}").stdout


@pytest.mark.parametrize("has_starter_pid", [True, False])
def test_an_old_starter_cannot_claim_its_successors_gpus(node, startd, has_starter_pid):
    ad = {**SLOT, "StarterPid": int(node.read("/run/starter-newer"))} if has_starter_pid else SLOT
    answer_as_startd(node, f"echo '{json.dumps([ad])}'")
    assert "slot1_1 has passed to another job" in start_job(node, startd, "older")
    assert opened(start_job(node, startd, "newer")) == [{2}]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo 'Failed to connect' >&2; exit 1", "condor_status failed: Failed to connect"),
        ("echo '[{'", "no JSON"),
        ("echo 3", "no list of ads"),
        ("true", "no slot named slot1_1"),
    ],
)
def test_without_the_startds_word_no_job_starts(node, startd, script, words):
    answer_as_startd(node, script)
    output = start_job(node, startd, "newer")
    assert words in output and opened(output) == []
