"""Docker universe jobs, on a real engine with the cgroupfs driver. Each is given every GPU."""

import contextlib

import pytest

from support.docker import CLIENT, EVERY_GPU, IMAGE, IN_DOCKER, ON_HTCONDOR, Docker
from support.faults import Unkillable
from support.node import ALL, GPUFENCE, HOOKS, PROBE, opened, until
from support.pool import DISCOVERY, HOLD_A_GPU, POOL, Pool

# So that HTCondor's own variable and devices go by host indices, which are wrong inside the fence.
SITE = f"""
    {ON_HTCONDOR}
    {DISCOVERY} -by-index
    ALLOW_PSLOT_PREEMPTION = true
    RANK = TARGET.Importance ?: 0
    MachineMaxVacateTime = TARGET.Patience ?: 2
"""
# So that the daemon sees a refusal's container, which it must not take for a job with no hook.
SLOW_REFUSAL = f"""
    for word; do
        case $word in --entrypoint=/.gpufence*) word=--entrypoint={HOOKS}/linger ;; esac
        shift; set -- "$@" "$word"
    done
"""


@contextlib.contextmanager
def docker_pool(version, site=SITE, settings=None):
    with Pool(version, site) as pool:
        pool.docker = Docker(pool, settings)
        yield pool


@pytest.fixture(scope="module")
def shared_pool(version):
    with docker_pool(version) as pool:
        pool.environment["SITES_CLIENT"] = "/run/site/other"
        yield pool.start_fenced()


def submit(pool, script="probe", user="alice", gpus=1, extra=""):
    return pool.submit(script, user, gpus, f"{IN_DOCKER}\n{extra}")


def our_cgroups(pool):
    return pool.output("find", "/sys/fs/cgroup", "-name", "gpufence_*").split()


def test_case_63_two_users_containers_each_open_exactly_their_gpus(pool):
    def attempt():
        first = submit(pool, "probe; pause 1", gpus=2).paused()
        in_container = f"universe = container\ncontainer_image = docker://{IMAGE}"
        words = "--cgroup-parent=/x -e CUDA_VISIBLE_DEVICES=7"
        second = pool.submit(
            'probe; echo "words=$*"; pause 1', "bob", extra=f"{in_container}\narguments = {words}"
        )
        assert second.paused().value("words") == words and len(pool.docker.running()) == 2
        return first, second

    unguarded, (first, second) = pool.without_then_with_guard(attempt)
    assert [job.opened for job in unguarded] == [[ALL], [ALL]]
    assert [job.opened for job in (first, second)] == [[first.minors], [second.minors]]
    assert [job.value("visible") for job in (first, second)] == ["0,1", "0"]
    assert [pool.leases()[job.id]["user"] for job in (first, second)] == ["alice", "bob"]
    given = pool.docker(
        "inspect", "--format={{.HostConfig.Devices}}", pool.docker.container_of(second)
    )
    assert all(f"/dev/nvidia{minor} " in given for minor in second.minors)

    report = pool.check("verify", "--job", second.id, code=0)
    assert report["can_open"] == [f"/dev/nvidia{minor}" for minor in second.minors]
    assert (report["checked_by"], report["user"]) == ("probe", "bob")
    assert pool.check("verify", code=0) and "docker-universe" not in pool.check("doctor")["found"]
    assert pool.status()["warnings"] == []
    first.resume().finished(), second.resume().finished()
    until(lambda: not our_cgroups(pool), "the jobs' cgroups to go")


def test_a_session_into_the_container_has_the_jobs_gpus_and_numbers(pool):
    submit(pool, "pause 1", "bob", gpus=2).paused()
    job = submit(pool, "pause 1").paused()
    show = f"{PROBE}; echo visible=$CUDA_VISIBLE_DEVICES; sleep 600\n"
    command = ("condor_ssh_to_job", "-auto-retry", job.id)
    with pool.stalled(pool.cron_job):
        pool.stop_daemon()
        session = pool.start(*command, user="alice", env=pool.environment, stdin=show)
        output = session.await_output("visible=").stdout
        pool.start_daemon()
    assert opened(output) == [job.minors] and "visible=0\n" in output
    assert pool.check("verify", "--job", job.id, code=0)["can_open"] and job.starts == 1


def test_a_preempted_container_is_gone_before_the_newcomer_starts(pool):
    def attempt():
        victim = submit(pool, "exec 9<>/dev/nvidia2; flock 9; pause 1", gpus=4).paused()
        with pool.stalled(pool.docker.starter_of(victim.never_again())):
            script = "flock -n 9 9<>/dev/nvidia2; echo lock=$?"
            newcomer = submit(pool, script, "bob", 4, "+Importance = 1").finished()
        victim.await_text("log", "Job was evicted")
        return newcomer.value("lock"), newcomer.starts

    assert pool.without_then_with_guard(attempt) == (("1", 1), ("0", 1))


