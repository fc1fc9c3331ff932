"""HTCondor gives a GPU to the next job while the last one still holds it."""

import pytest

from support.node import ALL, GPUFENCE, opened, until
from support.pool import (
    CHECKPOINTING,
    DISCOVERY,
    HOLD_A_GPU,
    POOL,
    RESTARTS_ONCE,
    STATIC_SLOTS,
    Pool,
)

BY_RANK = """
    ALLOW_PSLOT_PREEMPTION = true
    RANK = TARGET.Importance ?: 0
"""
BY_PRIORITY = """
    ALLOW_PSLOT_PREEMPTION = true
    PREEMPTION_REQUIREMENTS = true
"""
BACKFILL = """
    SLOT_TYPE_1_START = TARGET.BackfillJob =!= true
    NUM_SLOTS_TYPE_2 = 1
    SLOT_TYPE_2 = 100%
    SLOT_TYPE_2_PARTITIONABLE = true
    SLOT_TYPE_2_BACKFILL = true
    SLOT_TYPE_2_START = TARGET.BackfillJob
    SLOT_TYPE_2_PREEMPT = size(ResourceConflict ?: "") > 0
    WANT_VACATE = true
    MachineMaxVacateTime = 10 * $(MINUTE)
"""
# On a partitionable slot, 23.9.6's dedicated scheduler can lose track of its claims and stall.
PARALLEL = f"""
    {STATIC_SLOTS}
    DedicatedScheduler = "DedicatedScheduler@localhost"
    STARTD_ATTRS = DedicatedScheduler
    DEDICATED_SCHEDULER_DELAY_FACTOR = 1
    UNUSED_CLAIM_TIMEOUT = 1
"""


def who_lives(jobs):
    """For a job's first line. A zombie holds nothing."""
    files = " ".join(f"/proc/{job.value('pid')}/status" for job in jobs)
    return f"echo alive=$(grep -shc 'State:.[^Z]' {files} | grep -c 1)"


@pytest.mark.parametrize("policy", [BY_RANK, BY_PRIORITY], ids=["rank", "priority"])
def test_two_slots_with_stalled_starters_are_preempted_for_a_job_that_wants_three(version, policy):
    def attempt():
        victims = [pool.submit(f"{HOLD_A_GPU}; pause 1", gpus=2) for _ in range(2)]
        with pool.stalled(*(job.paused().never_again().starter for job in victims)):
            script = f"{who_lives(victims)}; probe; pause 1"
            newcomer = pool.submit(script, "bob", gpus=3, extra="+Importance = 1").paused()
            states = sorted(pool.states())
        for job in victims:
            assert "Job terminated" not in job.await_text("log", "Job was evicted").file("log")
        return newcomer.resume().finished(), states

    with Pool(version, policy) as pool:
        pool.start_fenced()
        lower = "condor_userprio -setfactor alice@test 1000000"
        pool.tool("sh", "-c", f"_CONDOR_SEC_CLIENT_AUTHENTICATION=REQUIRED {lower}")
        (overlapping, _), (newcomer, states) = pool.without_then_with_guard(attempt)
        assert overlapping.value("alive") == "2" and overlapping.opened == [ALL]
        assert newcomer.value("alive") == "0" and newcomer.starts == 1
        assert newcomer.opened == [newcomer.minors] and len(newcomer.minors) == 3
        assert states == ["free", "leased", "leased", "leased"]


def test_a_backfill_job_keeps_its_vacate_time_and_its_gpus_until_it_is_gone(version):
    with Pool(version, BACKFILL) as pool:
        pool.configure("[handover]\ngrace_seconds = 0\nkill_seconds = 1")
        checkpoint = "trap 'pause 2; probe; exit' TERM; pause 1"
        victim = pool.start_fenced().submit(checkpoint, gpus=4, extra="+BackfillJob = true")
        newcomer = pool.submit(f"{who_lives([victim.paused().never_again()])}; probe", "bob")
        victim.paused(2)
        pool.output("sleep", "17")  # past any time that gpufence would have set itself
        assert [each["name"] for each in pool.status()["waiting"]] == [newcomer.id]
        victim.resume(2)
        assert newcomer.finished().value("alive") == "0" and newcomer.starts == 1
        assert newcomer.opened == [newcomer.minors] and victim.opened == [ALL]


def test_case_24_a_gpu_that_htcondor_gives_to_two_jobs_stays_with_the_first(version):
    one_gpu_twice = "MACHINE_RESOURCE_INVENTORY_GPUs =\nMACHINE_RESOURCE_GPUs = CUDA0, GPU-a0223334"
    with Pool(version, one_gpu_twice) as pool:
        script = f"[ ! -e @DIRECTORY@/go-1 ] || pause 2; {RESTARTS_ONCE}"
        holder = pool.start_fenced().submit(script, extra=CHECKPOINTING)
        holder.await_text("probes", "opened")
        newcomer = pool.submit(user="bob")
        both = rf"to job {newcomer.id}: job {holder.id} \(alice, slot1_1\) still owns it.*to both"
        newcomer.refused(both)
        holder.resume()
        pool.submit("sleep 5", user="bob", gpus=0).finished()
        assert newcomer.starts == 1
        assert opened(holder.resume(2).finished().file("probes")) == [{2}] * 2
        assert holder.starts == 1
        assert newcomer.finished().opened == [{2}]


