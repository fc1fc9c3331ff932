"""Holders that the scan finds, and GPUs that admins take out."""

import signal
import sys
import time

import pytest

from support.faults import Unkillable, hold_a_file_on_a_dead_mount
from support.node import ALL, GPUFENCE, UUIDS, one_line, until

FREE = ["free"] * 4
FIRST_QUARANTINED = ["quarantined", "free", "free", "free"]

RECEIVE = """
import os, signal, socket
listener = socket.socket(socket.AF_UNIX); listener.bind("\\0pass"); listener.listen()
os.setuid(61002)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print("listening", flush=True)
[fd] = socket.recv_fds(listener.accept()[0], 1, 1)[1]
print("received", flush=True)
signal.sigwait([signal.SIGUSR1]); os.close(fd); signal.pause()
"""
SEND = """
import os, socket
link = socket.socket(socket.AF_UNIX); link.connect("\\0pass")
socket.send_fds(link, [b"x"], [os.open("/dev/nvidia2", os.O_RDWR | os.O_NOCTTY)])
"""


@pytest.fixture
def quick(bare):
    bare.configure("[handover]\nkill_seconds = 0.5")
    bare.start_daemon()
    return bare


def python(node, program, **options):
    return node.start(sys.executable, "-c", program, **options)


def pass_a_descriptor_out(node, cgroup):
    shell = python(node, RECEIVE)
    shell.await_output("listening")
    assert python(node, SEND, cgroup=cgroup).wait().returncode == 0
    shell.await_output("received")
    return shell


def test_case_12_a_login_is_denied_before_during_and_after_a_lease(node):
    assert node.opens() == set()
    cgroup = node.grant("a", "0,1,2,3")
    assert (node.opens(), node.opens(cgroup=cgroup)) == (set(), ALL)
    node.release("a")
    assert node.opens() == node.opens(cgroup=cgroup) == set()


def test_case_14_an_orphan_is_killed_before_the_next_lease(node):
    orphaning = "exec 9<>/dev/nvidia2; setsid sleep 600 >&- 2>&- & echo $!; kill -9 $$"
    orphan = node.run(
        "sh", "-c", orphaning, user="alice", cgroup=node.grant("a", "0")
    ).stdout.strip()
    assert node.is_alive(orphan)
    node.release("a")
    assert not node.is_alive(orphan) and node.states() == FREE


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGUSR1], ids=["exits", "closes"])
def test_case_15_a_descriptor_passed_out_quarantines_its_gpu_until_it_is_gone(node, how):
    shell = pass_a_descriptor_out(node, node.grant("a", "0,1"))
    named = f"pid {shell.pid} (python"
    assert named in one_line(node.gpufence("release", "a"))
    assert shell.running and node.states() == FIRST_QUARANTINED
    assert "of bob, in cgroup /user.slice/session.scope" in node.output(GPUFENCE, "status")
    assert "bob" not in node.gpufence("status", user="alice").stdout
    assert named in one_line(node.gpufence("run", "--gpus", "0", "true"), 125)
    assert named in one_line(node.gpufence("resume", "0"))
    shell.signal(how)
    until(lambda: node.states() == FREE, "the GPU to return")


def test_the_timer_finds_a_holder_on_a_leased_gpu_and_the_job_keeps_it(node):
    cgroup = node.grant("a", "0")
    pass_a_descriptor_out(node, cgroup)
    until(lambda: node.states() == FIRST_QUARANTINED, "the next scan")
    assert node.opens(cgroup=cgroup) == {2}


def test_a_holder_in_another_lease_has_no_right_either(node):
    shell = pass_a_descriptor_out(node, node.grant("a", "0"))
    node.sh(f"echo {shell.pid} >/sys/fs/cgroup{node.grant('b', '1')}/cgroup.procs")
    assert "in cgroup /jobs/b" in one_line(node.gpufence("release", "a"))
    node.release("b")
    until(lambda: node.states() == FREE, "the GPU to return")


def test_the_first_scan_comes_before_the_first_grant_and_spares_the_exempt(bare):
    bare.configure('exempt_cgroups = ["/monitor"]')
    early = bare.hold("/dev/nvidia2", "bob")
    bare.hold("/dev/nvidia3", None)
    bare.hold("/dev/nvidia0", cgroup=bare.cgroup("/monitor/agent"))
    bare.start_daemon()
    assert bare.states() == FIRST_QUARANTINED and early.running
    bare.output(GPUFENCE, "run", "--gpus", "1,2", "true")
    assert bare.states() == FIRST_QUARANTINED


def test_a_holder_that_loses_its_exemption_is_found(bare):
    bare.configure('exempt_users = ["root", "bob"]')
    bare.start_daemon()
    bare.hold("/dev/nvidia2", "bob")
    bare.sh("sed -i /^bob:/d /etc/passwd")
    bare.daemon.await_output("quarantined GPU 0")


