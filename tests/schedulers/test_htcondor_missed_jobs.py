"""Jobs that meet no wrapper, or no daemon, still get their GPUs."""

import contextlib
import signal

from support.node import ALL, GPUFENCE, PROBE, WRAPPER, opened, until
from support.pool import CHECKPOINTING, DISCOVERY, OUR_LINES, POOL, RESTARTS_ONCE, Pool

# It asks for its GPUs at once. On a busy machine that can be before the daemon has paused it, and
# then it is run again. So it reports only after a moment's work.
WORK = 'seen=$(probe); sleep 1; echo "$seen"'
# Its input arrives when the test says so.
SLOW_INPUT = {
    "extra": """
        should_transfer_files = YES
        transfer_plugins = slow=plugin
        transfer_input_files = slow://input
    """,
    "files": {
        "plugin": """#!/bin/sh
            PATH=/usr/bin:/bin
            echo transferring >>@DIRECTORY@/report
            until [ -e @DIRECTORY@/go-0 ]; do sleep 0.05; done
            touch input
            echo '[ TransferSuccess = true; TransferUrl = "slow://input"; ]' >"$4"
        """
    },
}


def missed(pool):
    return [each for each in pool.status()["troubles"] if "met no hook" in each]


def metric(pool, cause):
    name = f'gpufence_missed_jobs_total{{cause="{cause}"}} '
    return float(pool.output(GPUFENCE, "metrics").partition(name)[2].split()[0])


@contextlib.contextmanager
def without_our_lines(pool):
    pool.sh(f"rm {OUR_LINES}")
    try:
        yield
    finally:
        pool.integrate()


def test_case_34_without_our_lines(version):
    with Pool(version) as pool:
        pool.start_condor()
        assert pool.submit().finished().opened == [ALL]
        pool.start_daemon()
        jobs = [pool.submit(f"{WORK}; pause 1", user, gpus=2).paused() for user in ("alice", "bob")]
        assert [job.opened for job in jobs] == [[job.minors] for job in jobs]
        assert pool.submit(gpus=0).finished().opened == [set()]
        assert [pool.leases()[job.id]["user"] for job in jobs] == ["alice", "bob"]
        until(lambda: metric(pool, "missing_configuration") == 2, "the warning")
        [warning] = missed(pool)
        assert "USER_JOB_WRAPPER is not set" in warning and "htcondor --write" in warning
        pool.drain()

        job = pool.submit(RESTARTS_ONCE, extra=CHECKPOINTING).await_text("probes", "opened")
        assert opened(job.resume().finished().file("probes")) == [job.minors] * 2

        pool.await_idle()
        pool.output(GPUFENCE, "quarantine", "0", "--reason", "test")
        job = pool.submit(gpus=4).await_text("log", "Job was evicted")
        assert "Job terminated" not in job.file("log") and metric(pool, "not_leased")
        assert any("it is quarantined" in each.get("message") for each in pool.log())


def test_case_34_with_our_lines_rewritten_on_a_busy_node(pool):
    rewrite = f"""
        cp {OUR_LINES} /run/lines
        until [ -e /run/enough ]; do (sleep 0.3; cat /run/lines) >{OUR_LINES}; sleep 0.1; done
    """
    rewriter = pool.start("sh", "-c", rewrite)
    try:
        jobs = [pool.submit(WORK, user) for user in ("alice", "bob") * 8]
        assert [job.finished().opened for job in jobs] == [[job.minors] for job in jobs]
    finally:
        pool.write("/run/enough", "")
        rewriter.wait()
    assert any(job.value("visible").startswith("GPU-") for job in jobs)  # it met no wrapper
    assert "gpufence's lines" in until(lambda: missed(pool), "the warning")[0]


def test_a_job_that_is_told_host_indices_is_only_watched_unless_its_wrapper_asks(version):
    with Pool(version, f"{DISCOVERY} -properties -by-index") as pool:
        pool.start_fenced().submit("pause 1").paused()
        with without_our_lines(pool):
            job = pool.submit(WORK, "bob").finished()
        assert job.opened == [ALL] and job.value("visible") != "0"

        # The files have changed since its starter read them, so the daemon gets in first.
        job = pool.submit(user="bob", **SLOW_INPUT).await_text("report", "transferring")
        pool.integrate()
        assert job.resume(0).finished().opened == [job.minors] and job.value("visible") == "0"


def test_a_watched_job_is_fenced_when_its_wrapper_asks_the_next_daemon(version):
    with Pool(version, f"{DISCOVERY} -properties -by-index") as pool:
        gate = f'#!/bin/sh\nuntil [ -e /run/go ]; do /bin/sleep 0.05; done; exec {WRAPPER} "$@"\n'
        pool.write("/run/gate", gate, 0o755)
        pool.integrate()
        pool.write(f"{POOL}/config.d/99-hold-back", "USER_JOB_WRAPPER = /run/gate\n")
        pool.start_daemon()
        pool.start_condor()
        until(lambda: "pauser" in pool.output("ps", "-eww", "-o", "args"), "the daemon's reading")
        job = pool.submit()
        assert not until(lambda: pool.leases().get(job.id), "the early lease")["enforced"]
        pool.stop_daemon()
        pool.start_daemon()
        pool.write("/run/go", "")
        assert job.finished().opened == [job.minors]


