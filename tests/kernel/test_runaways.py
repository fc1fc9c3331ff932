"""Processes that no listing can keep up with, and the freeze that catches them."""

import json
import sys

import pytest

from storm.jobs import MINORS
from support.node import GPUFENCE, Node, until
from support.stand_in_startd import EXEC_WRAPPER, SLOT, answer_as_startd, stand_in_startd

GPU = f"/dev/nvidia{MINORS[0]}"
CGROUP = "/htcondor/condor_execute_slot1_1@node"
FOLDER = f"/sys/fs/cgroup{CGROUP}"
STARTD = """
    for job in first second; do
        /run/condor/sbin/condor_starter /run/starter.sh $job -a slot1_1
    done
"""
STARTER = f"""
    until [ -e /run/$1 ]; do sleep 0.02; done
    (echo 0 >{FOLDER}/cgroup.procs
     {EXEC_WRAPPER} /bin/sh /run/$1) 2>&1 &
    until [ -e /run/$1-ends ]; do sleep 0.02; done
"""
# Each has GPU 0 locked for as long as any of its processes lives.
FORKS = f"exec /dev/shm/job forks own {MINORS[0]}"
MOVES = f"""
    exec 9<>{GPU}; flock 9; cd {FOLDER}; mkdir $(seq 40); echo started
    while :; do for below in *[0-9]; do echo 0 >$below/cgroup.procs; done; done
"""
DIES_BEFORE_A_THAW = """
import os, sys, gpufence.cli
from gpufence.node.cgroups import Hierarchy
write = Hierarchy.write
Hierarchy.write = lambda *it: os._exit(1) if it[2:] == ("cgroup.freeze", "0") else write(*it)
del sys.argv[1]
gpufence.cli.main()
"""


@pytest.fixture
def node():
    with Node(len(MINORS)) as node:
        node.compile("storm/job.c")
        yield node


def is_held(node):
    return node.run("flock", "--nonblock", GPU, "true").returncode == 1


def start_htcondor_job(node, script):
    node.output("chown", "alice", f"/sys/fs/cgroup{node.cgroup(CGROUP)}", f"{FOLDER}/cgroup.procs")
    startd = stand_in_startd(node, STARTD, STARTER)
    answer_as_startd(node, f"echo '{json.dumps([SLOT])}'")
    submit(node, "first", script)
    startd.await_output("started")
    assert is_held(node)
    return startd


def submit(node, name, script):
    node.write("/run/draft", script)
    node.output("mv", "/run/draft", f"/run/{name}")


def test_a_release_leaves_none(node):
    node.start_daemon()
    job = node.start("sh", "-c", FORKS, user="alice", cgroup=node.grant("a", "0"))
    assert job.wait().stdout.startswith("started") and is_held(node)
    node.release("a")
    assert not is_held(node) and node.states()[0] == "free"


@pytest.mark.parametrize("script", [FORKS, MOVES], ids=["forks", "moves"])
def test_the_end_of_a_starter_leaves_none(node, script):
    node.start_daemon()
    start_htcondor_job(node, script)
    node.write("/run/first-ends", "")
    until(lambda: not node.leases(), "the teardown")
    assert not is_held(node) and node.states()[0] == "free"


@pytest.mark.parametrize("then", ["restart", "lose the ledger", "disarm"])
def test_a_crash_in_the_kill_leaves_the_next_job_frozen_only_for_a_time(node, then):
    suspended = f"/sys/fs/cgroup{node.cgroup('/suspended')}/cgroup.freeze"
    node.sh(f"echo 1 >{suspended}")
    crashing = node.start_daemon(sys.executable, "-c", DIES_BEFORE_A_THAW)
    startd = start_htcondor_job(node, FORKS)
    node.write("/run/first-ends", "")
    crashing.wait()
    until(lambda: not node.read(f"{FOLDER}/cgroup.procs"), "the first job to die")
    submit(node, "second", "echo the second runs")
    until(lambda: node.read(f"{FOLDER}/cgroup.procs"), "the second job to join")
    assert node.read(f"{FOLDER}/cgroup.freeze") == "1\n"
    if then == "lose the ledger":
        node.output("rm", "/run/gpufence/ledger.json")
    if then == "disarm":
        node.output(GPUFENCE, "disarm")
    else:
        node.start_daemon()
    startd.await_output("the second runs")
    assert node.read(suspended) == "1\n"
