"""Starting, stopping, crashing and restarting."""

import signal
import sys
from pathlib import Path

import pytest

from gpufence_bpf import syscalls
from support import programs
from support.faults import WITHOUT_BPF
from support.node import ALL, GPUFENCE, PROBE, Node, one_line, opened, until

CONTAINED = "umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; exec gpufence daemon"
PROBE_UNTIL_TOLD = f"until [ -e /run/stop ]; do {PROBE}; sleep 0.01; done"


def test_closed_by_default_and_open_to_root(node):
    assert node.opens() == set()
    assert node.opens(user=None) == ALL


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_without_the_daemon_jobs_keep_their_gpus_and_nobody_gains_one(node, how):
    job = node.grant("a", "0")
    ended = node.stop_daemon(how)
    assert ended.returncode == (-how if how == signal.SIGKILL else 0), ended.stderr
    assert node.opens(cgroup=job) == {2}
    assert node.opens() == set()
    assert "does not answer" in one_line(node.gpufence("run", "--gpus", "1", "true"), 125)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_case_9_a_hundred_restarts_leave_one_program_and_no_gap(bare):
    others = bare.call(programs.in_effect)
    bare.start_daemon()
    job = bare.grant("a", "0")
    before = bare.leases()
    inside = bare.start("sh", "-c", PROBE_UNTIL_TOLD, user="alice", cgroup=job)
    outside = bare.start("sh", "-c", PROBE_UNTIL_TOLD, user="bob")
    for restart in range(100):
        bare.stop_daemon(signal.SIGKILL if restart % 2 else signal.SIGTERM)
        bare.start_daemon()
    bare.write("/run/stop", "")

    assert len(bare.call(programs.in_effect)) == len(others) + 1
    assert bare.leases() == before
    for prober, expected in ((inside, {2}), (outside, set())):
        seen = opened(prober.wait().stdout)
        assert len(seen) > 100
        assert all(minors == expected for minors in seen)


def test_case_10_without_bpf_the_daemon_stops_and_every_refusal_names_the_cause(bare):
    cause = one_line(bare.run(*WITHOUT_BPF, GPUFENCE, "daemon"))
    assert "bpf(2)" in cause and "Operation not permitted" in cause
    assert not bare.exists("/run/gpufence/socket")
    refused = bare.gpufence("run", "--gpus", "0", "touch", "/run/started")
    assert cause.removeprefix("gpufence: ") in one_line(refused, 125)
    assert not bare.exists("/run/started")

    bare.start_daemon()
    bare.stop_daemon()
    assert "bpf(2)" not in one_line(bare.gpufence("status"))


def test_a_failed_restart_leaves_the_guard_as_it_was(node):
    job = node.grant("a", "0")
    node.stop_daemon()
    one_line(node.run(*WITHOUT_BPF, GPUFENCE, "daemon"))
    assert (node.opens(cgroup=job), node.opens()) == ({2}, set())


def test_a_second_daemon_steps_back(node):
    assert f"already running (pid {node.daemon.pid})" in one_line(node.gpufence("daemon"))
    assert node.status()["armed"]


def test_the_daemon_names_what_it_lacks(bare):
    assert "root" in one_line(bare.gpufence("daemon", user="alice"))
    bare.sh("umount /sys/fs/bpf; mount -t tmpfs none /sys/fs/bpf")
    assert "mount -t bpf" in one_line(bare.gpufence("daemon"))
    bare.sh("mount -t tmpfs none /sys/fs/cgroup")
    assert "cgroup2 is not mounted" in one_line(bare.gpufence("daemon"))


def test_cgroup2_is_found_on_a_hybrid_node(bare):
    bare.sh("cd /sys/fs; mount -t tmpfs none cgroup; mkdir cgroup/unified")
    bare.sh("mount -t cgroup2 none /sys/fs/cgroup/unified")
    bare.start_daemon(cgroup=None).await_output("/sys/fs/cgroup/unified")
    assert opened(bare.gpufence("run", "--gpus", "0", PROBE).stdout) == [{2}]


def test_a_strict_umask_does_not_shut_users_out(bare):
    bare.start_daemon("sh", "-c", 'umask 077; exec "$@"', "sh")
    assert bare.status(user="alice")["armed"]


def test_a_misspelt_key_changes_nothing(node):
    job = node.grant("a", "0")
    node.configure('mode = "audit"\nexempt_user = ["alice"]\n')
    assert "'exempt_user'" in one_line(node.gpufence("daemon", "--check"))
    node.stop_daemon()
    assert "'exempt_user'" in node.start_daemon().peek().stderr
    node.stop_daemon()
    node.sh("rm /var/lib/gpufence/settings.json")  # as the first release leaves it
    assert "'exempt_user'" in one_line(node.gpufence("daemon"))
    assert (node.opens(cgroup=job), node.opens()) == ({2}, set())
    assert node.read("/run/gpufence/mode") == "enforce\n"
    down = one_line(node.gpufence("status"))
    assert "the guard is armed" in down and "'exempt_user'" in down


