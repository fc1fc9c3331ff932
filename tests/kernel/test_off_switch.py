"""disarm and audit mode: when gpufence must keep its hands off."""

import signal

import pytest

from support import programs
from support.node import ALL, GPUFENCE, PROBE, UUIDS, opened, until

SHOW = f"echo $CUDA_VISIBLE_DEVICES; {PROBE}"


@pytest.mark.parametrize("daemon", [None, signal.SIGKILL, signal.SIGSTOP], ids=str)
def test_disarm_opens_all_and_signals_no_job_whatever_state_the_daemon_is_in(node, daemon):
    cgroup = node.grant("a", "0")
    node.grant("without-gpus", "none")
    job = node.start("sleep", "600", user="alice", cgroup=cgroup)
    guarded = node.call(programs.in_effect)
    if daemon:
        node.daemon.signal(daemon)
    said = node.output(GPUFENCE, "disarm")
    assert "job a" in said and "without-gpus" not in said
    assert node.opens() == node.opens(cgroup=cgroup) == ALL
    assert len(node.call(programs.in_effect)) == len(guarded) - 1
    assert job.running and not node.exists("/sys/fs/bpf/gpufence")
    assert "No guard was armed" in node.output(GPUFENCE, "disarm")


def test_disarm_holds_until_the_daemon_next_starts(node):
    kept, ended = node.grant("kept", "0"), node.grant("ended", "1")
    job = node.start("sleep", "600", user="alice", cgroup=ended)
    node.output(GPUFENCE, "disarm")

    node.release("ended")
    passed = node.gpufence(
        "run", "--gpus", "0", "sh", "-c", SHOW, env={"CUDA_VISIBLE_DEVICES": "3"}
    )
    assert passed.stdout.startswith("3\n") and opened(passed.stdout) == [ALL]
    assert "not fenced" in passed.stderr
    began_meanwhile = node.grant("meanwhile", "2")
    assert node.opens() == ALL and job.running
    assert not node.status()["armed"] and "disarmed" in node.gpufence("status").stdout

    node.stop_daemon()
    node.start_daemon()
    assert (node.opens(), node.opens(cgroup=kept)) == (set(), {2})
    assert node.opens(cgroup=began_meanwhile) == ALL  # its numbering must not change under it


def test_audit_mode_denies_refuses_and_kills_nothing(bare):
    bare.configure('mode = "audit"')
    bare.start_daemon()
    first, _ = bare.grant("a", "0"), bare.grant("b", "0")
    job = bare.start("sleep", "600", user="alice", cgroup=first)
    assert bare.opens() == bare.opens(cgroup=first) == ALL
    bare.daemon.await_output("asked for /dev/nvidia0")
    assert bare.status()["mode"] == "audit" and "audit mode" in bare.gpufence("status").stdout
    bare.release("a")
    until(lambda: list(bare.leases()) == ["b"], "the release")
    assert job.running


@pytest.mark.parametrize(("line", "mode"), [('mode = "audit"', "audit"), ('# mode = "audit"', "")])
def test_a_typo_does_not_make_an_audited_node_refuse_jobs(bare, line, mode):
    bare.configure(f"{line}\nexempt_user = []")
    assert bare.gpufence("daemon").returncode == 1
    assert bare.run("cat", "/run/gpufence/mode").stdout.strip() == mode


def test_a_lease_stays_as_it_began_when_the_mode_changes(node):
    enforced = node.grant("enforced", "0")
    node.stop_daemon()
    node.configure('mode = "audit"')
    node.start_daemon()
    watched = node.grant("watched", "1")
    assert (node.opens(cgroup=enforced), node.opens(cgroup=watched), node.opens()) == (
        {2},
        ALL,
        ALL,
    )
    node.stop_daemon()
    node.configure("")
    node.start_daemon()
    assert (node.opens(cgroup=enforced), node.opens(cgroup=watched), node.opens()) == (
        {2},
        ALL,
        set(),
    )


def test_an_unfenced_run_is_pointed_at_its_gpu_and_says_what_it_leaves(bare):
    bare.configure('mode = "audit"')
    bare.start_daemon()
    run = bare.gpufence(
        "run", "--gpus", "3", "sh", "-c", "sleep 600 & echo $CUDA_VISIBLE_DEVICES $!"
    )
    variable, orphan = run.stdout.split()
    assert variable == UUIDS[3] and "left running: the node is in audit mode" in run.stderr
    assert bare.is_alive(orphan)
    bare.output("kill", orphan)
    until(lambda: not bare.sh("find /sys/fs/cgroup -name 'gpufence-*'"), "its cgroup's removal")
