"""Jobs as people know them, on a pool with two schedds whose jobs all run as `nobody`."""

import json
import re
import time
from datetime import datetime

import pytest

from support.node import GPUFENCE, one_line, until
from support.pool import HOLD_A_GPU, POOL, Pool

from .test_htcondor_handover import BACKFILL

SECOND = f"""
    SECOND = $(SCHEDD)
    SECOND_ARGS = -local-name second
    SECOND.SCHEDD_NAME = second@localhost
    SECOND.SCHEDD_LOG = $(LOG)/SecondLog
    SECOND.SPOOL = {POOL}/second
    SECOND.SCHEDD_ADDRESS_FILE = {POOL}/second/.address
    SECOND.SCHEDD_SUPER_ADDRESS_FILE = {POOL}/second/.super
    SECOND.SCHEDD_DAEMON_AD_FILE = {POOL}/second/.ad
    DAEMON_LIST = $(DAEMON_LIST) SECOND
    DC_DAEMON_LIST = + SECOND
"""
AS_NOBODY = "STARTER_ALLOW_RUNAS_OWNER = false"
WRITABLE = "should_transfer_files = YES\nstream_output = true"


@pytest.fixture(scope="module")
def shared_pool(version):
    with Pool(version, f"{SECOND}\n{AS_NOBODY}\n{BACKFILL}") as pool:
        pool.sh(f"install -d -o condor -g condor {POOL}/second")
        yield pool.start_fenced()


def test_cases_65_and_66_two_users_jobs_with_one_id(pool):
    ask = ("condor_status", "-schedd", "-af", "Name")
    until(lambda: "second@" in pool.tool(*ask), "the second schedd")
    account = "accounting_group = physics.lhc\naccounting_group_user = run.3"
    first = pool.submit("pause 1", extra=f"{WRITABLE}\n{account}").paused()
    second = pool.submit("pause 1", "bob", extra=WRITABLE, schedd="second@localhost").paused()
    assert first.id == second.id == "1.0"
    leases = sorted(pool.leases().values(), key=lambda each: each["submitter"])
    assert [(each["user"], each["submitter"], each["group"]) for each in leases] == (
        [("nobody", "alice@test", "physics.lhc"), ("nobody", "bob@test", None)]
    )
    ids = [each["global_id"] for each in leases]
    assert ids[1].startswith("second@localhost#1.0#")

    for command, code in (("verify", 3), ("log", 1)):
        choices = one_line(pool.gpufence(command, "--job=1.0"), code)
        assert f"{ids[0]} (alice)" in choices and f"{ids[1]} (bob)" in choices
    report = pool.check("verify", "--job", "second@localhost#1.0", code=0)
    assert report["can_open"] == [f"/dev/nvidia{minor}" for minor in second.minors]
    assert {each["global_id"] for each in pool.log("--user=bob")} == {ids[1]}
    assert "(bob as nobody, " in pool.output(GPUFENCE, "log", "--job", ids[1])
    assert pool.check("verify", "--job=1.0", code=0, user="bob")["global_id"] == ids[1]
    first.resume().finished(), second.resume().finished()


def test_case_67_a_job_that_waits_says_for_whom_to_its_owner_too(pool):
    script = "trap 'echo vacating' TERM; pause 1"
    victim = pool.submit(script, gpus=4, extra=f"{WRITABLE}\n+BackfillJob = true").paused()
    victim.never_again()
    job = pool.submit(user="bob", extra=WRITABLE)
    pool.await_waiter(job.id)
    for user in (None, "bob"):
        message = pool.check("verify", "--job", job.id, code=0, user=user)["found"]["waiting"]
        assert f"job {victim.id} (alice as nobody, " in message["message"]
    assert f"Job {job.id} waits for GPU" in pool.gpufence("status", user="bob").stdout
    assert pool.status(user="alice")["waiting"] == []
    [record] = until(lambda: pool.log("--job", job.id), "a record")
    assert (record["event"], record["waits_for"]) == ("wait", victim.id)
    victim.resume()
    assert job.finished().opened == [job.minors]


def test_the_report_has_the_hours_that_htcondors_own_log_has(pool):
    def seconds_by_its_log(job):
        times = re.findall(r"^00[15] \(\S+ (\S+ \S+)", job.file("log"), re.M)
        began, ended = map(datetime.fromisoformat, times)
        return (ended - began).total_seconds()

    since = f"@{time.time()}"
    busy = pool.submit(f"{HOLD_A_GPU}; sleep 14", gpus=2, extra=WRITABLE)
    idle = pool.submit("sleep 11", "bob", extra=WRITABLE)
    seconds = [seconds_by_its_log(job.finished()) for job in (busy, idle)]
    until(lambda: not pool.leases(), "the teardowns")
    report = json.loads(pool.output(GPUFENCE, "report", "--json", "--since", since))
    alice, bob = report["rows"]
    assert (alice["user"], bob["user"], alice["jobs"], bob["jobs"]) == ("alice", "bob", 1, 1)
    # That log has whole seconds, and a lease lasts until the starter has exited.
    assert alice["gpu_hours"] * 3600 == pytest.approx(2 * seconds[0], abs=2 * 3)
    assert bob["gpu_hours"] * 3600 == pytest.approx(seconds[1], abs=3)
    assert 0.3 < alice["held_share"] <= 0.5 and bob["held_share"] == 0