def test_a_cgroup_can_be_granted_the_gpu_that_it_already_holds(bare):
    bare.hold("/dev/nvidia2", cgroup=bare.cgroup("/jobs/a"))
    bare.start_daemon()
    assert bare.states() == FIRST_QUARANTINED
    assert bare.opens(cgroup=bare.grant("a", "0")) == {2} and bare.states()[0] == "leased"


def test_nothing_is_quarantined_in_audit_mode_and_what_began_there_is_found_later(bare):
    bare.configure('mode = "audit"')
    bare.hold("/dev/nvidia2")
    bare.start_daemon()
    watched = bare.grant("a", "1")
    job, _ = (bare.hold(f"/dev/nvidia{minor}", cgroup=watched) for minor in (3, 0))
    assert bare.states() == ["free", "leased", "free", "free"]
    bare.stop_daemon()
    bare.configure("")
    bare.start_daemon()
    assert bare.states() == ["quarantined", "leased", "free", "free"]
    released = bare.gpufence("release", "a")
    assert released.returncode == 1 and "outlives its lease" in released.stderr and job.running
    bare.output(GPUFENCE, "disarm")
    until(lambda: bare.states() == FREE, "the quarantines to go")


def test_a_bystanders_dead_mount_hangs_no_scan(node):
    hold_a_file_on_a_dead_mount(node)
    node.output(GPUFENCE, "run", "--gpus", "0", "true")
    assert node.states() == FREE and node.status()["warnings"] == []


def release_under_a_hung_scan(node):
    node.grant("a", "0")
    scanner = node.output("pgrep", "--parent", node.daemon.pid).strip()
    node.output("kill", "-STOP", scanner)
    release = node.start(GPUFENCE, "release", "a")
    until(lambda: node.states()[0] == "clearing", "the teardown")
    return release, scanner


def test_a_hung_scan_stops_no_grant_and_a_killed_one_is_repeated(node):
    release, scanner = release_under_a_hung_scan(node)
    assert node.opens(cgroup=node.grant("b", "1")) == {3}
    node.output("kill", "-KILL", scanner)
    assert release.wait().returncode == 0 and node.states()[0] == "free"
    assert "quarantines" not in node.status()["totals"]


def test_a_scanner_that_keeps_dying_frees_no_gpu(node):
    release, _ = release_under_a_hung_scan(node)
    children = f"/proc/{node.daemon.pid}/task/{node.daemon.pid}/children"
    script = f"while :; do read -r pids <{children}; kill -KILL $pids 2>&-; done"
    killer = node.start("sh", "-c", script)
    assert "died of signal 9" in one_line(release.wait())
    killer.signal(signal.SIGKILL)
    until(lambda: node.states()[0] == "free", "a scan that works")


def test_a_stop_during_a_scan_quarantines_nothing(node):
    release_under_a_hung_scan(node)
    assert node.stop_daemon(signal.SIGTERM).returncode == 0
    node.start_daemon()
    until(lambda: node.states() == FREE, "the teardown's end")
    assert "quarantine" not in [each["event"] for each in node.log()]


@pytest.mark.parametrize("user", ["alice", None])
def test_a_holder_that_will_not_die_keeps_only_its_own_gpu_out_of_use(quick, user):
    cgroup = quick.grant("a", "0,1")
    holder = Unkillable(quick, cgroup, "/dev/nvidia2", user=user)
    named = f"pid {holder.process.pid} (stat) of job a"
    assert named in one_line(quick.gpufence("release", "a"))
    assert named in one_line(quick.gpufence("run", "--gpus", "0", "true"), 125)

    # The next job in the same cgroup gets neither the grant nor, after a restart, the kill.
    assert quick.grant("a", "1") == cgroup
    successor = quick.start("sleep", "600", user="bob", cgroup=cgroup)
    quick.stop_daemon()
    quick.start_daemon()
    assert quick.states() == ["quarantined", "leased", "free", "free"]
    assert quick.opens(cgroup=cgroup) == {3}

    holder.let_go()
    until(lambda: quick.states()[0] == "free", "the GPU to return")
    assert successor.running


def test_a_process_stuck_in_its_exit_may_hold_any_gpu_of_its_job_and_none_of_the_next(quick):
    cgroup = quick.grant("a", "0,1")
    holder = Unkillable(quick, cgroup, "/dev/nvidia2", in_exit=True)
    assert not quick.sh(f"ls /proc/{holder.process.pid}/fd")
    assert f"pid {holder.process.pid} " in one_line(quick.gpufence("release", "a"))
    quick.grant("a", "2")
    quick.release("a")
    assert quick.states() == ["quarantined"] * 2 + ["free"] * 2
    holder.let_go()
    until(lambda: quick.states() == FREE, "the GPUs to return")


