"""Processes that fork and exit faster than they can be listed."""

import json

import pytest

from storm.jobs import MINORS
from support.node import GPUFENCE, WRAPPER, Node, until
from support.stand_in_startd import SLOT, answer_as_startd, stand_in_startd

GPU = f"/dev/nvidia{MINORS[0]}"
# It has GPU 0 locked for as long as any of its processes lives.
JOB = f"/dev/shm/job forks own {MINORS[0]}"
CGROUP = "/htcondor/condor_execute_slot1_1@node"
STARTD = """
    read -r _ </run/go; /run/condor/sbin/condor_starter /run/starter.sh -a slot1_1; sleep 600
"""
STARTER = f"""
    (echo 0 >/sys/fs/cgroup{CGROUP}/cgroup.procs
     exec setpriv --reuid alice env _CONDOR_AssignedGPUs=CUDA0 {WRAPPER} {JOB}) 2>&1
    until [ -e /run/end ]; do sleep 0.02; done
"""


@pytest.fixture
def node():
    with Node(len(MINORS)) as node:
        node.compile("storm/job.c")
        node.start_daemon()
        yield node


def is_held(node):
    return node.run("flock", "--nonblock", GPU, "true").returncode == 1


def test_a_release_leaves_none(node):
    job = node.start(*JOB.split(), user="alice", cgroup=node.grant("a", "0"))
    assert job.wait().stdout.startswith("started") and is_held(node)
    node.output(GPUFENCE, "release", "a")
    assert not is_held(node) and node.states()[0] == "free"


def start_htcondor_job(node):
    node.cgroup(CGROUP)
    node.output("mkfifo", "/run/go")
    startd = stand_in_startd(node, STARTD, STARTER)
    answer_as_startd(node, f"echo '{json.dumps([SLOT])}'")
    node.sh("echo >/run/go")
    startd.await_output("started")
    assert is_held(node)


def test_the_end_of_a_starter_leaves_none(node):
    start_htcondor_job(node)
    node.write("/run/end", "")
    until(lambda: not node.leases(), "the teardown")
    assert not is_held(node) and node.states()[0] == "free"


def test_a_crash_in_the_kill_leaves_no_frozen_cgroup_for_the_next_job(node):
    start_htcondor_job(node)
    node.stop_daemon()
    node.write("/run/end", "")
    folder = f"/sys/fs/cgroup{CGROUP}"
    node.sh(f"cd {folder}; echo 1 >cgroup.freeze")
    kill = f"xargs -r kill -9 <{folder}/cgroup.procs || :; cat {folder}/cgroup.procs"
    until(lambda: not node.sh(kill), "the kill")
    node.start_daemon()
    until(lambda: not node.leases(), "the teardown")
    assert node.read(f"{folder}/cgroup.freeze") == "0\n"
