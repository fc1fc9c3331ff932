"""What jobs see when the daemon, the kernel or HTCondor lets them down."""

import re
import signal

from support.faults import WITHOUT_BPF, Unkillable
from support.node import ALL, GPUFENCE, one_line, opened, until
from support.pool import Pool


def assert_requeued(job, reason):
    job.await_text("log", "Job was evicted")
    assert re.search(f"gpufence: cannot fence this job: .*{reason}", job.file("log"))
    assert "Job terminated" not in job.file("log") and "assigned=" not in job.file("out")


def parent_of(pool, pid):
    return int(re.search(r"PPid:\s*(\d+)", pool.read(f"/proc/{pid}/status"))[1])


def test_with_the_daemon_killed_running_jobs_keep_their_gpus_and_nobody_gains_one(pool):
    running = pool.submit("probe; pause 1; probe", "alice").paused()
    pool.stop_daemon(signal.SIGKILL)
    newcomer = pool.submit(user="bob")
    assert_requeued(newcomer, "the daemon does not answer")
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


def test_a_job_waits_for_a_gpu_that_is_still_leased(pool):
    cgroup = pool.grant("admin", "0,1,2,3")
    holder = pool.start("sleep", "600", cgroup=cgroup)
    job = pool.submit().await_text("log", "Job executing")
    assert holder.running and job.file("out") == ""
    pool.output(GPUFENCE, "release", "admin")
    assert job.finished().opened == [job.minors]


def test_the_daemons_cgroup_cannot_be_leased(pool):
    grant = ("grant", "--cgroup", "/system.slice/condor.service", "--gpus", "0", "--name", "x")
    assert "holds a daemon, condor_" in one_line(pool.gpufence(*grant))


def test_the_orphan_of_a_killed_starter_is_killed(pool):
    def orphan_a_process():
        job = pool.submit(
            "(env -i setsid sleep 600 & echo orphan=$!); echo pid=$$; pause 1"
        ).paused()
        pool.tool("condor_qedit", job.id, "Requirements", "false", user="alice")
        pool.output("kill", "-KILL", parent_of(pool, job.value("pid")))
        until(lambda: not pool.leases() and not pool.is_alive(job.value("pid")), "the job's end")
        return pool.is_alive(job.value("orphan"))

    assert pool.without_then_with_guard(orphan_a_process) == (True, False)


def test_a_restart_from_a_checkpoint_that_cannot_be_fenced_is_requeued(pool):
    script = (
        "cd @DIRECTORY@; probe >>probes; echo paused 1 >>out; [ -e go-1 ] || { pause 1; exit 85; }"
    )
    job = pool.submit(
        script, extra="checkpoint_exit_code = 85\nshould_transfer_files = YES"
    ).paused()
    pool.stop_daemon()
    job.resume().await_text("log", "cannot fence this job")
    assert len(opened(job.file("probes"))) == 1 and "Job terminated" not in job.file("log")


def test_case_10_without_bpf_no_gpu_job_starts_and_its_log_names_the_cause(version):
    with Pool(version) as pool:
        pool.integrate()
        one_line(pool.run(*WITHOUT_BPF, GPUFENCE, "daemon"))
        pool.start_condor()
        with_gpu, without = pool.submit(), pool.submit(gpus=0)
        assert_requeued(with_gpu, r"bpf\(2\) cannot .*Operation not permitted")
        assert without.finished().opened == [ALL]  # there is no guard


def test_a_job_with_no_cgroup_of_its_own_is_refused(version):
    with Pool(version, "BASE_CGROUP =") as pool:
        assert_requeued(pool.start_fenced().submit(), "BASE_CGROUP")
        assert pool.leases() == {} and pool.master.running


def test_a_gpu_that_the_driver_does_not_list_is_refused_by_name(version):
    with Pool(version, gpus=0) as pool:
        pool.start_fenced()
        assert_requeued(pool.submit(), "unknown GPU 'a0223334")


def test_the_next_job_in_a_reused_cgroup_inherits_neither_grant_nor_kill(version):
    with Pool(version) as pool:
        pool.configure("[handover]\nkill_seconds = 0.5")
        first = pool.start_fenced().submit("pause 1").paused()
        [cgroup] = pool.leases()[first.id]["cgroups"]
        holder = Unkillable(pool, cgroup, f"/dev/nvidia{min(first.minors)}")
        pool.stop_daemon()
        first.resume().finished()
        until(
            lambda: "Claimed" not in pool.tool("condor_status", "-af", "State"), "a free slot", 90
        )

        def wrapper_is_waiting():
            return pool.run("pgrep", "-f", "^/run/hooks/gpufence-htcondor-wrapper").stdout

        successor = pool.submit("probe; grep 0:: /proc/self/cgroup", "bob", gpus=0)
        waiting = until(wrapper_is_waiting, "the next job", 90).strip()
        pool.output("kill", "-STOP", waiting)
        pool.start_daemon()
        until(lambda: "quarantined" in pool.states(), "the quarantine")
        pool.output("kill", "-CONT", waiting)
        assert successor.finished().opened == [set()]
        assert cgroup in successor.file("out") and "evicted" not in successor.file("log")
        holder.let_go()
        until(lambda: not pool.leases(), "the GPU to return")