def test_doubtful_exemptions_are_pointed_out(node):
    assert node.status()["warnings"] == []
    node.stop_daemon()
    node.configure('exempt_users = ["rooot"]\nexempt_cgroups = ["/", "/usr.slice"]')
    node.start_daemon()
    for words in ("rooot does not", "root is not in", "root cgroup is", "/usr.slice does not"):
        assert words in node.gpufence("status").stdout


def test_a_configuration_from_windows_takes_effect(bare):
    bare.configure(
        '\ufeffexempt_users = ["bob", "no-such-user"]\r\n[handover]\r\nkill_seconds = 3\r\n'
    )
    bare.start_daemon()
    assert (bare.opens(user="bob"), bare.opens(user=None)) == (ALL, set())


def test_exemptions_that_appear_later_take_effect(bare):
    bare.configure('exempt_users = ["late"]\nexempt_cgroups = ["/a.slice/b.service"]\n')
    bare.start_daemon()
    service = bare.cgroup("/a.slice/b.service")
    until(lambda: bare.opens(cgroup=service) == ALL, "the exempt cgroup")
    bare.sh("echo late:x:61009:61009::/:/bin/sh >>/etc/passwd")
    until(lambda: bare.opens(user="late") == ALL, "the exempt user")
    assert bare.opens() == set()


def test_deleted_pins_open_no_gap_and_come_back(node):
    job = node.grant("a", "0")
    node.sh("rm -r /sys/fs/bpf/gpufence")
    assert node.opens() == set()
    until(lambda: node.exists("/sys/fs/bpf/gpufence/guard"), "the pins")
    node.stop_daemon()
    assert (node.opens(cgroup=job), node.opens()) == ({2}, set())


def test_a_lease_that_ended_while_the_daemon_was_down_ends_at_its_start(node):
    kept, gone = node.grant("kept", "0"), node.grant("gone", "1")
    node.stop_daemon()
    node.sh(f"rmdir /sys/fs/cgroup{gone}; mkdir /sys/fs/cgroup{gone}")
    bystander = node.start("sleep", "600", user="bob", cgroup=gone)
    node.start_daemon()
    until(lambda: list(node.leases()) == ["kept"], "the stale lease to end")
    assert (node.opens(cgroup=kept), node.opens(cgroup=gone)) == ({2}, set())
    assert bystander.running


@pytest.mark.parametrize("damage", ["rm", "truncate -s 40"])
def test_a_lost_ledger_takes_no_gpu_and_kills_nothing(node, damage):
    cgroup = node.grant("a", "0,3")
    job = node.start("sleep", "600", user="alice", cgroup=cgroup)
    node.stop_daemon()
    node.sh(f"{damage} /run/gpufence/ledger.json")
    node.start_daemon()
    assert node.opens(cgroup=cgroup) == {2, 1} and job.running
    assert node.states() == ["leased", "free", "free", "leased"]
    assert node.exists("/run/gpufence/ledger.damaged") == (damage != "rm")


@pytest.mark.parametrize(
    "change",
    [
        """echo '{"format": 2}' >/run/gpufence/ledger.json""",
        """echo '{"format": 2}' >/var/lib/gpufence/quarantines.json""",
        "cd /sys/fs/bpf/gpufence; test $(readlink format) = 1; rm format; ln -s 2 format",
    ],
    ids=["ledger", "quarantines", "pins"],
)
def test_what_a_newer_version_has_stored_is_left_alone(node, change):
    job = node.grant("a", "0")
    node.stop_daemon()
    node.sh(change)
    assert "newer gpufence" in one_line(node.gpufence("daemon"))
    assert (node.opens(cgroup=job), node.opens()) == ({2}, set())


def test_a_full_run_directory_refuses_grants_and_still_revokes(node):
    old = node.grant("old", "0")
    node.run("sh", "-c", "mount -o remount,size=8m /run; cat /dev/zero >/run/filler")
    new = node.cgroup("/jobs/new")
    refused = node.gpufence("grant", "--cgroup", new, "--gpus", "1", "--name", "new")
    assert "No space left" in one_line(refused)
    assert node.gpufence("release", "old").returncode == 0
    assert (node.opens(cgroup=old), node.opens(cgroup=new)) == (set(), set())

    node.stop_daemon()
    node.sh("rm /run/filler")
    node.start_daemon()
    assert node.opens(cgroup=old) == set() and node.leases() == {}