def test_a_killed_starters_container_is_torn_down(pool):
    job = submit(pool, f"{HOLD_A_GPU}; pause 1").paused().never_again()
    # The startd would remove the container itself, if it could.
    with pool.stalled(pool.pid_of("startd")):
        pool.output("kill", "-KILL", pool.docker.starter_of(job))
        until(lambda: not pool.docker.running(), "the container's end")
        until(lambda: pool.states() == ["free"] * 4 and not our_cgroups(pool), "the teardown")
    assert [each for each in pool.log("--job", job.id) if each["event"] == "kill"]


def test_a_refused_job_goes_back_to_the_queue_and_one_without_gpus_needs_no_daemon(pool):
    with pool.stalled(pool.cron_job):  # or START would keep the job away
        pool.stop_daemon()
        assert submit(pool, gpus=0).finished().opened == [set()]
        job = submit(pool).refused("the daemon does not answer")
    assert "Job was held" not in job.file("log")
    pool.start_daemon()
    assert job.finished().opened == [job.minors]


def test_a_restart_from_a_checkpoint_and_a_lost_ledger_keep_the_lease(pool):
    script = """
        [ -e restarted ] || { touch restarted; exit 85; }
        cd @DIRECTORY@; probe >>probes; pause 2; probe >>probes
    """
    job = submit(pool, script, extra="checkpoint_exit_code = 85\nshould_transfer_files = YES")
    job.await_text("probes", "opened")
    before = pool.leases()[job.id]
    pool.stop_daemon()
    pool.sh("rm /run/gpufence/ledger.json")
    pool.start_daemon()
    after = until(lambda: pool.leases().get(job.id), "the job's lease")
    assert after | {"since": None} == before | {"since": None}
    job.resume(2).finished()
    assert opened(job.file("probes")) == [job.minors] * 2


@pytest.mark.parametrize("edit", ["if half written", "DOCKER ="])
def test_a_running_job_outlives_an_edit_of_the_configuration(pool, edit):
    job = submit(pool, "pause 1").paused()
    pool.write(f"{POOL}/config.d/60-edit", f"{edit}\n")
    try:
        assert job.resume().finished().starts == 1
    finally:
        pool.sh(f"rm {POOL}/config.d/60-edit")


def test_jobs_that_follow_each_other_share_a_reading_until_the_next_edit(pool):
    def calls_of_a_job():
        pool.write("/run/site/calls", "", 0o666)
        assert (job := submit(pool).finished()).opened == [job.minors]
        return [line.split()[0] for line in pool.read("/run/site/calls").splitlines()]

    pool.sh(f"touch {POOL}/config.d/50-site")
    assert "info" in calls_of_a_job() and "info" not in calls_of_a_job()
    pool.write(
        "/run/site/other", f'#!/bin/sh\necho other >>/run/site/calls; exec {CLIENT} "$@"', 0o755
    )
    pool.write(f"{POOL}/config.d/60-edit", "DOCKER = $ENV(SITES_CLIENT:/bin/false)\n")
    try:
        for calls in (calls_of_a_job(), calls_of_a_job()):  # the daemon reads another value
            assert calls[calls.index("create") - 1] == "other"
    finally:
        pool.sh(f"rm {POOL}/config.d/60-edit")


def test_a_job_that_is_vacated_while_it_waits_does_not_start(pool):
    holder = Unkillable(pool, pool.grant("slow", "0,1,2,3"), "/dev/nvidia2")
    pool.start(GPUFENCE, "release", "slow")
    pool.write(f"{HOOKS}/linger", "#!/bin/sh\nsleep 4; exec /.gpufence-htcondor-docker\n", 0o755)
    pool.write("/run/site/before", SLOW_REFUSAL)
    try:
        job = submit(pool, extra="+Patience = 600")
        pool.await_waiter(job.id)
        pool.tool("condor_vacate_job", job.never_again().id)
        until(pool.docker.running, "the refusal's container")
    finally:
        holder.let_go()
        pool.sh("rm /run/site/before")
    job.await_text("log", "Job was evicted")
    assert "evicted while it waited" in job.file("err") and "assigned=" not in job.file("out")
    assert "Job was held" not in job.file("log") and pool.status()["warnings"] == []


@contextlib.contextmanager
def slow_create(pool):
    pool.write(
        "/run/site/before", 'while [ "$1" = create ] && [ -e /run/slow ]; do sleep 0.1; done'
    )
    pool.write("/run/slow", "")
    pool.write("/run/site/calls", "", 0o666)
    try:
        yield lambda: until(
            lambda: "\ncreate " in "\n" + pool.read("/run/site/calls"), "docker create"
        )
    finally:
        pool.sh("rm /run/slow /run/site/before")


