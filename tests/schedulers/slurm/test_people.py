"""Jobs as Slurm's users know them."""

import json

from gpufence.report.totals import NO_GROUP
from support.guest import eventually
from support.node import GPUFENCE, one_line

HOSTS = {"n1": 4, "n2": 4}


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
    # A daemon that has only just met slurmd can adopt a job, with no account, ahead of its Prolog.
    groups = [(row["group"], row["jobs"]) for row in rows if row["group"] != NO_GROUP]
    assert groups == [("physics", 2)]

    part = ("--gres=gpu:1", "sleep", "60")
    cluster.start("srun", "-wn2", *part, ":", "-wn1", *part, user="bob")
    [alias] = eventually(lambda: {e["alias"] for e in n1.leases().values()} - {None}, "its alias")
    assert alias.endswith("+1") and alias in cluster.output("squeue", "-ho", "%i").split()
    assert n1.check("verify", "--job", alias, code=0)["user"] == "bob"


def test_the_owner_of_a_refused_job_learns_why_without_root(cluster, n1):
    cluster.set_up(gres="Name=gpu File=/dev/nvidia0", offer="gpu:1").launch()
    n1.grant("admins", "nvidia0")
    job = cluster.submit("true", "--gres=gpu:1")
    eventually(lambda: n1.status()["refused"], "the refusal")
    finding = n1.check("verify", "--job", job.id, code=1, user="alice")["found"]["refused"]
    assert "job admins (root) still owns it" in finding["message"]
    assert "still owns it" in n1.gpufence("status", user="alice").stdout
    assert n1.status(user="bob")["refused"] == []