def test_a_job_whose_wrapper_let_it_through_is_found_as_it_runs(pool):
    pool.write("/run/passes", '#!/bin/sh\nexec "$@"\n', 0o755)
    pool.output("mount", "--bind", "/run/passes", WRAPPER)
    try:
        job = pool.submit("(sleep 600 &); pause 1; probe").paused()
    finally:
        pool.output("umount", "--lazy", WRAPPER)
    until(lambda: job.id in pool.leases(), "the lease")
    assert job.resume().finished().opened == [job.minors]
    until(lambda: any(f"job {job.id} " in each for each in missed(pool)), "the warning")


def test_case_37_the_daemon_first_starts_during_a_jobs_transfer(version):
    with Pool(version) as pool:
        pool.start_condor()
        alone = pool.submit(**SLOW_INPUT).await_text("report", "transferring")
        assert alone.resume(0).finished().opened == [ALL]
        job = pool.submit(
            f"({WORK}) >>@DIRECTORY@/report; pause 1", gpus=2, **SLOW_INPUT
        ).await_text("report", "transfer")
        plain = pool.submit(gpus=0, user="bob", **SLOW_INPUT).await_text("report", "transfer")
        pool.integrate()
        pool.start_daemon()
        assert opened(job.resume(0).await_text("report", "opened").file("report")) == [ALL]
        assert len(pool.leases()[job.id]["gpus"]) == 2
        assert plain.resume(0).finished().opened == [set()]


def test_case_37_the_daemon_is_down_when_a_jobs_transfer_ends(pool):
    job = pool.submit(**SLOW_INPUT).await_text("report", "transferring")
    pool.stop_daemon()
    job.resume(0)
    until(lambda: pool.run("pgrep", "-u", "alice", "-f", f"^{WRAPPER}").stdout, "the wrapper")
    pool.output("sleep", "7")  # a job with nothing to lose would have been refused by now
    pool.start_daemon()
    assert job.finished().opened == [job.minors] and "evicted" not in job.file("log")


def test_case_38_a_stranger_in_the_cgroup_of_a_restart_gets_no_gpu(pool):
    assert pool.opens(user=None) == ALL
    job = pool.submit(RESTARTS_ONCE, extra=CHECKPOINTING).await_text("probes", "opened")
    pool.stop_daemon()
    job.never_again().resume()
    wrapper = until(lambda: pool.run("pgrep", "-u", "alice", "-f", f"^{WRAPPER}").stdout, "it")
    cgroup = pool.read(f"/proc/{wrapper.strip()}/cgroup").rpartition("0::")[2].strip()
    # HTCondor has cleared the cgroup by now, and leaves alone whoever joins it later.
    stranger = pool.start("sh", "-c", f"while :; do {PROBE}; done", user="bob", cgroup=cgroup)
    stranger.await_output("opened")
    pool.start_daemon()
    job.await_text("log", "would get its GPUs")
    assert not any(opened(stranger.peek().stdout))
    # If it has outlived the job, it would keep the cgroup for later tests' jobs.
    with contextlib.suppress(ProcessLookupError):
        stranger.signal(signal.SIGKILL)
    stranger.wait()


def test_a_job_that_starts_just_after_a_new_startd_is_leased_too(version):
    with Pool(version) as pool:
        pool.start_daemon()
        pool.start_condor()
        assert (job := pool.submit(WORK).finished()).opened == [job.minors]
        old = pool.pid_of("startd")
        pool.tool("condor_restart", "-fast", "-startd")
        until(lambda: not pool.is_alive(old), "the startd to stop")
        assert (job := pool.submit(WORK, "bob").finished()).opened == [job.minors]


def test_a_paused_job_goes_on_when_the_daemon_hangs_or_its_child_is_killed(pool):
    def paused_job():
        pool.sh(f"touch {OUR_LINES}")
        job = pool.submit(gpus=0)
        until(lambda: pool.sh("ls /run/gpufence").count("frozen-"), "the freeze")
        return job

    # Only a new cgroup is frozen, and HTCondor can reuse one that an earlier test has left.
    pool.sh("find /sys/fs/cgroup -depth -type d -path '*slot1_*@*' -delete")
    child = until(lambda: pool.run("pgrep", "-f", "node.pauser").stdout.split(), "the child")[0]
    until(lambda: "inotify wd" in pool.sh(f"cat /proc/{child}/fdinfo/* || true"), "its orders")
    with pool.stalled(pool.daemon.pid):
        assert paused_job().finished().opened == [set()]

    pool.drain()
    tool = pool.tool("sh", "-c", "command -v condor_status").strip()
    pool.write("/run/slow", "#!/bin/sh\ntouch /run/asked; exec sleep 25\n", 0o755)
    with pool.stalled(pool.daemon.pid):
        job = paused_job()
        pool.output("mount", "--bind", "/run/slow", tool)
    try:
        until(lambda: pool.exists("/run/asked"), "the daemon's question")
        pool.output("kill", "-KILL", child)
        assert job.finished().opened == [set()]
    finally:
        pool.output("umount", "--lazy", tool)
        pool.stop_daemon()