def test_a_ledger_that_is_lost_during_create_keeps_the_job_fenced(pool):
    with slow_create(pool) as await_create:
        job = submit(pool, "probe; pause 1; probe")
        await_create()
        pool.stop_daemon()
        pool.sh("rm /run/gpufence/ledger.json")
        pool.start_daemon()
        assert until(lambda: pool.leases().get(job.id), "its lease")["enforced"]
    job.paused()
    assert pool.check("verify", "--job", job.id, code=0) and pool.status()["warnings"] == []
    assert job.resume().finished().opened == [job.minors] * 2


def test_a_users_job_without_gpus_is_no_helper_of_their_other_job(pool):
    job = submit(pool, "pause 1").paused()
    for other in (submit(pool, "probe; pause 1", gpus=0), pool.submit("probe; pause 1", gpus=0)):
        assert other.paused().opened == [set()]
    assert "denied-outside-job" not in pool.check("verify", "--job", job.id, code=0)["found"]


def test_an_engine_that_names_no_driver_makes_no_black_hole():
    with docker_pool("25") as pool:
        pool.start_fenced()
        assert submit(pool).finished().opened != [set()]
        pool.write("/run/site/before", '[ "$1" != info ] || exit 1')
        pool.sh("touch /run/docker.pid")  # as after a restart of the engine
        assert (job := submit(pool).finished()).opened == [job.minors]
        pool.stop_daemon()
        pool.start_daemon()
        pool.sh("touch /run/docker.pid")
        submit(pool).refused("names no cgroup driver")
        pool.await_ad("GpufencePausedUsers", "alice@test")


def test_a_rollout_leaves_running_containers_alone(version):
    with docker_pool(version) as pool:
        pool.start_condor()
        early = submit(pool, f"{HOLD_A_GPU}; pause 1; probe").paused()
        row = pool.check("verify", "--job", early.id)
        assert row["user"] == "alice" and "/docker/" in row["cgroup"] and len(row["can_open"]) == 4
        assert "integrate" in pool.check("doctor")["found"]["docker-universe"]["fix"]

        with slow_create(pool) as await_create:
            creating = submit(pool, "probe", "bob")
            await_create()
            pool.configure('mode = "audit"')
            pool.start_daemon()
            pool.integrate()
            pool.tool("condor_reconfig")
            pool.reload("")
        assert (creating.finished().opened, creating.starts) == ([ALL], 1)
        pool.reload('mode = "audit"')
        audited = submit(pool, "pause 1; probe", "bob").paused()
        pool.reload("")
        fenced = submit(pool, "probe; pause 1").paused()
        leases = pool.leases()
        assert [
            (leases[job.id]["user"], leases[job.id]["enforced"]) for job in (early, audited, fenced)
        ] == ([("alice", False), ("bob", False), ("alice", True)])
        assert audited.value("visible") == audited.value("assigned")
        assert [job.resume().finished().opened for job in (early, audited, fenced)] == (
            [[ALL], [ALL], [fenced.minors]]
        )
        assert not [each for each in pool.log() if each["event"] in ("quarantine", "refusal")]


def test_a_sites_cgroup_parent_stays_above_the_job_and_its_exemption_is_not_needed():
    volumes = " ".join(EVERY_GPU)
    extra = f"DOCKER_EXTRA_ARGUMENTS = \"{volumes} --cgroup-parent '/site/jobs' --read-only\""
    with docker_pool("25", f"{ON_HTCONDOR}\n{extra}", {"cgroup-parent": "/unused"}) as pool:
        pool.configure(f'exempt_cgroups = ["{pool.cgroup("/site/jobs")}"]')
        pool.start_fenced()
        job = submit(pool, "probe; pause 1").paused()
        assert job.opened == [job.minors]
        assert pool.leases()[job.id]["cgroups"][0].startswith("/site/jobs/gpufence_slot1_1_PID")
        assert "create --cgroup-parent=/site/jobs/gpufence_" in pool.read("/run/site/calls")
        fix = pool.check("doctor")["found"]["escapable-exemption"]["fix"]
        assert fix.startswith("exempt_cgroups = []")

        # As the manual of the first release has it, the job is exempt. Its GPU is still its own.
        pool.write(f"{POOL}/config.d/zz", f"DOCKER = {CLIENT}\n")
        exempt = submit(pool, "probe; pause 1", "bob").paused()
        lease = until(lambda: pool.leases().get(exempt.id), "the exempt job's lease")
        assert exempt.opened == [ALL] and not lease["enforced"]
        until(lambda: f"DOCKER is {CLIENT}" in str(pool.status()["warnings"]), "a warning")
        assert exempt.resume().finished().starts == 1

        # With no exemption, it is leased late, and so must begin again.
        pool.reload(fix)
        late = submit(pool, "probe; pause 1", "bob").paused()
        assert late.opened == [set()]
        late.await_text("log", "Job was evicted")
