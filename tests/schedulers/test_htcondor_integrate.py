"""`gpufence integrate htcondor`, and that its lines change nothing else about a job."""

import json
import re

from support.node import GPUFENCE, one_line, until
from support.pool import OUR_LINES, POOL, Pool

SITE = f"{POOL}/config.d/50-site"
CHAINED = "ENVIRONMENT_VALUE_FOR_UnAssignedDisk"
# Policies that would put a hold off for an hour.
PATIENT_SITE = """
    MaxJobRetirementTime = 3600
    WANT_SUSPEND = true
    SLOT_TYPE_1_PREEMPT = false
    STARTER_UPDATE_INTERVAL = 1
    POLLING_INTERVAL = 1
"""
UNRUNNABLE = {
    "#!/opt/conda/bin/python\n": "invalid interpreter (/opt/conda/bin/python)",
    "no first line\n": "Exec format error",
}


def integrate(pool, *options):
    return pool.gpufence("integrate", "htcondor", *options, env=pool.environment)


def write(pool, *options):
    """Returns whether anything changed. A check agrees beforehand, and afterwards passes."""
    would = integrate(pool, "--check", *options).returncode
    result = integrate(pool, "--write", "--json", *options)
    assert result.returncode == 0 and json.loads(result.stdout)["changed"] == would, result
    assert integrate(pool, "--check", *options).stdout.startswith("unchanged")
    return bool(would)


def value(pool, name):
    return pool.run("condor_config_val", name, env=pool.environment).stdout.strip()


def test_case_35_it_follows_the_sites_wrapper(version):
    with Pool(version, "USER_JOB_WRAPPER = /old") as pool:
        assert value(pool, "USER_JOB_WRAPPER") == "/old"
        assert write(pool) and not write(pool) and value(pool, CHAINED) == "/old"
        assert integrate(pool).stdout == pool.read(OUR_LINES)
        pool.write(SITE, "USER_JOB_WRAPPER = /new")
        assert "/new" in integrate(pool).stdout and "/old" not in integrate(pool).stdout
        assert write(pool) and value(pool, CHAINED) == "/new"
        pool.write(SITE, "")
        assert write(pool) and "/new" not in pool.read(OUR_LINES)

        later = f"{POOL}/config.d/zz-site"
        pool.write(later, "# caf\xe9\r\nUSER_JOB_WRAPPER = /later".encode("latin-1"), 0o640)
        assert f"--write --file {later}" in integrate(pool, "--write").stderr
        assert integrate(pool, "--check").returncode == 1
        assert write(pool, "--file", later) and not write(pool) and not pool.exists(OUR_LINES)
        assert value(pool, CHAINED) == "/later" and pool.sh(f"stat -c %a {later}") == "640\n"
        assert "does not read it" in integrate(pool, "--write", "--file", "/run/unread").stderr
        one_line(integrate(pool, "--write", "--check"), 2)


def test_lines_that_cannot_be_skipped_are_replaced_in_one_run(version):
    """As in a file from the first release."""
    with Pool(version, "USER_JOB_WRAPPER = /old") as pool:
        write(pool)
        pool.sh(f"sed -i '/^if /d; /^endif/d' {OUR_LINES}")
        pool.write(SITE, "USER_JOB_WRAPPER = /new")
        assert write(pool) and value(pool, CHAINED) == "/new"
        assert pool.read(OUR_LINES) == integrate(pool).stdout


def test_case_36_an_executable_that_cannot_be_run_is_held_with_its_cause(version):
    def attempts(**how):
        jobs = {why: pool.submit(files={"job.sh": text}, **how) for text, why in UNRUNNABLE.items()}
        for why, job in jobs.items():
            until(
                lambda j=job: re.search("Job (was held|terminated)", j.file("log")), "its end", 40
            )
            reason = pool.tool("condor_q", job.id, "-af", "HoldReason")
            assert why in reason and "Job terminated" not in job.file("log")
        return job

    with Pool(version, PATIENT_SITE) as pool:
        pool.start_condor()
        attempts()
        pool.await_idle()
        pool.integrate()
        pool.tool("condor_reconfig")
        pool.await_ad("GpufenceHoldsJobs", "true")
        attempts(gpus=0)  # with no daemon
        pool.start_daemon()
        job = attempts()

        pool.write(f"{job.directory}/job.sh", "#!/bin/sh\nsleep 4\n", 0o755)
        pool.tool("condor_release", job.id)
        assert job.finished().file("log").count("Job was held") == 1
        assert "Chirp" not in pool.tool("condor_q", "-af", "AutoClusterAttrs")


def test_case_39_a_quarantine_takes_one_gpu_where_root_may_not_reconfigure(version):
    with Pool(version, "STARTD.ALLOW_ADMINISTRATOR = nobody@elsewhere") as pool:
        pool.start_fenced().run("condor_reconfig", "-startd", env=pool.environment)
        until(lambda: "PERMISSION DENIED" in pool.read(f"{POOL}/log/StartLog"), "the refusal")
        pool.output(GPUFENCE, "quarantine", "0", "--reason", "test")
        pool.await_ad("OfflineGPUs", "GPU-a0223334")
        job = pool.submit(gpus=3).finished()
        assert job.opened == [job.minors] and pool.ad("GpufenceReady") == "true"


def test_the_sites_lines_inside_our_block_survive(version):
    theirs = 'RANK = (Owner == "a") + \\\n (Owner == "b")\nif true\nA = 1\nelse\nA = 2\nendif\n'
    theirs += "B @=end\n# x\n\ny\n@end\n"
    with Pool(version) as pool:
        write(pool)
        pool.write(OUR_LINES, pool.read(OUR_LINES).replace("endif\n", f"{theirs}endif\n"))
        before = [value(pool, name) for name in ("RANK", "A", "B")]
        assert write(pool) and pool.read(OUR_LINES).startswith(theirs)
        assert [value(pool, name) for name in ("RANK", "A", "B")] == before and all(before)


def test_settings_for_one_daemon_alone_are_followed(version):
    site = """
        if $(IsStarter)
            USER_JOB_WRAPPER = /sandbox
        endif
        STARTD.STARTD_CRON_JOBLIST = FOO
        STARTD.STARTD_ATTRS = Foo
    """
    with Pool(version, site) as pool:
        assert write(pool) and value(pool, CHAINED) == "/sandbox"
        assert value(pool, "STARTD.STARTD_CRON_JOBLIST") == "FOO GPUFENCE"
        assert value(pool, "STARTD.STARTD_ATTRS") == "Foo GpufenceHoldsJobs"
