"""What stalls, or is as large as a job likes, delays only what needs it."""

import contextlib
import os
import signal
import sys

import pytest

from gpufence.daemon.audit.writer import MOST_WAITING_RECORDS
from support.callers import exchange
from support.faults import DeadMount
from support.node import ALL, GPUFENCE, UUIDS, one_line, until
from support.programs import make_maps_small

LOGS = "/var/log/gpufence"
INFORMATION = "/proc/driver/nvidia/gpus/0000:41:00.0/information"
# Each walk of /jobs/big waits while /run/gate exists, as it would if that job were huge.
SLOW_WALKS = """
import os, sys, time, gpufence.cli
from gpufence.node.cgroups import Hierarchy
pids = Hierarchy.pids
def gated(hierarchy, cgroup):
    while cgroup.path == "/jobs/big" and os.path.exists("/run/gate"):
        open("/run/walking", "w").close(); time.sleep(0.02)
    return pids(hierarchy, cgroup)
Hierarchy.pids = gated
del sys.argv[1]
gpufence.cli.main()
"""
WITH_STDERR_TO = 'fifo=$1; shift; exec "$@" 2<>"$fifo"'


def is_served(node):
    """A whole lease on the last GPU: its grant, its status and its teardown."""
    cgroup = node.grant("other", "3")
    holder = node.hold("/dev/nvidia1", cgroup=cgroup)
    assert node.states()[3] == "leased"
    node.release("other")
    return not holder.running and node.opens(cgroup=cgroup) == set()


def make_records(count):
    """Each is a refusal, for a GPU list that is not even looked up."""
    for _ in range(count):
        exchange(b'{"version": 1, "op": "grant", "name": "a", "gpus": ",", "cgroup": "/"}\n')


@contextlib.contextmanager
def log_disk_stalled(node):
    disk = DeadMount(node)
    node.output("mount", "--bind", disk.directory, LOGS)
    yield
    node.output("umount", "--lazy", "--no-canonicalize", LOGS)
    disk.let_go()


def test_case_45_only_records_wait_for_a_stalled_log_disk(node):
    job = node.grant("a", "0")
    node.ask("flush-log")
    with log_disk_stalled(node):
        node.release("a")
        assert node.opens(cgroup=job) == set() and is_served(node)
        assert "stalled" in until(lambda: node.status()["warnings"], "the warning")[0]
        node.output(GPUFENCE, "disarm")
        assert node.opens() == ALL
    events = [each["event"] for each in node.log("--job", "other")]
    assert [each for each in events if each != "denial"] == ["lease", "end", "kill", "handover"]


@pytest.mark.slow
def test_case_45_the_records_that_wait_are_bounded_and_a_loss_is_counted(node):
    node.grant("a", "0")
    node.ask("flush-log")
    with log_disk_stalled(node):
        node.call(make_records, MOST_WAITING_RECORDS + 10)
        assert node.status()["totals"]["lost_records"] == 10
        assert "gpufence_lost_records_total 10.0" in node.output(GPUFENCE, "metrics")
    until(lambda: [each for each in node.log() if each["event"] == "loss"], "the record of it")
    *_, loss, kept = node.log()
    assert (loss["count"], kept["event"], kept["job"]) == (10, "kept", "a")


def test_case_45_nor_does_a_daemon_wait_for_its_standard_error(bare):
    bare.output("mkfifo", "/run/unread")
    bare.daemon = bare.start("sh", "-c", WITH_STDERR_TO, "sh", "/run/unread", GPUFENCE, "daemon")
    until(lambda: bare.exists("/run/gpufence/socket"), "the daemon")
    bare.run("dd", "if=/dev/zero", "of=/run/unread", "oflag=nonblock", "bs=1")
    assert is_served(bare) and bare.stop_daemon(signal.SIGTERM).returncode == 0


def test_case_46_the_drivers_lock_holds_up_no_grant_even_over_a_restart(node):
    job, text = node.grant("a", "1"), node.read(INFORMATION)
    node.sh(f"mkfifo {INFORMATION}.new; mv {INFORMATION}.new {INFORMATION}")
    assert node.run("timeout", "0.2", "cat", INFORMATION).returncode == 124
    for _ in range(2):
        assert is_served(node) and node.opens(cgroup=job) == {3}
        assert [gpu["uuid"] for gpu in node.status()["gpus"]] == UUIDS
        node.stop_daemon()
        node.start_daemon()

    # What the driver says at last still counts.
    node.write("/run/text", text.replace("b1223334", "ee223334"))
    node.sh(
        f"exec 3>{INFORMATION}; rm {INFORMATION}; cp /run/text {INFORMATION}; cat /run/text >&3"
    )
    until(lambda: node.opens(cgroup=job) == set(), "the lease to lose a card that was replaced")


@pytest.mark.parametrize("step", ["grant", "release", "preempt"])
def test_case_47_others_are_served_during_the_walk_of_a_job(bare, step):
    bare.start_daemon(sys.executable, "-c", SLOW_WALKS)
    big = bare.cgroup("/jobs/big")
    member = bare.start("sleep", "600", user="alice", cgroup=big)
    if step != "grant":
        bare.grant("big", "0")
    bare.write("/run/gate", "")
    commands = {
        "grant": ("grant", "--cgroup", big, "--name", "big", "--gpus", "0"),
        "release": ("release", "big"),
        "preempt": ("run", "--gpus", "0", "--preempt", "true"),
    }
    command = bare.start(GPUFENCE, *commands[step])
    until(lambda: bare.exists("/run/walking"), "the walk")
    assert is_served(bare) and command.running
    assert bare.opens(cgroup=big) == ({2} if step == "preempt" else set())
    bare.sh("rm /run/gate")
    assert command.wait().returncode == 0 and member.running == (step == "grant")


