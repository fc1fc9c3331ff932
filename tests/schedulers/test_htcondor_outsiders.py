"""Code that has no slot with a GPU opens none, even after it calls the wrapper itself."""

import pytest

from support.node import ALL, PROBE, WRAPPER, opened, until

# Once as it is, and once after asking for the GPU that the first job in the pool gets.
TRY = f"{PROBE}; env -i _CONDOR_AssignedGPUs=GPU-a0223334 {WRAPPER} /bin/true; {PROBE}"
REPORTER = f"#!/bin/sh\nPATH=/usr/bin:/bin\n({TRY}; echo end) >>@DIRECTORY@/report 2>&1\n"
IMPOSTOR = f"""
    cp /bin/sh condor_startd; cp /bin/sh condor_starter
    ./condor_startd -c './condor_starter -c "{TRY}" -f -a @SLOT@ localhost; true'
"""


def test_a_job_without_gpus(pool):
    unguarded, job = pool.without_then_with_guard(lambda: pool.submit(TRY, gpus=0).finished())
    assert (unguarded.opened, job.opened) == ([ALL, ALL], [set(), set()])
    assert job.value("visible") == "10000"


def test_a_user_outside_any_job_opens_none_and_root_opens_all(pool):
    def attempt():
        pool.submit("pause 1").paused()
        return opened(pool.sh(TRY.replace("/bin/true;", "/bin/true || true;"), user="alice"))

    assert pool.without_then_with_guard(attempt) == ([ALL, ALL], [set(), set()])
    assert pool.opens(user=None) == ALL


def test_a_process_that_only_calls_itself_condor_starter(pool):
    def attempt():
        victim = pool.submit("pause 1", "alice").paused()
        impostor = IMPOSTOR.replace("@SLOT@", pool.leases()[victim.id]["slot"])
        pool.sh("rm -rf /run/fake; install -d -o alice /run/fake")
        login = pool.run("sh", "-c", f"cd /run/fake; {impostor}", user="alice")
        pilot = pool.submit(impostor, "alice", gpus=0).finished()
        return opened(login.stdout) + pilot.opened

    assert pool.without_then_with_guard(attempt) == ([ALL] * 4, [set()] * 4)


def test_a_jobs_transfer_plugin(pool):
    extra = """
        should_transfer_files = YES
        transfer_plugins = probe=plugin
        transfer_input_files = probe://input
    """

    def attempt():
        job = pool.submit(extra=extra, files={"plugin": REPORTER})
        return job.await_text("report", "\nend").file("report")

    unguarded, report = pool.without_then_with_guard(attempt)
    assert (opened(unguarded)[:2], opened(report)[:2]) == ([ALL, ALL], [set(), set()])
    assert "did not make for the job" in report


# On 23.9.6 a tool daemon can make the starter freeze the root of its cgroup mount.
@pytest.mark.parametrize("version", ["25"], indirect=True)
def test_a_tool_daemon(pool):
    def attempt():
        job = pool.submit("pause 1", extra="tool_daemon_cmd = tool", files={"tool": REPORTER})
        return job.await_text("report", "\nend").file("report")

    unguarded, report = pool.without_then_with_guard(attempt)
    assert (opened(unguarded), opened(report)) == ([ALL, ALL], [set(), set()])
    assert "did not make for the job" in report


@pytest.mark.parametrize(("stream", "fd"), [("input", 0), ("output", 1), ("error", 2)])
def test_a_gpu_named_as_a_jobs_input_or_output(pool, stream, fd):
    def attempt():
        script = f"device=$(readlink /proc/$$/fd/{fd}); echo $device >@DIRECTORY@/report"
        job = pool.submit(script, gpus=0, extra=f"{stream} = /dev/nvidia1\nskip_filechecks = true")
        until(lambda: job.file("report") or "Job was held" in job.file("log"), "an outcome", 120)
        return job

    unguarded, job = pool.without_then_with_guard(attempt)
    assert unguarded.file("report") == "/dev/nvidia1\n"
    assert job.file("report") == "" and "Operation not permitted" in job.file("log")
