"""What jobs see when the daemon, the kernel or HTCondor lets them down."""

import signal

from support.faults import Unkillable
from support.node import GPUFENCE, PROBE, WRAPPER, one_line, opened, until
from support.pool import CHECKPOINTING, HOLD_A_GPU, RESTARTS_ONCE, Pool


def test_with_the_daemon_killed_running_jobs_keep_their_gpus_and_nobody_gains_one(pool):
    running = pool.submit("probe; pause 1; probe", "alice").paused()
    with pool.stalled(pool.cron_job):  # or no job would be sent here
        pool.stop_daemon(signal.SIGKILL)
        newcomer = pool.submit(user="bob").refused("the daemon does not answer")
    assert pool.opens(user="bob") == set()
    assert running.resume().finished().opened == [running.minors] * 2

    # Not even in the slot, and under the cgroup name, that the finished job had.
    assert pool.submit(user="bob", gpus=0).finished().opened == [set()]

    pool.start_daemon()
    assert newcomer.finished().opened == [newcomer.minors]


def test_a_job_without_gpus_waits_for_nothing(pool):
    pool.daemon.signal(signal.SIGSTOP)
    try:
        assert pool.submit(gpus=0).finished().opened == [set()]
    finally:
        pool.daemon.signal(signal.SIGCONT)


def test_a_restart_keeps_the_lease_and_still_ends_it(pool):
    job = pool.submit("pause 1; probe").paused()
    before = pool.leases()
    pool.stop_daemon()
    pool.start_daemon()
    assert pool.leases() == before != {}
    assert job.resume().finished().opened == [job.minors]
    until(lambda: not pool.leases(), "the lease to end")


def test_the_daemons_cgroup_cannot_be_leased(pool):
    grant = ("grant", "--cgroup", "/system.slice/condor.service", "--gpus", "0", "--name", "x")
    assert "holds a daemon, condor_" in one_line(pool.gpufence(*grant))


def test_case_14_the_orphan_of_a_killed_starter_is_gone_within_two_seconds(pool):
    script = f"({HOLD_A_GPU}; env -i setsid sleep 600 & echo orphan=$!); pause 1"

    def orphan_a_process():
        job = pool.submit(script).paused().never_again()
        watch = f"timeout 2 tail --pid {job.value('orphan')} -s 0.01 -f /dev/null"
        kill = f"kill -KILL {job.starter}; {watch}"
        is_gone = pool.run("sh", "-c", kill).returncode == 0
        pool.run("kill", "-KILL", job.value("orphan"))
        return is_gone

    assert pool.without_then_with_guard(orphan_a_process) == (False, True)


def test_a_hung_startd_ends_no_lease_and_holds_up_no_other_request(pool):
    job = pool.submit("pause 1; probe").paused()
    [free, *_] = [gpu["index"] for gpu in pool.status()["gpus"] if gpu["state"] == "free"]
    with pool.stalled(pool.pid_of("startd")):
        pool.stop_daemon()
        pool.sh("rm /run/gpufence/ledger.json")  # so that the next daemon has to ask
        pool.start_daemon().await_output("not known yet")
        pool.output(GPUFENCE, "run", "--gpus", free, "true")
        assert len(pool.leases()) == 1 and pool.is_alive(job.value("pid"))
    until(lambda: list(pool.leases()) == [job.id], "the lease to get its name back", 60)
    assert job.resume().finished().opened == [job.minors]


def test_a_damaged_ledger_is_rebuilt_with_its_jobs_and_kills_nothing(pool):
    job = pool.submit(f"pause 1; {WRAPPER} {PROBE}", gpus=2).paused()
    before = pool.leases()
    pool.stop_daemon()
    pool.sh(f"sed -i 's/\\[{job.starter},/[{job.starter + 1},/' /run/gpufence/ledger.json")
    pool.start_daemon().await_output("is damaged")
    [(name, rebuilt)] = pool.leases().items()
    assert {name: rebuilt | {"since": before[name]["since"]}} == before
    assert job.resume().finished().opened == [job.minors]


def test_a_restart_from_a_checkpoint_waits_for_a_daemon_that_is_down(pool):
    job = pool.submit(RESTARTS_ONCE, extra=CHECKPOINTING).await_text("probes", "opened")
    pool.stop_daemon()
    job.resume()
    until(lambda: pool.run("pgrep", "-u", "alice", "-f", f"^{WRAPPER}").stdout, "the restart")
    pool.output("sleep", "6")  # a new job would have been refused by now
    pool.start_daemon()
    assert opened(job.finished().file("probes")) == [job.minors] * 2 and job.starts == 1


def test_the_next_job_in_a_reused_cgroup_inherits_neither_grant_nor_kill(version):
    """Even if it arrives while the daemon is down, and the last job's lease still stands."""
    with Pool(version) as pool:
        pool.configure("[handover]\nkill_seconds = 0.5")
        first = pool.start_fenced().submit("pause 1").paused()
        [cgroup] = pool.leases()[first.id]["cgroups"]
        holder = Unkillable(pool, cgroup, f"/dev/nvidia{min(first.minors)}")
        pool.stop_daemon()
        first.resume().finished()
        pool.await_idle()

        def waiting_wrapper():
            return pool.run("pgrep", "-u", "bob", "-f", f"^{WRAPPER}").stdout.strip()

        successor = pool.submit("probe; grep 0:: /proc/self/cgroup", "bob", gpus=0)
        wrapper = until(waiting_wrapper, "the next job", 90)
        pool.output("sleep", "6")  # a GPU job would have been refused by now
        with pool.stalled(wrapper):
            pool.start_daemon()
            until(lambda: "quarantined" in pool.states(), "the quarantine")
        assert successor.finished().opened == [set()]
        assert cgroup in successor.file("out") and "evicted" not in successor.file("log")
        holder.let_go()
        until(lambda: pool.states() == ["free"] * 4, "the GPU to return")
