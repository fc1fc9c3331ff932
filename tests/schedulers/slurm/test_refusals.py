"""A refusal costs a job and a node as little as it can, and ends with its cause."""

import pytest

from support.cluster import HEALTH_CHECK, PROLOG, REPORT, SHARED
from support.faults import Unkillable
from support.guest import eventually
from support.node import GPUFENCE

GATE, BROKEN = f"{SHARED}/jobs/gate", f"{SHARED}/jobs/broken"
SHARDS = {"gres": "Name=gpu File=/dev/nvidia[0-3]\nName=shard Count=8", "offer": "gpu:4,shard:8"}


def with_gated_prolog(cluster, then=f"exec {PROLOG}"):
    """Prolog makes GATE, and waits until the test has removed it."""
    text = f"""
        if mkdir {GATE}.once; then touch {GATE}; while [ -e {GATE} ]; do sleep 0.1; done; fi
        {then}
    """
    return cluster.replace(PROLOG, cluster.script("gated", f"PATH=/usr/bin\n{text}"))


def stop_controller_during_prolog(cluster):
    job = cluster.submit("$report", "--gres=shard:1")
    eventually(lambda: cluster.exists(GATE), "Prolog")
    cluster.stop_controller()
    cluster.sh(f"rm {GATE}")
    return job


def test_case_31_a_job_waits_out_a_long_outage_of_the_controller(cluster, n1):
    with_gated_prolog(cluster.set_up(**SHARDS)).launch()
    job = stop_controller_during_prolog(cluster)
    for _ in range(2):
        n1.output("sleep", "65")
    cluster.start_controller()
    assert job.finished().reports == [({0}, "0")] and n1.drain_reason is None


def test_case_31_a_prolog_that_runs_out_of_time_in_an_outage_is_made_good(cluster, n1):
    def outage(then):
        cluster.set_up("PrologEpilogTimeout=8\nMessageTimeout=10", **SHARDS)
        with_gated_prolog(cluster, then).launch()
        job = stop_controller_during_prolog(cluster)
        n1.output("sleep", "10")
        cluster.start_controller()
        assert n1.await_drain() == "Prolog error"
        eventually(lambda: job.field("Priority").strip("0.") == "", "Slurm's hold")
        return job

    outage("exec sleep 60")
    assert n1.check_health() == "Prolog error"  # the site's own, and so it stays
    job = outage(f"exec {PROLOG}")
    n1.await_resumed()
    assert job.finished().reports == [({0}, "0")]


def test_case_31_a_job_whose_wait_outlasts_the_limit_is_requeued_with_no_drain(cluster, n1):
    cluster.set_up("PrologEpilogTimeout=6").launch()
    cluster.submit("true", "--gres=gpu:1").finished()
    cluster.await_idle()
    n1.output("kill", "-STOP", n1.daemon.pid)
    try:
        job = cluster.submit("$report", "--gres=gpu:1")
        eventually(lambda: "time ran out" in job.field("admin_comment"), "the requeue")
        job.await_state("PENDING")
    finally:
        n1.output("kill", "-CONT", n1.daemon.pid)
    assert job.reports == [] and n1.drain_reason is None
    assert job.finished().reports == [({0}, "0")] and n1.drain_reason is None


def test_case_53_a_slow_exit_drains_nothing(cluster, n1):
    cluster.set_up().launch()
    first = cluster.submit("pause 1", "--gres=gpu:4").paused()
    [cgroup] = n1.leases()[first.id]["cgroups"]
    exiting = Unkillable(n1, n1.cgroup(f"{cgroup}/slow"), "/dev/nvidia0", in_exit=True)
    second = cluster.submit("$report", "--gres=gpu:1")
    first.resume()
    eventually(lambda: "clearing" in n1.states(), "the teardown")
    n1.output("sleep", "12")  # longer than the first release's limit
    assert n1.states() == ["clearing"] * 4 and n1.check_health() is None
    exiting.let_go()
    assert second.finished().reports == [({0}, "0")] and n1.drain_reason is None


def test_case_53_an_srun_whose_wait_outlasts_the_limit_is_cancelled_with_no_drain(cluster, n1):
    cluster.set_up("PrologEpilogTimeout=8").launch()
    exiting = Unkillable(n1, n1.grant("admin", "nvidia0"), "/dev/nvidia0", in_exit=True)
    n1.start(GPUFENCE, "release", "admin")
    eventually(lambda: "clearing" in n1.states(), "the teardown")
    step = cluster.run("srun", "--gres=gpu:4", REPORT, user="bob")
    exiting.let_go()
    assert step.returncode and not step.stdout and "time ran out" in step.stderr, step
    cluster.await_idle()
    assert n1.drain_reason is None


