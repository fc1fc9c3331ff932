"""What drains a node, with which reason, and what brings it back."""

import re

from gpufence import client, protocol
from support.cluster import PROLOG, SHARED
from support.faults import Unkillable
from support.guest import eventually
from support.node import ALL, GPUFENCE, one_line

HOSTS = {"n1": 4, "plain": 0}


def with_prolog_told(cluster):
    """From when the file that this returns exists, Prolog is told the GPUs in it."""
    file = f"{SHARED}/jobs/told"
    text = f"[ ! -e {file} ] || read -r SLURM_JOB_GPUS <{file}\nexec {PROLOG}"
    cluster.replace(PROLOG, cluster.script("prolog", text))
    return file


def test_case_24_a_gpu_that_slurm_gives_to_two_jobs_stays_with_the_first(cluster, n1):
    told = with_prolog_told(cluster.set_up())
    holder = cluster.launch().submit("pause 1; srun $report", "--gres=gpu:2").paused()
    cluster.write(told, "1,2\n")
    newcomer = cluster.submit("$report", "--gres=gpu:2", user="bob")
    both = (
        f"gpufence: cannot lease GPU 3 (GPU-d3223334) to job {newcomer.id}: "
        f"job {holder.id} (alice, n1) still owns it; the scheduler gave it to both"
    )
    assert n1.await_drain() == both
    newcomer.await_state("PENDING")
    assert newcomer.reports == [] and list(n1.leases()) == [holder.id]

    n1.sh("rm /run/gpufence/slurm-drained")  # or its freshness alone would keep the drain
    assert n1.check_health() == both
    assert holder.resume().finished().reports == [({0, 1}, "0,1")]
    n1.await_resumed()
    n1.await_no_job_cgroup()


def test_verify_compares_the_jobs_the_node_and_the_kernel(cluster, n1):
    told = with_prolog_told(cluster.set_up())
    first = cluster.launch().submit("pause 1", "--gres=gpu:2").paused()
    cluster.write(told, "3\n")
    # Its task's variables would show the daemon that the lease is too small.
    hiding = "exec env -u SLURM_JOB_GPUS sh -c 'echo paused 1; sleep 600'"
    second = cluster.submit(hiding, "--gres=gpu:2", user="bob").paused()
    assert n1.findings() == {
        "scheduler-disagrees": f"Slurm gives job {second.id} (bob) GPU 0 (GPU-a0223334), "
        "GPU 1 (GPU-b1223334), and the kernel grants it GPU 1 (GPU-b1223334)"
    }

    # The books that the old fault in resizing left: both jobs on 0-1, and 2-3 still booked.
    forged = "/run/real/scontrol \"$@\" | sed '/ Nodes=/s/IDX:2-3/IDX:0-1/'"
    n1.sh("install -D /usr/bin/scontrol /run/real/scontrol")
    n1.output("mount", "--bind", cluster.script("scontrol", forged), "/usr/bin/scontrol")
    try:
        found = n1.findings()
        text = n1.gpufence("verify", "--details").stdout
    finally:
        n1.output("umount", "/usr/bin/scontrol")
    assert found["double-allocation"].endswith(
        tuple(f"to job {a} and job {b}" for a, b in _both_orders(first, second))
    )
    assert found["booked-for-nobody"].endswith(": GPU 0 (GPU-a0223334), GPU 1 (GPU-b1223334)")
    assert re.search(r"2 +/dev/nvidia0 +0 +\d+, \d+ .*booked", text), text

    cluster.stop_controller()
    cluster.replace("MessageTimeout=60", "MessageTimeout=2")
    unchecked = n1.gpufence("verify")
    cluster.replace("MessageTimeout=2", "MessageTimeout=60").start_controller()
    assert "scontrol failed" in one_line(unchecked, 3)


def _both_orders(alices, bobs):
    names = f"{alices.id} (alice)", f"{bobs.id} (bob)"
    return names, names[::-1]


def test_a_jobs_name_cannot_pass_for_its_gpus(cluster, n1):
    cluster.set_up().launch()
    name = "x\n     Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:3)\n\nJobId=99 JobName=y"
    job = cluster.submit("$report; pause 1", "--gres=gpu:1", "--job-name", name).paused()
    assert job.reports == [({0}, "0")] and n1.findings() == {}


def test_an_unkillable_holder_drains_the_node_until_it_is_gone(cluster, n1):
    cluster.set_up().launch()
    job = cluster.submit("pause 1", "--gres=gpu:1").paused()
    [cgroup] = n1.leases()[job.id]["cgroups"]
    holder = Unkillable(n1, n1.cgroup(f"{cgroup}/step_9/user/task_0"), "/dev/nvidia0")
    job.resume()
    reason = (
        f"gpufence: after job {job.id}, GPU 2 (GPU-c2223334) at 0000:42:00.0 is quarantined: "
        f"pid {holder.process.pid} (stat) of job {job.id} (alice, n1) will not die"
    )
    assert n1.await_drain() == reason == n1.check_health()
    holder.let_go()
    n1.await_resumed()
    assert cluster.submit("$report", "--gres=gpu:4").finished().reports[0][0] == ALL


