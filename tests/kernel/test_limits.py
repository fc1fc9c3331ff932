"""What one user can take from the daemon, and what happens past a limit."""

import contextlib
import json
import os
import signal
import sys

import pytest

from gpufence.daemon.rpc.server import MAX_CONNECTIONS_PER_USER
from support.callers import connect, exchange
from support.floods import FLOODS, flooding
from support.node import ALL, GPUFENCE, UIDS, WRAPPER, one_line, until
from support.programs import make_maps_small
from support.stand_in_startd import JOB_START, one_slot_startd

STATUS = b'{"version": 1, "op": "status"}\n'
SUBORDINATE = 300_000
HOLD_IN_A_CONTAINER = """
import ctypes, os, socket, sys
uid, count = map(int, sys.argv[1:])
os.setuid(uid)
assert ctypes.CDLL(None).unshare(0x10000000) == 0  # CLONE_NEWUSER
held = [socket.socket(socket.AF_UNIX) for _ in range(count)]
for each in held:
    each.connect("/run/gpufence/socket")
print("holding", flush=True)
print(held[-1].recv(1000))
"""
# So that a slow test does not lose its idle connections.
PATIENT_DAEMON = """
import sys, gpufence.cli, gpufence.daemon.rpc.peer
gpufence.daemon.rpc.peer.IO_SECONDS = 600
del sys.argv[1]
gpufence.cli.main()
"""

_idle = []


def hold_connections(uids):
    _idle.extend(map(connect, uids))


def hang_up():
    while _idle:
        _idle.pop().close()


def ask_until_refused(uid):
    """How many were answered, and the refusal."""
    for answered in range(100 * MAX_CONNECTIONS_PER_USER):
        if "busy" in (reply := exchange(b"\n", uid)):
            return answered, json.loads(reply)["error"]
    return None, ""


def fill(directory):
    with open(f"{directory}/filler", "wb", buffering=0) as filler, contextlib.suppress(OSError):
        while True:
            filler.write(bytes(4096))


def test_one_users_idle_connections_shut_out_no_other(bare):
    node = bare
    node.start_daemon(sys.executable, "-c", PATIENT_DAEMON)
    node.call(hold_connections, [UIDS["bob"]] * MAX_CONNECTIONS_PER_USER)
    assert "512 connections" in node.call(exchange, STATUS, UIDS["bob"])
    job = node.run(WRAPPER, "/bin/true", user="bob", env={"_CONDOR_AssignedGPUs": "CUDA0"})
    assert one_line(job, 125).endswith("job: busy: a user may have 512 connections to the daemon\n")
    assert node.daemon.peek().stderr.count(f"turning uid {UIDS['bob']} away") == 1
    for uid in (UIDS["alice"], 0):
        assert json.loads(node.call(exchange, STATUS, uid))["ok"]
    node.call(hang_up)
    until(lambda: "busy" not in node.call(exchange, STATUS, UIDS["bob"]), "bob to be served")


def test_a_users_containers_count_as_one_but_accounts_in_their_range_do_not(bare):
    bare.write("/etc/subuid", f"bob:{SUBORDINATE}:65536\n")
    bare.start_daemon(sys.executable, "-c", PATIENT_DAEMON)
    container = bare.start(sys.executable, "-c", HOLD_IN_A_CONTAINER, SUBORDINATE + 1, 512)
    container.await_output("holding")
    second = bare.start(sys.executable, "-c", HOLD_IN_A_CONTAINER, SUBORDINATE + 2, 1)
    assert "busy" in second.wait().stdout
    assert json.loads(bare.call(exchange, STATUS, SUBORDINATE + 2))["ok"]


def test_a_user_who_asks_too_often_is_told_so(node):
    answered, refusal = node.call(ask_until_refused, UIDS["bob"])
    assert "50 connections to the daemon a second" in refusal
    assert answered >= MAX_CONNECTIONS_PER_USER
    assert json.loads(node.call(exchange, STATUS, UIDS["alice"]))["ok"]


@pytest.mark.parametrize("kind", FLOODS)
def test_a_job_starts_during_anothers_flood(node, kind):
    one_slot_startd(node)
    with flooding(node, kind):
        assert [node.output(*JOB_START) for _ in range(3)] == ["0\n"] * 3
    assert "Traceback" not in node.daemon.peek().stderr


def test_a_full_map_refuses_the_grant_and_keeps_the_others(bare):
    bare.call(make_maps_small, leases=2, grants=64)
    bare.start_daemon()
    kept, _ = bare.grant("a", "0"), bare.grant("b", "1")
    late = bare.cgroup("/jobs/c")
    refused = bare.gpufence("grant", "--cgroup", late, "--gpus", "2", "--name", "c")
    assert "is full" in one_line(refused)
    assert (bare.opens(cgroup=kept), bare.opens(cgroup=late)) == ({2}, set())
    bare.output(GPUFENCE, "release", "b")
    assert bare.opens(cgroup=bare.grant("c", "2")) == {0}


def test_a_full_run_refuses_grants_but_not_release_or_disarm(node):
    ended, late = node.grant("a", "0"), node.cgroup("/jobs/b")
    holder = node.hold("/dev/nvidia2", cgroup=ended)
    node.output("mount", "-o", "remount,size=4m", "/run")
    node.call(fill, "/run")
    refused = node.gpufence("grant", "--cgroup", late, "--gpus", "1", "--name", "b")
    assert "No space left" in one_line(refused) and node.opens(cgroup=late) == set()
    node.output(GPUFENCE, "release", "a")
    assert not holder.running and node.opens(cgroup=ended) == set()
    node.daemon.signal(signal.SIGSTOP)
    node.output(GPUFENCE, "disarm")
    assert node.opens() == ALL


def test_the_draft_of_a_killed_writer_is_removed(bare):
    writer = bare.start("true")
    writer.wait()
    dead, alive = f"/run/gpufence/.ledger.json.{writer.pid}", "/run/gpufence/.mode.1"
    for draft in (dead, alive):
        bare.write(draft, "half")
    bare.start_daemon()
    assert (bare.call(os.path.exists, dead), bare.call(os.path.exists, alive)) == (False, True)
