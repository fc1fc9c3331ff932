"""Waiting, sharing and preempting."""

import signal

import pytest

from support.faults import Unkillable
from support.node import GPUFENCE, PROBE, one_line, opened, until

STUBBORN = "trap '' TERM"


def start_run(node, name, gpus, *flags, script="true"):
    return node.start(GPUFENCE, "run", "--name", name, "--gpus", gpus, *flags, "sh", "-c", script)


def state_of(pid):
    return f"grep -s State /proc/{pid}/status; true"


@pytest.fixture
def quick(bare):
    bare.configure("[handover]\ngrace_seconds = 1\nkill_seconds = 0.5")
    bare.start_daemon()
    return bare


def test_case_24_a_second_lease_is_refused_and_the_holder_is_untouched(node):
    cgroup = node.grant("first", "1,2")
    holder = node.hold("/dev/nvidia3", cgroup=cgroup)
    refusal = one_line(start_run(node, "second", "0,1").wait(), 125)
    assert "GPU 1 (GPU-b1223334) to job second: job first (root) still owns it" in refusal
    assert holder.running and node.opens(cgroup=cgroup) == {3, 0}
    assert node.states() == ["free", "leased", "leased", "free"]


def test_sharing_needs_both_sides_and_one_sharers_end_spares_the_other(node):
    first = node.grant("a", "0", "--share")
    assert "still owns it" in one_line(start_run(node, "alone", "0").wait(), 125)
    second = node.grant("b", "0", "--share")
    stays = node.hold("/dev/nvidia2", cgroup=second)
    assert node.opens(cgroup=first) == {2}
    node.release("a")
    assert (node.opens(cgroup=first), node.opens(cgroup=second)) == (set(), {2})
    assert stays.running and node.states()[0] == "leased"


def test_a_waiter_gets_the_gpu_after_the_holder_is_gone(node):
    holder = node.hold("/dev/nvidia2", cgroup=node.grant("a", "0"))
    assert "owns it; waited 0.2 s" in one_line(
        start_run(node, "b", "0", "--wait", "0.2").wait(), 125
    )
    waiter = start_run(node, "b", "0", "--wait", "60", script=state_of(holder.pid))
    node.await_waiter("b")
    assert holder.running and ["b", "root", "0", "waiting"] in [
        line.split()[:4] for line in node.output(GPUFENCE, "status").splitlines()
    ]
    node.release("a")
    assert "zombie" in waiter.wait().stdout


def test_overlapping_waiters_are_served_in_order_and_none_is_overtaken(node):
    node.grant("a", "0")
    waiters = []
    for name, gpus in (("first", "0,1"), ("second", "1,2"), ("third", "2,0")):
        script = f"echo {name} >>/run/order"
        waiters.append(start_run(node, name, gpus, "--wait", "60", script=script))
        node.await_waiter(name)
    assert "job first (root) is waiting for it" in one_line(start_run(node, "x", "1").wait(), 125)
    assert "name first is taken" in one_line(start_run(node, "first", "3").wait(), 125)
    assert start_run(node, "elsewhere", "3").wait().returncode == 0
    node.release("a")
    assert [each.wait().returncode for each in waiters] == [0] * 3
    assert node.read("/run/order").split() == ["first", "second", "third"]


def test_a_waiter_that_is_killed_gives_up_its_place(node):
    node.grant("a", "0")
    first = start_run(node, "first", "0,1", "--wait", "600")
    node.await_waiter("first")
    second = start_run(node, "second", "1", "--wait", "60")
    node.await_waiter("second")
    first.signal(signal.SIGKILL)
    assert second.wait().returncode == 0
    assert not node.sh("find /sys/fs/cgroup -name 'gpufence-*'")


def test_a_wait_outlasts_heartbeats_and_ends_with_disarm(node):
    node.grant("a", "0")
    waiter = start_run(node, "b", "0", "--wait", "600")
    node.await_waiter("b")
    node.output("sleep", "5.5")
    node.output(GPUFENCE, "disarm")
    assert "not fenced" in one_line(waiter.wait(), 0)


def test_a_victim_keeps_its_gpu_for_its_grace_and_is_dead_before_the_next_job(bare):
    bare.configure("[handover]\ngrace_seconds = 3")
    bare.start_daemon()
    script = (
        f"trap '{PROBE}' TERM; exec 9<>/dev/nvidia2; echo $$ ready; while :; do sleep 0.05; done"
    )
    victim = start_run(bare, "victim", "0,1", "--user", "alice", script=script)
    pid = victim.await_output("ready").stdout.split()[0]
    bystander = bare.hold("/dev/nvidia0", cgroup=bare.grant("other", "2"))
    newcomer = start_run(bare, "new", "0", "--preempt", script=f"{state_of(pid)}; {PROBE}").wait()
    assert opened(newcomer.stdout) == [{2}] and "sleeping" not in newcomer.stdout
    ended = victim.wait()
    assert opened(ended.stdout) == [{2, 3}] and ended.returncode == -signal.SIGKILL
    assert bystander.running and bare.states() == ["free", "free", "leased", "free"]