def test_a_disarm_during_the_walk_of_a_job_spares_it(bare):
    bare.start_daemon(sys.executable, "-c", SLOW_WALKS)
    member = bare.start("sleep", "600", user="alice", cgroup=bare.grant("big", "0"))
    bare.write("/run/gate", "")
    release = bare.start(GPUFENCE, "release", "big")
    until(lambda: bare.exists("/run/walking"), "the walk")
    bare.output(GPUFENCE, "disarm")
    bare.sh("rm /run/gate")
    assert release.wait().returncode == 0 and member.running


def test_case_47_a_crowd_without_a_lease_is_named_in_part_and_waited_out_in_full(bare):
    crowd = "exec 9<>/dev/nvidia2; for _ in $(seq 100); do sleep 600 & done; echo ready; wait"
    bare.start("sh", "-c", crowd, user="bob").await_output("ready")
    bare.start_daemon()
    [quarantine] = bare.status()["gpus"][0]["quarantines"]
    assert len(quarantine["pids"]) == 16 and "at least 15 more" in quarantine["reason"]
    bare.output("kill", "-KILL", *quarantine["pids"])
    assert "stays quarantined" in one_line(bare.gpufence("resume", "0"))


def test_a_start_that_waits_for_the_driver_has_armed_the_guard_and_can_be_stopped(bare):
    bare.sh(f"rm {INFORMATION}; mkfifo {INFORMATION}")
    daemon = bare.start(GPUFENCE, "daemon")
    until(lambda: bare.opens() == set(), "the guard")
    daemon.signal(signal.SIGTERM)
    assert daemon.wait().returncode == 0 and bare.opens() == set()


def make_cgroups(parent, count):
    for number in range(count):
        os.mkdir(f"/sys/fs/cgroup{parent}/{number}")


@pytest.mark.slow
def test_case_47_five_thousand_cgroups_and_processes_are_never_walked_on_the_event_loop(node):
    """The node itself fails the test if they are."""
    crowd = "exec 9<>/dev/nvidia2; for _ in $(seq 5000); do sleep 600 & done; echo ready; wait"
    run = node.start(GPUFENCE, "run", "--gpus", "0", "--name", "big", "sh", "-c", crowd)
    run.await_output("ready")
    [cgroup] = node.leases()["big"]["cgroups"]
    node.call(make_cgroups, cgroup, 5000)
    assert is_served(node)
    node.release("big")
    assert node.states() == ["free"] * 4 and not node.exists(f"/sys/fs/cgroup{cgroup}")


def test_case_48_commands_give_up_on_a_stopped_daemon_which_then_does_not_obey_them(node):
    kept, late = node.grant("a", "0"), node.cgroup("/jobs/b")
    node.configure('mode = "audit"')
    node.daemon.signal(signal.SIGSTOP)
    commands = [
        node.start(GPUFENCE, *words)
        for words in (
            ("release", "a"),
            ("grant", "--cgroup", late, "--name", "b", "--gpus", "1"),
            ("quarantine", "2", "--reason", "late"),
            ("resume", "2"),
            ("reload",),
            ("run", "--gpus", "3", "true"),
        )
    ]
    for command, code in zip(commands, [1, 1, 1, 1, 1, 125], strict=True):
        assert "it is stopped or hung" in one_line(command.wait(), code)
    node.daemon.signal(signal.SIGCONT)
    assert is_served(node) and node.states() == ["leased", "free", "free", "free"]
    assert (node.opens(cgroup=kept), node.opens(cgroup=late)) == ({2}, set())


@pytest.mark.parametrize("key", ["exempt_users", "exempt_cgroups"])
def test_case_49_a_list_past_the_limit_is_refused(node, key):
    node.configure(f"{key} = {[f'/n{number}' for number in range(1025)]}")
    assert "the limit is 1024; nothing has changed" in one_line(node.gpufence("reload"))
    assert is_served(node) and node.opens(user=None) == ALL


def test_case_49_a_full_list_can_be_swapped_for_another(node):
    node.call(make_cgroups, node.cgroup("/x"), 2048)
    for first in (0, 1024):
        node.reload(f"exempt_cgroups = {[f'/x/{first + number}' for number in range(1024)]}")
    assert (node.opens(cgroup="/x/0"), node.opens(cgroup="/x/2047")) == (set(), ALL)


def test_case_49_settings_that_the_kernel_rejects_are_undone(bare):
    bare.call(make_maps_small, leases=2, grants=64, exemptions=2)
    bare.start_daemon()
    bare.configure('mode = "audit"\nexempt_users = ["root", "condor", "bob"]')
    assert "is full, with 2 entries; nothing has changed" in one_line(bare.gpufence("reload"))
    assert bare.status()["mode"] == "enforce" and bare.read("/run/gpufence/mode") == "enforce\n"
    assert is_served(bare) and (bare.opens(user="bob"), bare.opens(user="condor")) == (set(), ALL)
