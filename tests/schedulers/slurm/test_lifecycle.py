"""However a Slurm job ends, its lease and its processes end with it, and no sooner."""

import signal

import pytest

from support.cluster import EPILOG, PROLOG, REPORT, SHARED, reports
from support.guest import eventually
from support.node import ALL, GPUFENCE, UUIDS

HOSTS = {"n1": 4, "n2": 4}
ORPHAN = "(exec 9<>/dev/nvidia0; exec setsid sleep 600 >/dev/null 2>&1 &)"
WHO_IS_LEFT = "echo left=$(pgrep --runstates D,R,S,T -U alice); $report"


def by_hand(host, hook, job, **more):
    known = {"SLURMD_NODENAME": host.name, "SLURM_JOB_ID": job.id, "SLURM_JOB_UID": "61001"}
    return host.run(hook, env=known | more)


def sluid(job):
    return job.field("SLUID") if job.cluster.version == "26" else ""


def test_nothing_outlives_a_killed_slurmstepd(cluster, n1):
    cluster.set_up().launch()
    victim = cluster.submit(f"{ORPHAN}; pause 1", "--gres=gpu:4").paused()
    following = cluster.submit(WHO_IS_LEFT, "--gres=gpu:4", user="bob")
    n1.kill_slurmstepds(victim)
    assert len(n1.processes_of("alice")) >= 2
    cluster.output("scancel", victim.id)
    assert following.finished().output.startswith("left=\n") and following.reports[0][0] == ALL
    cluster.await_idle()
    n1.await_no_job_cgroup()


def test_a_skipped_epilog_is_made_up_for(cluster, n1):
    cluster.set_up().replace(EPILOG, "/bin/true").launch()
    victim = cluster.submit(f"{ORPHAN}; pause 1", "--gres=gpu:4").paused()
    following = cluster.submit(f"{WHO_IS_LEFT}; {ORPHAN}; pause 1", "--gres=gpu:4", user="bob")
    n1.kill_slurmstepds(victim)
    cluster.output("scancel", victim.id)
    assert following.paused().output.startswith("left=\n")  # by the next Prolog

    n1.kill_slurmstepds(following)
    cluster.cancel_all()
    assert n1.check_health() is None  # by the health check
    n1.await_no_lease()
    assert n1.processes_of("bob") == []


def test_a_repeated_hook_changes_nothing(cluster, n1):
    cluster.set_up().launch()
    job = cluster.submit("pause 1; $report", "--gres=gpu:1").paused()
    before = n1.leases()
    again = {"SLURM_JOB_GPUS": "0", "SLURM_JOB_SLUID": sluid(job)}
    assert [by_hand(n1, hook, job, **again).returncode for hook in (PROLOG, EPILOG)] == [0, 0]
    assert n1.leases() == before and job.resume().finished().reports == [({0}, "0")]
    cluster.await_idle()
    assert by_hand(n1, EPILOG, job, **again).returncode == 0 and n1.drain_reason is None


@pytest.mark.parametrize("mode", ["CANCEL", "REQUEUE"])
def test_preemption(cluster, n1, mode):
    cluster.set_up(f"PreemptType=preempt/partition_prio\nPreemptMode={mode}").launch()
    # If the script itself outlasts KillWait, 24.11.5's extern step can hang before any Epilog runs.
    hears_again = "trap - TERM; " * (cluster.version == "24")
    script = f"trap '' TERM; {ORPHAN}; {hears_again}$report; pause 1"
    victim = cluster.submit(script, "--gres=gpu:3").paused()
    urgent = cluster.submit(f"{WHO_IS_LEFT}; pause 1", "--gres=gpu:2", "-p", "high", user="bob")
    assert urgent.paused().output.startswith("left=\n") and urgent.reports == [({0, 1}, "0,1")]
    assert list(n1.leases()) == [urgent.id]
    urgent.resume().finished()
    if mode == "REQUEUE":
        victim.paused(times=2)
        assert list(n1.leases()) == [victim.id]
        assert [minors for minors, _ in victim.resume().finished().reports] == [{0, 1, 2}] * 2
    cluster.await_idle()
    assert n1.leases() == {}


def test_a_suspended_job_keeps_its_gpus(cluster, n1):
    cluster.set_up("PreemptType=preempt/partition_prio\nPreemptMode=SUSPEND,GANG").launch()
    victim = cluster.submit("pause 1; $report", "--gres=gpu:2", "-n8").paused()
    urgent = cluster.submit("$report; pause 1", "--gres=gpu:2", "-n8", "-p", "high", user="bob")
    assert urgent.paused().reports == [({2, 3}, "0,1")]
    victim.await_state("SUSPENDED")
    assert n1.check_health() is None and set(n1.leases()) == {victim.id, urgent.id}
    urgent.resume().finished()
    assert victim.resume().finished().reports == [({0, 1}, "0,1")]


def test_a_requeued_job_gets_a_new_lease_even_if_its_epilog_was_skipped(cluster, n1):
    cluster.set_up().replace(EPILOG, "/bin/true").launch()
    job = cluster.submit(
        f"echo left=$(pgrep -x -f 'sleep 600'); $report; {ORPHAN}; pause 1", "--gres=gpu:1"
    )
    job.paused()
    n1.kill_slurmstepds(job)
    cluster.output("scontrol", "requeue", job.id)
    job.paused(times=2)
    assert job.output.count("left=\n") == 2 and job.reports == [({0}, "0")] * 2
    assert list(n1.leases()) == [job.id]