def test_a_victim_that_leaves_early_cuts_its_grace_short_even_if_it_was_stopped(bare):
    bare.configure("[handover]\ngrace_seconds = 86400")
    bare.start_daemon()
    victim = bare.hold("/dev/nvidia2", cgroup=bare.grant("a", "0"))
    victim.signal(signal.SIGSTOP)
    assert bare.opens(cgroup=bare.grant("b", "0", "--preempt")) == {2}
    assert victim.wait().returncode == -signal.SIGTERM


def test_a_frozen_victim_is_killed(quick):
    cgroup = quick.grant("a", "0")
    victim = quick.hold("/dev/nvidia2", before=STUBBORN, cgroup=cgroup)
    quick.sh(f"echo 1 >/sys/fs/cgroup{cgroup}/cgroup.freeze")
    quick.grant("b", "0", "--preempt")
    assert victim.peek().returncode == -signal.SIGKILL


def test_nobody_is_evicted_for_a_request_that_cannot_be_met(quick):
    victim = quick.hold("/dev/nvidia2", cgroup=quick.grant("a", "0"))
    quick.output(GPUFENCE, "quarantine", "1", "--reason", "ECC errors")
    assert "ECC errors" in one_line(start_run(quick, "b", "0,1", "--preempt").wait(), 125)
    assert "is taken" in one_line(start_run(quick, "a", "0", "--preempt").wait(), 125)
    assert "pyhton" in one_line(quick.gpufence("run", "--gpus", "0", "--preempt", "pyhton"), 127)
    assert victim.running


def test_nobody_is_killed_for_a_request_that_is_gone(bare):
    bare.configure("[handover]\ngrace_seconds = 10")
    bare.start_daemon()
    victim = bare.hold("/dev/nvidia2", before=STUBBORN, cgroup=bare.grant("a", "0"))
    preemptor = start_run(bare, "b", "0", "--preempt")
    until(lambda: bare.leases()["a"]["evicted_for"] == "b", "the eviction")
    assert "job b (root) is waiting" in one_line(start_run(bare, "c", "0", "--preempt").wait(), 125)
    assert "no lease yet" in one_line(bare.gpufence("release", "b"))
    preemptor.signal(signal.SIGKILL)
    bare.output("sleep", "10")
    assert victim.running and bare.leases()["a"]["evicted_for"] is None


def test_the_gpu_goes_to_whoever_preempted_for_it_and_then_to_the_waiter(quick):
    quick.hold("/dev/nvidia2", cgroup=quick.grant("a", "0"))
    waiter = start_run(quick, "waiter", "0", "--wait", "60", script="echo waiter >>/run/order")
    quick.await_waiter("waiter")
    start_run(quick, "b", "0", "--preempt", script="echo b >>/run/order").wait()
    assert waiter.wait().returncode == 0 and quick.read("/run/order") == "b\nwaiter\n"


def test_a_victim_that_will_not_die_stops_the_newcomer(quick):
    holder = Unkillable(quick, quick.grant("a", "0"), "/dev/nvidia2")
    refusal = one_line(start_run(quick, "b", "0", "--preempt").wait(), 125)
    assert f"pid {holder.process.pid} (stat) of job a (root) will not die" in refusal
    waiter = start_run(quick, "b", "0", "--wait", "60")
    quick.await_waiter("b")
    holder.let_go()
    assert waiter.wait().returncode == 0


def test_a_slow_teardown_holds_up_no_other_job(bare):
    bare.configure("[handover]\nkill_seconds = 86400")
    bare.start_daemon()
    holder = Unkillable(bare, bare.grant("a", "0"), "/dev/nvidia2")
    release = bare.start(GPUFENCE, "release", "a")
    until(lambda: bare.states()[0] == "clearing", "the teardown")
    bare.output(GPUFENCE, "run", "--gpus", "1", "true")
    newcomer = start_run(bare, "b", "0")
    bare.await_waiter("b")
    holder.let_go()
    assert release.wait().returncode == newcomer.wait().returncode == 0


def test_a_daemon_that_stops_grants_nothing_to_the_waiters_that_it_drops(node):
    node.grant("a", "0")
    waiters = [start_run(node, "first", "0,1,2,3", "--wait", "600")]
    node.await_waiter("first")
    for gpu in "123":
        grant = ("grant", "--cgroup", node.cgroup(f"/{gpu}"), "--name", gpu, "--gpus", gpu)
        waiters.append(node.start(GPUFENCE, *grant, "--wait", "600"))
        node.await_waiter(gpu)
    assert "leased GPU 1" not in node.stop_daemon(signal.SIGTERM).stderr
    assert all("hung up" in each.wait().stderr for each in waiters)
    node.start_daemon()
    assert list(node.leases()) == ["a"]