def test_a_burst_of_parallel_jobs(version):
    # mkdir is the jobs' own lock on each GPU, so that an overlap shows whatever the daemon says.
    script = """
        minors=$(probe | cut -d: -f2); echo "opened:$minors" >>@DIRECTORY@/probes
        for n in $minors; do mkdir /dev/shm/gpu$n || echo overlap >>@DIRECTORY@/probes; done
        sleep 0.5
        for n in $minors; do rmdir /dev/shm/gpu$n; done
    """
    parallel = 'universe = parallel\nmachine_count = 2\n+ParallelShutdownPolicy = "WAIT_FOR_ALL"'
    with Pool(version, PARALLEL) as pool:
        pool.start_fenced()
        jobs = [pool.submit(script, gpus=2, extra=parallel) for _ in range(5)]
        for job in jobs:
            lines = job.finished().file("probes").splitlines()
            assert sorted(n for line in lines for n in line.split()[1:]) == list("0123"), lines
            assert len(lines) == 2 and "gpufence" not in job.file("log")
        until(lambda: not pool.leases(), "the last lease to end")


def test_a_suspended_job_keeps_its_gpus(version):
    def set_policy(suspend, activity):
        pool.write(f"{POOL}/config.d/60-suspend", f"SUSPEND = {suspend}\nCONTINUE = !{suspend}")
        pool.tool("condor_reconfig", "-startd")
        until(lambda: activity in pool.tool("condor_status", "-af", "Activity"), activity)

    with Pool(version, "WANT_SUSPEND = true\nPOLLING_INTERVAL = 1") as pool:
        job = pool.start_fenced().submit("pause 1; probe", gpus=4).paused()
        [cgroup] = pool.leases()[job.id]["cgroups"]
        set_policy("true", "Suspended")
        assert pool.read(f"/sys/fs/cgroup{cgroup}/cgroup.freeze") == "1\n"
        pool.stop_daemon()
        pool.start_daemon()
        assert "still owns it" in pool.gpufence("run", "--gpus", "0", "true").stderr
        set_policy("false", "Busy")
        assert job.resume().finished().opened == [ALL] and job.starts == 1


def test_an_admins_preemption_requeues_its_victim_and_touches_no_other_job(pool):
    victim = pool.submit("trap 'echo saved; exit 0' TERM; pause 1").paused().never_again()
    others = [pool.submit("pause 1", "bob", gpus=gpus).paused() for gpus in (1, 0)]
    preempt = ("run", "--gpus", victim.value("assigned"), "--preempt")
    assert pool.output(GPUFENCE, *preempt, "sh", "-c", who_lives([victim])) == "alive=0\n"
    assert "Job terminated" not in victim.await_text("log", "Job was evicted").file("log")
    assert "saved" in victim.file("out")
    assert [job.resume().finished().starts for job in others] == [1, 1]


def test_a_job_that_is_preempted_between_two_runs_is_requeued_too(pool):
    script = f"[ ! -e @DIRECTORY@/go-1 ] || exec sleep 600; {RESTARTS_ONCE}"
    job = pool.submit(script, gpus=4, extra=CHECKPOINTING).await_text("probes", "opened")
    with pool.stalled(pool.output("pgrep", "--newest", "condor_shadow").strip()):
        job.resume()
        until(lambda: not pool.run("pgrep", "-U", "alice").stdout, "the checkpoint")
        preemptor = pool.start(GPUFENCE, "run", "--name", "p", "--gpus", "0", "--preempt", "true")
        pool.await_waiter("p")
    assert preemptor.wait().returncode == 0
    assert "Job terminated" not in job.await_text("log", "Job was evicted").file("log")


def test_a_restart_from_a_checkpoint_loses_its_gpus_to_no_waiter_and_no_quarantine(pool):
    job = pool.submit(RESTARTS_ONCE, gpus=4, extra=CHECKPOINTING).await_text("probes", "opened")
    waiter = pool.start(GPUFENCE, "run", "--name", "w", "--gpus", "0", "--wait", "99", "sleep", "1")
    pool.await_waiter("w")
    pool.output(GPUFENCE, "quarantine", "1", "--reason", "test")
    pool.await_ad("GpufenceOfflineGPUs", "GPU-b1223334")
    assert opened(job.resume().finished().file("probes")) == [ALL] * 2 and job.starts == 1
    assert waiter.wait().returncode == 0
    pool.output(GPUFENCE, "resume", "1")


@pytest.mark.parametrize("version", ["25"], indirect=True)
def test_a_gpu_that_the_site_divides_is_shared_and_one_sharers_end_spares_the_other(version):
    with Pool(version, f"{DISCOVERY} -properties -divide 2 -packed") as pool:
        pool.start_fenced()
        stays, leaves = (
            pool.submit(f"{HOLD_A_GPU}; pause 1; probe", user).paused() for user in ("alice", "bob")
        )
        assert leaves.resume().finished().opened == [{2}]
        until(lambda: list(pool.leases()) == [stays.id], "the sharer's teardown")
        assert pool.states()[0] == "leased"
        assert stays.resume().finished().opened == [{2}]


def test_after_a_crash_of_the_startd_its_jobs_are_gone_before_the_next_startds(version):
    with Pool(version, "MASTER_BACKOFF_CONSTANT = 1") as pool:
        orphaning = f"({HOLD_A_GPU}; env -i setsid sleep 600 & echo orphan=$!); pause 1"
        old = pool.start_fenced().submit(orphaning, gpus=4).paused().never_again()
        pool.output("kill", "-KILL", pool.pid_of("startd"))
        check = f"grep -qs 'State:.[^Z]' /proc/{old.value('orphan')}/status || probe"
        assert pool.submit(check, "bob", gpus=4).finished().opened == [ALL]