@pytest.mark.parametrize("namespace", ["cgroup", "pid"])
def test_a_start_in_the_wrong_namespace_ends_no_lease(node, namespace):
    run = node.start(GPUFENCE, "run", "--gpus", "0", "sh", "-c", f"echo ready; {PROBE_UNTIL_TOLD}")
    run.await_output("ready")
    node.stop_daemon()
    unshare = ("unshare", "--mount-proc", "--fork", f"--{namespace}")
    assert f"{namespace} namespace" in one_line(node.run(*unshare, "sh", "-ec", CONTAINED))
    node.start_daemon()
    node.write("/run/stop", "")
    ended = run.wait()
    assert ended.returncode == 0 and all(minors == {2} for minors in opened(ended.stdout))


def test_events_do_the_work_without_the_timer(bare):
    slow_timer = (
        "import sys, gpufence.cli, gpufence.daemon.main as main; main.TIMER_SECONDS = 3600; "
        "del sys.argv[1]; gpufence.cli.main()"
    )
    bare.configure('exempt_cgroups = ["/a.slice/b.service"]')
    bare.start_daemon(sys.executable, "-c", slow_timer)
    service = bare.cgroup("/a.slice/b.service")
    until(lambda: bare.opens(cgroup=service) == ALL, "the exemption")

    bare.sh(f"rmdir /sys/fs/cgroup{bare.grant('a', '0')}")
    until(lambda: not bare.leases(), "the end of a lease whose cgroup is gone")

    run = bare.start(GPUFENCE, "run", "--gpus", "0", "sh", "-c", "echo ready; sleep 600")
    run.await_output("ready")
    run.signal(signal.SIGKILL)
    until(lambda: not bare.leases(), "the end of a lease whose owner is gone")


def detach_and_block_the_guard():
    syscalls.link_detach(syscalls.open_pinned(Path("/sys/fs/bpf/gpufence/guard")))
    programs.attach_denial("/", 3, programs.EXCLUSIVE)


def test_a_guard_that_cannot_come_back_stops_grants_and_floods_no_log(bare):
    bare.configure('exempt_cgroups = ["/watched-for"]')
    bare.start_daemon()
    bare.call(detach_and_block_the_guard)
    assert "allows none" in one_line(bare.gpufence("run", "--gpus", "0", "true"), 125)
    assert not bare.status()["armed"]
    assert bare.daemon.peek().stderr.count("allows none") < 10


def test_a_node_without_gpus_runs_jobs():
    with Node(gpus=0) as node:
        node.sh(
            "grep -v nvidia /proc/devices >/run/devices; mount --bind /run/devices /proc/devices"
        )
        node.start_daemon()
        assert node.status()["gpus"] == []
        assert node.gpufence("run", "--gpus", "none", "echo", "ran").stdout == "ran\n"
        assert "no GPU to fence" in one_line(node.gpufence("run", "--gpus", "0", "true"), 125)


def test_the_reserved_major_is_fenced_before_the_driver_loads(bare):
    bare.sh("grep -v nvidia /proc/devices >/run/devices; mount --bind /run/devices /proc/devices")
    bare.sh("mv /proc/driver/nvidia /proc/driver/later; mknod -m 666 /run/absent c 195 247")
    assert "not permitted" not in bare.run("cat", "/run/absent", user="alice").stderr
    bare.start_daemon()
    assert "not permitted" in bare.run("cat", "/run/absent", user="alice").stderr

    bare.sh("umount /proc/devices; mv /proc/driver/later /proc/driver/nvidia")
    assert bare.opens(cgroup=bare.grant("a", "0")) == {2}
    assert bare.opens() == set()


@pytest.mark.parametrize(
    "flags", [programs.EXCLUSIVE, programs.ALLOW_OVERRIDE, programs.ALLOW_MULTI]
)
def test_a_program_below_the_guard_intersects_with_it(node, flags):
    job = node.grant("a", "0,1")
    node.call(programs.attach_denial, job, 3, flags)
    assert node.opens(cgroup=job) == {2}


@pytest.mark.parametrize(
    ("flags", "words"),
    [(programs.EXCLUSIVE, "allows none beside"), (programs.ALLOW_OVERRIDE, "would switch off")],
)
def test_the_guard_does_not_displace_a_program_above_it(bare, flags, words):
    above = bare.cgroup("/above")
    bare.call(programs.attach_denial, above, 3, flags)
    inner = bare.cgroup("/above/container")
    assert words in one_line(bare.run("unshare", "-Cm", "sh", "-ec", CONTAINED, cgroup=inner))
    assert bare.opens(cgroup=inner) == ALL - {3}