def test_a_lost_ledger_hides_no_holder_that_will_not_die(quick):
    shows_it = quick.grant("a", "0")
    Unkillable(quick, shows_it, "/dev/nvidia2")
    in_exit = Unkillable(quick, quick.grant("b", "1"), "/dev/nvidia3", in_exit=True)
    for name in "ab":
        one_line(quick.gpufence("release", name))
    quick.stop_daemon()
    quick.sh("rm /run/gpufence/ledger.json")
    quick.start_daemon()
    again = quick.gpufence("grant", "--cgroup", shows_it, "--gpus", "0", "--name", "a")
    assert "quarantined" in one_line(again)
    until(lambda: f"pid {in_exit.process.pid} " in str(quick.status()["warnings"]), "a warning")


def test_a_ledger_that_is_lost_during_a_slow_exit_delays_the_next_job(node):
    holder = Unkillable(node, node.grant("a", "0"), "/dev/nvidia2", in_exit=True)
    node.start(GPUFENCE, "release", "a")
    until(lambda: node.states()[0] == "clearing", "the teardown")
    node.stop_daemon()
    node.sh("rm /run/gpufence/ledger.json")
    node.start_daemon()
    following = node.start(GPUFENCE, "run", "--gpus", "0", "true")
    time.sleep(2)
    assert following.running and "no new job gets" in str(node.status()["warnings"])
    holder.let_go()
    assert following.wait().returncode == 0 and "quarantines" not in node.status()["totals"]


def test_a_process_that_will_not_die_and_holds_no_gpu_quarantines_none(quick):
    Unkillable(quick, quick.grant("a", "0"), "/dev/null")
    quick.release("a")
    assert quick.states() == FREE


def test_an_admins_quarantine_spares_the_running_job_and_follows_the_gpu_over_a_reboot(node):
    cgroup = node.grant("a", "0")
    assert "stays with job a" in node.output(GPUFENCE, "quarantine", "0", "--reason", "Xid 79")
    assert node.opens(cgroup=cgroup) == {2}
    node.release("a")

    node.stop_daemon()
    node.sh("rm -r /run/gpufence /sys/fs/bpf/gpufence")
    node.sh("cd /proc/driver/nvidia/gpus; mv 0000:40:00.0 0000:50:00.0")
    node.start_daemon()
    assert node.states() == FIRST_QUARANTINED[::-1]
    assert "by an admin: Xid 79" in node.output(GPUFENCE, "status")
    assert "Xid 79" in one_line(node.gpufence("run", "--gpus", UUIDS[0], "true"), 125)

    assert "back in use" in node.output(GPUFENCE, "resume", "3")
    assert "was not quarantined" in node.output(GPUFENCE, "resume", "3")
    node.stop_daemon()
    node.start_daemon()
    assert node.states() == FREE


def test_a_replaced_card_is_not_quarantined_and_the_old_one_can_be_forgotten(node):
    node.output(GPUFENCE, "quarantine", "0", "--reason", "RMA")
    node.sh("sed -i s/a0223334/ee223334/ /proc/driver/nvidia/gpus/*40*/information")
    assert node.states() == FREE and "not on this node: RMA" in node.status()["warnings"][0]
    node.output(GPUFENCE, "resume", UUIDS[0])
    assert node.status()["warnings"] == []


def test_bad_input_to_quarantine_gets_one_line_and_loses_nothing(node):
    node.output(GPUFENCE, "quarantine", "1", "--reason", "two\nlines \x1b[2J")
    assert "two\\nlines \\x1b[2J" in node.output(GPUFENCE, "status")
    assert "unknown GPU '9'" in one_line(node.gpufence("quarantine", "9", "--reason", "x"))
    assert "one GPU at a time" in one_line(node.gpufence("resume", "1,2"))
    assert "reason: two" in node.output(GPUFENCE, "quarantine", "1", "--reason", "another")
    assert "give a reason" in one_line(node.gpufence("quarantine", "0", "--reason", " "))
    assert "--reason" in one_line(node.gpufence("quarantine", "0"), 2)
    assert "only root" in one_line(node.gpufence("resume", "1", user="alice"))
    node.sh("mount -o remount,ro /var/lib/gpufence")
    assert "Read-only" in one_line(node.gpufence("resume", "1"))
    assert node.states() == ["free", "quarantined", "free", "free"]

    node.stop_daemon()
    node.sh("mount -o remount,rw /var/lib/gpufence; truncate -s 30 /var/lib/gpufence/*.json")
    assert "quarantines.json is damaged" in one_line(node.gpufence("daemon"))
    assert node.opens() == set()
