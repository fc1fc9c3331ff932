"""The startd is asked about the job after a GPU job before that one's wrapper runs."""

import json

import pytest

from support.node import PROBE, opened, until
from support.stand_in_startd import EXEC_WRAPPER, SLOT, answer_as_startd, stand_in_startd

STARTER = f"""
    until [ -e /run/go-$1 ]; do sleep 0.01; done
    (echo 0 >/sys/fs/cgroup/htcondor/condor_execute_slot1_1@node/cgroup.procs
     {EXEC_WRAPPER} {PROBE}) 2>&1
"""
STARTD = """
    for job in 1 2 3; do
        until [ -e /run/start-$job ]; do sleep 0.01; done
        /run/condor/sbin/condor_starter /run/starter.sh $job -a slot1_1
        echo "done $job"
    done
"""


def advertise(node, gpu, activity="Busy", and_then=":"):
    ads = json.dumps([SLOT | {"AssignedGPUs": f"CUDA{gpu}", "Activity": activity}])
    answer_as_startd(node, f"echo >>/run/queries; echo '{ads}'; {and_then}")


def queries(node):
    return node.read("/run/queries").count("\n")


def run_job(node, startd, number):
    node.sh(f"touch /run/start-{number} /run/go-{number}")
    return opened(startd.await_output(f"done {number}").stdout)[-1]


@pytest.fixture
def startd(node):
    """Its first job has ended."""
    node.cgroup("/htcondor/condor_execute_slot1_1@node")
    process = stand_in_startd(node, STARTD, STARTER)
    advertise(node, 0)
    assert run_job(node, process, 1) == {2} and queries(node) == 1
    until(lambda: not node.leases(), "its lease to end")
    return process


def test_an_early_answer_that_has_grown_old_is_not_believed(node, startd):
    node.write("/run/start-2", "")
    until(lambda: queries(node) == 2, "the early query")
    node.sh("sleep 1")
    advertise(node, 1)
    assert run_job(node, startd, 2) == {3}


def test_nor_one_from_before_the_job_was_running_in_its_slot(node, startd):
    advertise(node, 0, "Idle", "sed -i s/CUDA0/CUDA1/ $0; touch /run/go-2")
    node.write("/run/start-2", "")
    assert opened(startd.await_output("done 2").stdout)[-1] == {3}


def test_opening_the_starters_file_brings_one_query_at_most_and_none_for_a_later_job(node, startd):
    node.sh("for _ in $(seq 50); do cat /run/condor/sbin/condor_starter >/dev/null; done")
    assert node.states() == ["free"] * 4 and queries(node) <= 2
    advertise(node, 1)
    assert run_job(node, startd, 2) == {3}