def test_a_refused_job_is_requeued_alone_and_its_owner_told(cluster, n1):
    cluster.set_up().launch()
    array = cluster.submit("$report; pause 1", "--gres=gpu:1", "--array=0-1%1").paused()
    n1.grant("admin", "nvidia1")
    cluster.output("scontrol", "update", f"JobId={array.id}", "ArrayTaskThrottle=2")
    assert "job admin (root) still owns it" in n1.await_drain()
    states = ("squeue", "-h", "-r", "-S", "i", "-O", "State,Reason")
    eventually(lambda: "PENDING" in cluster.output(*states), "the requeue")
    assert cluster.output(*states).startswith("RUNNING") and "held" not in cluster.output(*states)
    assert "still owns it" in cluster.output("scontrol", "show", "job", f"{array.id}_1")

    cluster.output("scontrol", "uhold", f"{array.id}_1")  # or it could be refused again first
    cluster.output("scontrol", "update", "NodeName=n1", "State=RESUME")
    step = cluster.run("srun", "--gres=gpu:1", REPORT, user="bob")
    assert step.returncode and not step.stdout and "still owns it" in step.stderr
    n1.output(GPUFENCE, "release", "admin")
    n1.await_resumed()
    cluster.output("scontrol", "release", f"{array.id}_1")
    assert array.paused(times=2).reports == [({0}, "0"), ({1}, "0")]


def test_a_quarantine_drains_only_once_slurm_could_give_the_gpu_out(cluster, n1):
    cluster.set_up().launch()
    holder = cluster.submit("pause 1", "--gres=gpu:1").paused()
    n1.output(GPUFENCE, "quarantine", "nvidia0", "--reason", "ECC errors")
    assert cluster.submit("$report", "--gres=gpu:3").finished().reports[0][0] == {1, 2, 3}
    assert n1.check_health() is None
    waiting = cluster.submit("$report", "--gres=gpu:4")
    holder.resume().finished()
    assert "ECC errors" in n1.await_drain() and waiting.field("RestartCnt") == "0"
    n1.output(GPUFENCE, "resume", "nvidia0")
    n1.await_resumed()
    assert len(waiting.finished().reports[0][0]) == 4


@pytest.mark.parametrize("status", [1, 0])
def test_case_30_a_node_that_the_sites_check_holds_down_is_not_resumed(cluster, n1, status):
    # As NHC does, it keeps the reason of a node that is already drained.
    check = f"""
        PATH=/usr/bin
        [ -e {BROKEN} ] || exit 0
        scontrol show node n1 | grep -q DRAIN || scontrol update NodeName=n1 State=DRAIN Reason=disk
        exit {status}
    """
    cluster.set_up(f"HealthCheckProgram={cluster.script('check', check)}").launch()
    n1.sh("rm -f /run/gpufence/slurm-drained")
    n1.output(GPUFENCE, "quarantine", "0", "--reason", "ECC errors")
    cluster.write(BROKEN, "")
    assert n1.run(f"{SHARED}/check").returncode == status and "ECC errors" in n1.drain_reason

    n1.output(GPUFENCE, "resume", "0")
    reason = n1.drain_reason
    assert "site's health check" in reason if status else reason == "disk"
    n1.run(HEALTH_CHECK, env={"SLURMD_NODENAME": "n1"})
    assert n1.drain_reason == reason
    cluster.sh(f"rm {BROKEN}")
    assert n1.check_health() == (None if status else "disk")


def test_a_check_that_fails_on_a_healthy_node_keeps_no_node_down(cluster, n1):
    check = cluster.script("check", f"[ -e {BROKEN} ] && echo broken")
    cluster.sh(f"rm -f {BROKEN}")
    cluster.set_up(f"HealthCheckProgram={check}").launch()
    n1.sh("rm -f /run/gpufence/slurm-drained")
    assert n1.run(HEALTH_CHECK, env={"SLURMD_NODENAME": "n1"}).returncode == 1
    n1.output(GPUFENCE, "quarantine", "0", "--reason", "ECC errors")
    assert "ECC errors" in n1.drain_reason
    n1.output(GPUFENCE, "resume", "0")
    assert n1.drain_reason is None


def test_the_sites_check_does_not_wait_for_a_daemon_that_is_down(cluster, n1):
    check = cluster.script("check", f"/usr/bin/touch {BROKEN}")
    cluster.set_up(f"HealthCheckProgram={check}").launch()
    cluster.sh(f"rm -f {BROKEN}")
    n1.stop_daemon()
    hook = n1.start(HEALTH_CHECK, env={"SLURMD_NODENAME": "n1"})
    eventually(lambda: cluster.exists(BROKEN), "the site's check")
    assert hook.running
    n1.start_daemon()
    assert hook.wait().returncode == 0 and n1.drain_reason is None
