"""`verify`, `doctor`, the log and a change of mode, beside a real pool."""

from support.node import ALL, GPUFENCE, WRAPPER, opened, until
from support.pool import CHECKPOINTING, DISCOVERY, HOLD_A_GPU, POOL, Pool

HIDING = "STARTER_HIDE_GPU_DEVICES = true\n"
# Each with the finding that it brings on.
TRAPS = [
    ("USER_JOB_WRAPPER = /bin/env", "no-wrapper"),
    ("STARTER.USER_JOB_WRAPPER = /bin/env", "no-wrapper"),
    ("USER_JOB_WRAPPER = /run/closed/gpufence-htcondor-wrapper", "unreachable-hook"),
    ("USER_JOB_WRAPPER = /gone/gpufence-htcondor-wrapper", "unreachable-hook"),
    ("MOUNT_UNDER_SCRATCH = /tmp,/run/hooks", "unreachable-hook"),
    ("STARTD_CRON_JOBLIST = OTHER", "no-cron-job"),
    ("START = true", "no-start-clause"),
    ("SLOT_TYPE_1_START = true", "no-start-clause"),
    ("PREEMPT = false", "no-hold-clause"),
    ("BASE_CGROUP =", "no-job-cgroups"),
    ("MACHINE_RESOURCE_GPUs = 4", "no-gpu-ids"),
    (f"{HIDING}MACHINE_RESOURCE_GPUs = CUDA0, CUDA1", "native-hiding"),
    (f"{HIDING}{DISCOVERY}", "native-hiding"),
    (f"{HIDING}{DISCOVERY} -properties -not-nested", "native-hiding"),
]
TRAPS_OF_23 = [
    ("SITE_HOOK_PREPARE_JOB = /bin/true", "no-job-cgroups"),
    ("SITE_HOOK_JOB_EXIT = /bin/true", "exit-hook"),
    ("USE_PID_NAMESPACES = true", "scheduler-bug"),
]


def doctor(pool, **options):
    return pool.check("doctor", env=pool.environment, **options)


def row_of(report, job):
    [row] = [each for each in report["jobs"] if each["job"] == job.id]
    return row


def minors(row, field):
    return {int(each["device"][-1]) for each in row["gpus"] if each[field]}


def test_a_sound_pool_gives_no_finding_and_a_log_by_name(pool):
    job = pool.submit(f"{HOLD_A_GPU}; pause 1", gpus=2).paused()
    plain = pool.submit("pause 1", user="bob", gpus=0).paused()
    report = pool.check("verify", code=0)
    row = row_of(report, job)
    assert {frozenset(minors(row, each)) for each in ("scheduler", "leased", "can_open")} == {
        frozenset(job.minors)
    }
    assert len(minors(row, "holders")) == 1 and row_of(report, plain)["can_open"] == []
    assert (
        pool.check("verify", "--job", job.id, code=0, user="alice")["can_open"] == row["can_open"]
    )
    pool.check("doctor", code=0)  # with HTCondor on no PATH
    [lease] = [each for each in pool.log("--job", job.id) if each["event"] == "lease"]
    assert lease["user"] == "alice" and lease["slot"].startswith("slot1_")


def test_doctor_names_each_trap_and_its_line_mends_it(version):
    with Pool(version) as pool:
        assert doctor(pool)["kinds"] == ["no-wrapper"]
        pool.integrate()
        assert doctor(pool)["kinds"] == ["no-daemon"]
        pool.start_daemon()
        pool.sh(f"mkdir -m 700 /run/closed; cp {WRAPPER} /run/closed")
        for lines, kind in TRAPS + TRAPS_OF_23 * (version == "23"):
            pool.write(f"{POOL}/config.d/zz", f"{lines}\n")
            [finding] = doctor(pool)["findings"]
            assert finding["kind"] == kind, lines
            if " =" in finding["fix"]:
                pool.write(f"{POOL}/config.d/zz", f"{lines}\n{finding['fix'].partition('#')[0]}\n")
                doctor(pool, code=0)

        pool.write(f"{POOL}/config.d/zz", f"{HIDING}SLOT1_USER = bob\n")
        pool.configure('exempt_users = ["root", "bob"]\nexempt_cgroups = ["/htcondor/x"]')
        user, cgroup = (each["message"] for each in doctor(pool)["findings"])
        assert "SLOT1_USER" in user and "belongs to the scheduler" in cgroup


