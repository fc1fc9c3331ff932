"""The daemon's first start on a busy node."""

import pytest

from support.node import ALL, GPUFENCE, PROBE, UUIDS, one_line, opened, until
from support.pool import CHECKPOINTING, HOLD_A_GPU, RESTARTS_ONCE, Pool

KEEP_PROBING = f"(while :; do {PROBE} >>@DIRECTORY@/probes; done) & {HOLD_A_GPU}; pause 1"


def test_running_jobs_are_adopted_and_lose_nothing(version):
    with Pool(version) as pool:
        pool.start_condor()
        old = pool.submit(KEEP_PROBING, gpus=2).paused()
        without_gpus = pool.submit("probe; pause 1; probe", "bob", gpus=0).paused()
        pool.integrate()
        pool.tool("condor_reconfig")
        pool.start_daemon()

        until(lambda: list(pool.leases()) == [old.id], "the startd's answer")
        [lease] = pool.leases().values()
        assert (lease["name"], lease["user"], lease["enforced"]) == (old.id, "alice", False)
        assert lease["gpus"] == UUIDS[:2] and pool.states() == ["leased"] * 2 + ["free"] * 2
        assert pool.opens() == set()
        assert without_gpus.resume().finished().opened == [ALL, set()]
        one_line(pool.gpufence("run", "--gpus", "0", "--preempt", "true"), 125)

        new = pool.submit(user="bob", gpus=2).finished()
        assert new.opened == [ALL - old.minors]
        assert old.resume().finished().starts == 1
        probes = opened(old.file("probes"))
        assert len(probes) > 10 and all(minors == ALL for minors in probes)
        until(lambda: pool.states() == ["free"] * 4, "the adopted lease to end")


@pytest.mark.parametrize("moment", ["running", "uploading"])
def test_an_adopted_job_keeps_its_gpus_over_a_restart_from_its_checkpoint(version, moment):
    with Pool(version) as pool:
        pool.start_condor()
        job = pool.submit(RESTARTS_ONCE, extra=CHECKPOINTING).await_text("probes", "opened")
        with pool.stalled(pool.pid_of("shadow")):
            if moment == "uploading":
                job.resume()
                until(lambda: not pool.run("pgrep", "-U", "alice").stdout, "the checkpoint")
            pool.start_daemon()
            until(lambda: list(pool.leases()) == [job.id], "the adoption")
        assert opened(job.resume().finished().file("probes")) == [ALL] * 2 and job.starts == 1
        assert pool.submit(gpus=0).finished().opened == [set()]


def test_while_the_startd_is_silent_an_adopted_job_might_own_any_gpu(version):
    with Pool(version) as pool:
        pool.start_condor()
        job = pool.submit("pause 1; probe").paused()
        with pool.stalled(pool.pid_of("startd")):
            pool.start_daemon()
            assert "has not yet said" in one_line(pool.gpufence("run", "--gpus", "3", "true"), 125)
        until(lambda: list(pool.leases()) == [job.id], "the startd's answer", 60)
        pool.output(GPUFENCE, "run", "--gpus", "3", "true")
        assert job.resume().finished().opened == [ALL]


def test_a_job_that_passed_with_no_daemon_in_audit_mode_is_adopted_when_enforcement_begins(pool):
    pool.stop_daemon()
    pool.configure('mode = "audit"')
    pool.start_daemon()
    pool.stop_daemon()
    job = pool.submit("pause 1; probe").paused()
    pool.configure("")
    pool.start_daemon()
    assert pool.opens() == set() and job.resume().finished().opened == [ALL]


def test_a_restart_adopts_no_job_that_began_under_enforcement(pool):
    job = pool.submit("pause 1; probe", gpus=0).paused()
    with pool.stalled(pool.pid_of("startd")):
        pool.stop_daemon()
        pool.start_daemon()
        assert job.resume().await_text("out", "opened").opened == [set()]
