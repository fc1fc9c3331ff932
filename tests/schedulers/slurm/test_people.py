"""Jobs as Slurm's users know them."""

import contextlib
import json

import pytest

from support.guest import eventually
from support.node import GPUFENCE, one_line

HOSTS = {"n1": 4, "n2": 4}
HANG = "while [ -e /run/trouble ]; do sleep 0.2; done"


def groups_on(host):
    return {name: each["group"] for name, each in host.leases().items()}


@contextlib.contextmanager
def wrapped_squeue(host, trouble):
    """A site's wrapper, with a layout of its own. A query of an account meets the trouble."""
    wrapper = f"""#!/bin/sh
        case "$*" in *Account*) touch /run/asked; [ ! -e /run/trouble ] || {trouble} ;; esac
        SQUEUE_FORMAT=%u exec /run/real-squeue "$@"
    """
    host.write("/run/squeue", wrapper)
    host.sh("cp /usr/bin/squeue /run/real-squeue && chmod +x /run/squeue && touch /run/trouble")
    host.sh("rm -f /run/asked && mount --bind /run/squeue /usr/bin/squeue")
    try:
        yield
    finally:
        host.sh("umount --lazy /usr/bin/squeue")


def test_case_66_tasks_and_components_go_by_the_ids_that_squeue_shows(cluster, n1):
    cluster.set_up("SchedulerType=sched/backfill").launch()
    array = cluster.submit("pause 1", "--gres=gpu:1", "--array=1-2", "--account=physics")
    array.paused(times=2)
    eventually(lambda: all(each["alias"] for each in n1.leases().values()), "their aliases")
    leases = {each["alias"]: each for each in n1.leases().values()}
    assert set(leases) == {f"{array.id}_1", f"{array.id}_2"}
    assert {each["group"] for each in leases.values()} == {"physics"}
    own = leases[f"{array.id}_1"]
    assert own["name"] != array.id
    assert n1.check("verify", "--job", own["alias"], code=0)["lease"] == own["name"]
    records = n1.log("--job", own["alias"])
    assert {each["job"] for each in records} == {own["name"]} and records[0]["event"] == "lease"
    assert len({each["job"] for each in n1.log("--job", array.id)}) == 2
    assert "no job" in one_line(n1.gpufence("verify", "--job", f"{array.id}_3"), 3)
    array.resume()
    n1.await_no_lease()
    rows = json.loads(n1.output(GPUFENCE, "report", "--json", "--by=group"))["rows"]
    # A daemon that has only just met slurmd can adopt a job, which its Prolog then leases anew.
    leased = [each["job"] for each in n1.log() if each["event"] == "lease"]
    assert len(set(leased)) == 2
    assert [(row["group"], row["jobs"]) for row in rows] == [("physics", len(leased))]

    part = ("--gres=gpu:1", "sleep", "60")
    cluster.start("srun", "-wn2", *part, ":", "-wn1", *part, user="bob")
    [alias] = eventually(lambda: {e["alias"] for e in n1.leases().values()} - {None}, "its alias")
    assert alias.endswith("+1") and alias in cluster.output("squeue", "-ho", "%i").split()
    assert n1.check("verify", "--job", alias, code=0)["user"] == "bob"


def test_a_job_that_met_no_prolog_is_reported_under_its_account(cluster, n1):
    n1.stop_daemon()
    n1.output(GPUFENCE, "disarm")
    cluster.set_up(cgroup="ConstrainDevices=yes", integrate=False).launch()
    older = cluster.submit("pause 1", "--gres=gpu:1", "--account=physics").paused()
    n1.start_daemon()
    # Slurm checks no account here, so this one can look like the line of a job.
    odd = "a\n9|9|running|0|root|n1|||||"
    newer = cluster.submit("$report; pause 1", "--gres=gpu:1", f"--account={odd}").paused()
    plain = cluster.submit("pause 1", "--gres=gpu:1").paused()
    assert newer.reports == [({1}, "0")]
    groups = {older.id: "physics", newer.id: odd.replace("\n", "\\n"), plain.id: None}
    eventually(lambda: groups_on(n1) == groups, "their accounts")
    rows = json.loads(n1.output(GPUFENCE, "report", "--json", "--by=group"))["rows"]
    assert {row["group"] for row in rows} == {each or "(no group)" for each in groups.values()}
    cluster.cancel_all()
    n1.check_health()
    n1.await_no_lease()
    n1.stop_daemon()


def test_a_job_that_has_just_ended_still_gets_its_account(cluster, n1):
    cluster.set_up(cgroup="ConstrainDevices=yes", integrate=False).launch()
    n1.output("sleep", "4")  # the daemon looks for a new slurmd every two seconds
    with wrapped_squeue(n1, HANG):
        job = cluster.submit("pause 1", "--gres=gpu:1", "--account=physics").paused()
        eventually(lambda: n1.exists("/run/asked"), "the query")
        job.resume()
        job.finished()
        n1.sh("rm /run/trouble")
        # With no Epilog the lease outlasts its job.
        eventually(lambda: groups_on(n1) == {job.id: "physics"}, "the account")
    n1.check_health()
    n1.await_no_lease()
    n1.stop_daemon()


def test_a_requeued_job_that_met_only_an_epilog_gets_its_account_again(cluster, n1):
    cluster.set_up(cgroup="ConstrainDevices=yes").replace("\nProlog=", "\n#Prolog=").launch()
    job = cluster.submit("pause 1", "--gres=gpu:1", "--account=physics", "--requeue").paused()
    eventually(lambda: groups_on(n1) == {job.id: "physics"}, "the first run's account")
    cluster.output("scontrol", "requeue", job.id)
    job.await_state("PENDING")
    job.paused(times=2)
    eventually(lambda: groups_on(n1) == {job.id: "physics"}, "the second run's account")
    cluster.cancel_all()
    n1.await_no_lease()
    n1.stop_daemon()


@pytest.mark.parametrize("trouble", ["exit 1", HANG], ids=["fails", "hangs"])
def test_no_job_waits_for_its_account(cluster, n1, trouble):
    cluster.set_up(cgroup="ConstrainDevices=yes", integrate=False).launch()
    with wrapped_squeue(n1, trouble):
        n1.output("sleep", "4")  # the daemon looks for a new slurmd every two seconds
        job = cluster.submit("$report; pause 1", "--gres=gpu:1", "--account=physics").paused()
        eventually(lambda: n1.exists("/run/asked"), "the query")
        assert job.reports == [({0}, "0")] and groups_on(n1) == {job.id: None}
        n1.sh("rm /run/trouble")
        eventually(lambda: groups_on(n1) == {job.id: "physics"}, "the account")
    cluster.cancel_all()
    n1.check_health()
    n1.await_no_lease()
    n1.stop_daemon()


def test_the_owner_of_a_refused_job_learns_why_without_root(cluster, n1):
    cluster.set_up(gres="Name=gpu File=/dev/nvidia0", offer="gpu:1").launch()
    n1.grant("admins", "nvidia0")
    job = cluster.submit("true", "--gres=gpu:1")
    eventually(lambda: n1.status()["refused"], "the refusal")
    finding = n1.check("verify", "--job", job.id, code=1, user="alice")["found"]["refused"]
    assert "job admins (root) still owns it" in finding["message"]
    assert "still owns it" in n1.gpufence("status", user="alice").stdout
    assert n1.status(user="bob")["refused"] == []