def test_each_component_of_a_heterogeneous_job_has_its_own_gpus(cluster):
    cluster.set_up("SchedulerType=sched/backfill").launch()
    components = ("-wn1", "--gres=gpu:1", REPORT, ":", "-wn2", "--gres=gpu:3", REPORT)
    both = reports(cluster.output("srun", *components, user="alice"))
    assert sorted(both, key=lambda each: each[1]) == [({0}, "0"), ({0, 1, 2}, "1,2,0")]


def test_a_resize_ends_the_lease_on_the_node_that_goes(cluster):
    n1, n2 = cluster.set_up().launch().hosts
    other = cluster.submit("pause 1", "--gres=gpu:2", host="n2", user="bob").paused()
    script = """
        srun $report; pause 1
        scontrol update JobId=$SLURM_JOB_ID NumNodes=1; . ./slurm_job_*_resize.sh
        srun -N1 -n1 $report; pause 2
    """
    job = cluster.submit(script, "--nodes=2", "--gres=gpu:2", host="n[1-2]").paused()
    assert sorted(sorted(minors) for minors, _ in job.reports) == [[0, 1], [2, 3]]
    assert n2.leases()[job.id]["gpus"] == UUIDS[:2]

    job.resume()
    eventually(lambda: list(n2.leases()) == [other.id], "the lease on n2 to end")
    assert job.paused(2).reports[2:] == [({0, 1}, "0,1")]
    assert list(n1.leases()) == [job.id] and n1.findings() == n2.findings() == {}
    following = cluster.submit("$report", "--gres=gpu:2", host="n2", user="bob")
    assert following.finished().reports == [({2, 3}, "0,1")]
    job.resume(2).finished()
    other.resume().finished()
    cluster.await_idle()
    assert n1.leases() == n2.leases() == {}


def test_a_job_outlives_slurmd_the_controller_the_daemon_and_its_ledger(cluster, n1):
    cluster.set_up().launch()
    other = cluster.submit("pause 1", "--gres=gpu:1", user="bob").paused()
    job = cluster.submit("pause 1; srun $report", "--gres=gpu:2").paused()
    before = n1.leases()
    cluster.stop_controller()
    n1.stop_slurmd()
    n1.stop_daemon()
    n1.start_daemon()
    assert n1.leases() == before

    cluster.start_controller()
    n1.start_slurmd()
    eventually(lambda: cluster.read(f"{SHARED}/log/n1").count("Uptime=") > 1, "its registration")
    n1.stop_daemon()
    n1.write("/run/gpufence/ledger.json", "{")
    n1.start_daemon()
    eventually(lambda: set(n1.leases()) == {job.id, other.id}, "the leases' names")
    assert n1.leases()[job.id] | {"since": None} == before[job.id] | {"since": None}
    assert job.resume().finished().reports == [({1, 2}, "1,0")]


def test_a_job_that_ends_while_the_daemon_is_down_drains_nothing(cluster, n1):
    cluster.set_up().launch()
    job = cluster.submit(f"{ORPHAN}; pause 1", "--gres=gpu:1").paused()
    n1.stop_daemon(signal.SIGTERM)
    n1.kill_slurmstepds(job)
    cluster.cancel_all()
    cluster.submit("true").finished()
    assert n1.drain_reason is None and n1.processes_of("alice")
    n1.start_daemon()
    n1.await_no_lease()
    assert n1.processes_of("alice") == []


def test_release_kills_the_job_and_none_of_slurm(cluster, n1):
    cluster.set_up().launch()
    job = cluster.submit(f"{ORPHAN}; pause 1", "--gres=gpu:1").paused()
    n1.output(GPUFENCE, "release", job.id)
    assert n1.processes_of("alice") == []
    job.await_state("FAILED", "CANCELLED")  # only a live slurmstepd can report that
    cluster.await_idle()


def test_running_jobs_are_adopted_and_lose_nothing(cluster, n1):
    n1.stop_daemon()
    n1.output(GPUFENCE, "disarm")
    cluster.set_up("PrologFlags=Contain", integrate=False).launch()
    old = cluster.submit("pause 1; srun $report; pause 2", "--gres=gpu:2", "--array=7").paused()
    plain = cluster.submit("pause 1; $report", user="bob").paused()
    cluster.integrate()
    cluster.reconfigure()
    n1.start_daemon()
    eventually(lambda: list(n1.leases()) == [old.id], "the controller's answer")
    [lease] = n1.leases().values()
    assert (lease["user"], lease["gpus"], lease["enforced"]) == ("alice", UUIDS[2:], False)

    new = cluster.submit("$report", "--gres=gpu:2", user="bob").finished()
    assert new.reports == [({2, 3}, "0,1")]
    assert old.resume().paused(2).reports == [(ALL, "0,1")]
    assert plain.resume().finished().reports == [(set(), "unset")]
    old.resume(2).finished()
    cluster.await_idle()


@pytest.mark.parametrize("option", ["--requeue", "--no-requeue"])
def test_an_admins_preemption_requeues_a_job_that_allows_it(cluster, n1, option):
    cluster.set_up().launch()
    script = "trap 'echo saved; exit 0' TERM; pause 1"
    victim = cluster.submit(script, "--gres=gpu:4", "--nodelist=n1", option).paused()
    n1.output(GPUFENCE, "run", "--gpus", "0", "--preempt", "true")
    victim.await_state("PENDING" if option == "--requeue" else "COMPLETED")
    assert "saved" in victim.output