def test_native_isolation_is_audited_with_no_guard_and_no_daemon(version):
    with Pool(version) as pool:
        pool.start_condor()
        thief = pool.submit("exec 8<>/dev/nvidia0 9<>/dev/nvidia1; pause 1", gpus=0).paused()
        job = pool.submit("pause 1", user="bob").paused()
        report = pool.check("verify", code=1)
        assert set(report["kinds"]) == {"no-guard", "open-without-lease", "holder-without-lease"}
        row = row_of(report, job)
        assert (minors(row, "scheduler"), minors(row, "can_open")) == (job.minors, ALL)
        assert f"of job {thief.id} (alice)" in report["found"]["holder-without-lease"]["message"]
        assert not pool.exists("/run/gpufence") and not pool.exists("/sys/fs/bpf/gpufence")

        pool.sh("rm -r /proc/driver/nvidia/gpus/0000:43:00.0")
        assert "GPU-d3223334" in doctor(pool)["found"]["unknown-gpu"]["message"]


def test_a_rollout_from_audit_to_enforce_disturbs_no_job(version):
    with Pool(version) as pool:
        pool.configure('mode = "audit"')
        pool.start_fenced()
        watched = pool.submit("pause 1; probe").paused()
        pool.stop_daemon()
        unseen = pool.submit("pause 1; probe", user="bob").paused()
        pool.start_daemon()
        plain = pool.submit("pause 1; probe", gpus=0).paused()
        pool.reload("")
        fenced = pool.submit("probe; pause 1", gpus=2).paused()
        assert set(pool.leases()) == {watched.id, unseen.id, fenced.id}
        assert fenced.opened == [fenced.minors] and fenced.value("visible") == "0,1"
        pool.check("verify", code=0)
        ends = [job.resume().finished().opened for job in (watched, unseen, plain)]
        assert ends == [[ALL], [ALL], [set()]]
        assert "Killed" not in pool.output(GPUFENCE, "log", "--summary")


def test_case_57_and_off_need_no_daemon_and_no_switch_loses_a_job(version):
    with Pool(version) as pool:
        pool.configure('mode = "off"')
        pool.integrate()
        pool.start_condor()
        first = pool.submit("probe; pause 1; probe").paused()
        assert (pool.ad("GpufenceMode"), pool.ad("GpufenceProblem")) == ("off", "")
        pool.configure('mode = "audit"')
        second = pool.submit("probe; pause 1; probe", "bob").paused()

        pool.configure("")
        pool.start_daemon()
        fenced = pool.submit("probe; pause 1; probe").paused()
        pool.reload('mode = "off"')
        assert pool.submit(user="bob").finished().opened == [ALL]
        assert fenced.resume().finished().opened == [fenced.minors] * 2
        pool.await_ad("GpufenceMode", "off")
        until(lambda: not pool.status()["armed"], "the guard to go")
        last = pool.submit("probe; pause 1; probe").paused()
        assert last.id not in pool.leases()

        pool.reload("")
        for job in (first, second, last):
            assert job.resume().finished().opened == [ALL] * 2 and job.starts == 1
        assert not [each for each in pool.log() if each["event"] in ("refusal", "missed", "kill")]


def test_jobs_that_passed_their_hook_keep_the_hosts_numbers_and_their_gpus():
    def switch_with_no_daemon(text):
        pool.stop_daemon()
        pool.configure(text)
        pool.output(GPUFENCE, "reload")

    with Pool("25", f"{DISCOVERY} -by-index") as pool:
        pool.start_fenced()
        script = """
            cd @DIRECTORY@
            [ -e go-1 ] || { pause 1; exit 85; }
            probe >>probes; until [ -e go-2 ]; do sleep 0.1; done; probe >>probes
        """
        job = pool.submit(script, extra=f"{CHECKPOINTING}\nstream_output = true").paused()
        switch_with_no_daemon('mode = "audit"')
        job.resume().await_text("probes", "opened")
        pool.configure("")
        pool.start_daemon()
        assert opened(job.resume(2).finished().file("probes")) == [ALL, ALL]

        # A reboot into audit mode, and then a start in enforce mode that fails.
        pool.stop_daemon()
        pool.sh(
            "rm -r /run/gpufence /sys/fs/bpf/gpufence; echo { >/var/lib/gpufence/quarantines.json"
        )
        pool.configure('mode = "audit"')
        job = pool.submit("pause 1; probe; pause 2; probe").paused()
        pool.configure("")
        for _ in range(2):
            assert pool.gpufence("daemon").returncode == 1 and pool.opens() == set()
        job.resume().paused(2)
        pool.sh("rm /var/lib/gpufence/quarantines.json")
        pool.start_daemon()
        assert not until(lambda: pool.leases().get(job.id), "its adoption")["enforced"]
        assert job.resume(2).finished().opened == [ALL, ALL]
