"""Jobs that meet no Prolog still get their GPUs."""

import pytest

from gpufence import client, protocol
from support.cluster import REPORT
from support.guest import eventually
from support.node import ALL, GPUFENCE

HOSTS = {"n1": 4, "n2": 4}


@pytest.mark.parametrize("moment", ["between the steps", "during the first"])
def test_case_29_a_rollout_under_a_job_with_no_extern_step(cluster, moment):
    for host in cluster.hosts:
        host.stop_daemon()
        host.output(GPUFENCE, "disarm")
    cluster.set_up(integrate=False).launch()
    wait = "echo paused 1; until [ -e go-1 ]; do sleep 0.2; done"
    first = "srun $report; pause 1" if "between" in moment else f"srun $report; srun sh -c '{wait}'"
    script = f"{first}; srun $report; sleep 1; srun $report; pause 2; srun $report"
    job = cluster.submit(script, "--nodes=2", "--gres=gpu:1", host="n[1-2]").paused()
    assert job.reports == [(ALL, "0")] * 2

    cluster.output(GPUFENCE, "integrate", "slurm", "--write")
    cluster.reconfigure()
    for host in cluster.hosts:
        host.start_daemon()
    job.resume().paused(2)
    for host in cluster.hosts:
        assert len(host.leases()[job.id]["gpus"]) == 1 and host.opens() == set()
        host.stop_daemon()
    job.resume(2)
    eventually(lambda: len(job.reports) == 8, "the last step")
    assert job.reports == [(ALL, "0")] * 8
    for host in cluster.hosts:
        host.start_daemon()
    job.finished()
    for host in cluster.hosts:
        host.await_no_lease()
        host.await_no_job_cgroup()
        assert host.status()["troubles"] == []


@pytest.mark.parametrize("site", ["", "PrologFlags=Contain"], ids=["plain", "contained"])
def test_case_34_without_our_lines(cluster, n1, site):
    cluster.set_up(site, cgroup="ConstrainDevices=yes", integrate=False).launch()
    n1.output("sleep", "4")  # the daemon looks for a new slurmd every two seconds
    job = cluster.submit("$report; srun $report; pause 1", "--gres=gpu:2").paused()
    assert job.reports == [({0, 1}, "0,1")] * 2 and n1.leases()[job.id]["enforced"]
    assert cluster.submit("$report", user="bob").finished().reports == [(set(), "unset")]
    [warning] = eventually(lambda: n1.status()["troubles"], "the warning")
    assert "lacks gpufence's lines" in warning and "integrate slurm --write" in warning
    assert 'cause="missing_configuration"} 1.0' in n1.output(GPUFENCE, "metrics")
    job.resume().finished()

    following = cluster.submit("$report", "--gres=gpu:4", user="bob").finished()
    assert following.reports == [(ALL, "0,1,2,3")]
    n1.check_health()
    n1.await_no_lease()
    n1.stop_daemon()


def test_without_constrain_devices_such_a_job_keeps_slurms_numbers(cluster, n1):
    cluster.set_up(integrate=False).launch()
    n1.output("sleep", "4")
    jobs = [cluster.submit("$report; pause 1", "--gres=gpu:1").paused() for _ in range(2)]
    assert [job.reports for job in jobs] == [[(ALL, "0")], [(ALL, "1")]]
    assert [len(n1.leases()[job.id]["gpus"]) for job in jobs] == [1, 1] and n1.opens() == set()
    cluster.cancel_all()
    n1.check_health()
    n1.await_no_lease()
    n1.stop_daemon()


def test_such_a_job_is_cancelled_with_the_cause_if_it_cannot_be_leased_or_requeued(cluster, n1):
    cluster.set_up(cgroup="ConstrainDevices=yes", integrate=False).launch()
    n1.output("sleep", "4")
    n1.call(client.ask, protocol.QuarantineGpu("0", "ECC errors"))
    job = cluster.run("srun", "--nodelist=n1", "--gres=gpu:4", REPORT, user="alice")
    assert "it is quarantined: ECC errors" in job.stderr, job.stderr
    states = ("squeue", "-h", "-t", "all", "-o", "%T")
    eventually(lambda: cluster.output(*states) == "CANCELLED\n", "the job's end")
    n1.stop_daemon()
    n1.sh("rm /var/lib/gpufence/quarantines.json")