def test_a_drain_that_the_sites_epilog_also_asks_for_is_not_resumed(cluster, n1):
    cluster.set_up().append("#gpufence-chain Epilog=/bin/false")
    job = cluster.launch().submit("pause 1", "--gres=gpu:1").paused()
    n1.output(GPUFENCE, "quarantine", "0", "--reason", "ECC errors")
    job.resume().finished()
    n1.output(GPUFENCE, "resume", "0")
    n1.sh("rm /run/gpufence/slurm-drained")
    assert n1.check_health().startswith(f"Epilog error, after gpufence: after job {job.id}, GPU 0")


def test_slurm_runs_the_health_check(cluster, n1):
    cluster.set_up("HealthCheckInterval=10").launch()
    # Not by the commands, which tell Slurm themselves.
    n1.call(client.ask, protocol.QuarantineGpu("nvidia0", "ECC errors"))
    assert n1.await_drain() == (
        "gpufence: GPU 2 (GPU-c2223334) at 0000:42:00.0 is quarantined: ECC errors"
    )
    n1.call(client.ask, protocol.ResumeGpu("nvidia0"))
    eventually(lambda: not n1.show("Reason").startswith("gpufence:"), "our reason to go")
    eventually(lambda: not n1.drain_reason, "the node to be resumed")


def test_the_health_check_minds_only_slurms_gpus_and_its_own_drains(cluster, n1):
    cluster.set_up(gres="Name=gpu File=/dev/nvidia[0-2]", offer="gpu:3").launch()
    n1.output(GPUFENCE, "quarantine", "nvidia3", "--reason", "not Slurm's")
    eventually(lambda: n1.check_health() is None, "slurmd's list to be read")
    n1.sh("rm -f /run/gpufence/slurm-drained")
    n1.output(GPUFENCE, "quarantine", "nvidia0", "--reason", "ECC errors")
    assert "ECC errors" in n1.drain_reason
    n1.output(GPUFENCE, "resume", "nvidia0")
    assert n1.drain_reason is None

    cluster.output("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=new disk")
    n1.output(GPUFENCE, "quarantine", "nvidia0", "--reason", "ECC errors")
    assert n1.check_health() == "new disk"
    for gpu in ("nvidia0", "nvidia3"):
        n1.output(GPUFENCE, "resume", gpu)
    assert n1.check_health() == "new disk"


def test_with_no_daemon_only_jobs_with_gpus_are_refused(cluster, n1):
    cluster.set_up().launch()
    plain = cluster.hosts[1]
    n1.stop_daemon()
    for host in (n1, plain):
        cluster.submit("true", host=host.name).finished()
    cluster.await_idle()
    assert plain.check_health() is None and not plain.exists("/run/gpufence")

    job = cluster.submit("$report", "--gres=gpu:1")
    assert n1.await_drain().startswith(f"gpufence: cannot fence job {job.id}: the daemon does not")
    assert job.await_state("PENDING").reports == []
    n1.start_daemon()
    n1.await_resumed()
    assert job.finished().reports == [({0}, "0")]


def test_a_missing_guard_drains_the_node_and_the_off_switch_does_not(cluster, n1):
    cluster.set_up().launch()
    job = cluster.submit("pause 1; srun $report", "--gres=gpu:1", "--exclude=plain").paused()
    n1.stop_daemon()
    n1.sh("rm -r /sys/fs/bpf/gpufence; rm -f /run/gpufence/slurm-drained")
    assert n1.check_health().startswith("gpufence: the daemon does not answer")
    n1.output(GPUFENCE, "disarm")
    assert n1.drain_reason is None and n1.check_health() is None
    second = cluster.submit("$report", "--gres=gpu:1").finished()
    assert second.reports == [(ALL, "1")] and job.resume().finished().reports == [(ALL, "0")]


def test_audit_mode_refuses_renumbers_and_drains_nothing(cluster, n1):
    n1.stop_daemon()
    n1.configure('mode = "audit"')
    n1.start_daemon()
    told = with_prolog_told(cluster.set_up())
    holder = cluster.launch().submit("pause 1", "--gres=gpu:1").paused()
    cluster.write(told, "0\n")
    second = cluster.submit("$report; pause 1", "--gres=gpu:1", user="bob").paused()
    assert second.reports == [(ALL, "1")] and set(n1.leases()) == {holder.id, second.id}
    assert n1.check_health() is None
    cluster.cancel_all()
    n1.await_no_lease()
    n1.stop_daemon()


def test_without_contain_it_says_so(cluster, n1):
    cluster.set_up().replace("PrologFlags=Contain", "PrologFlags=Alloc").launch()
    cluster.submit("true").finished()
    job = cluster.submit("$report", "--gres=gpu:1")
    assert "needs PrologFlags=Contain" in n1.await_drain()
    assert any("PrologFlags=Contain" in each for each in n1.status()["warnings"])
    n1.sh("rm /run/gpufence/slurm-drained")
    assert n1.check_health()

    job.await_state("PENDING")
    cluster.replace("PrologFlags=Alloc", "PrologFlags=Contain").reconfigure()
    n1.await_resumed()
    assert job.finished().reports == [({0}, "0")]
