"""What the startd is told, and that no refused job comes straight back."""

import pytest

from support.faults import WITHOUT_BPF, Unkillable
from support.node import ALL, GPUFENCE, MINORS, UUIDS, one_line, until
from support.pool import DISCOVERY, POOL, STATIC_SLOTS, Pool


def pass_some_negotiations(pool):
    """An idle job that could match would have done so by the time these have run."""
    for _ in range(2):
        pool.submit(user="bob", gpus=0).finished()
        pool.await_idle()


def test_case_10_without_bpf_no_gpu_job_starts_and_the_ad_names_the_cause(version):
    with Pool(version) as pool:
        pool.integrate()
        one_line(pool.run(*WITHOUT_BPF, GPUFENCE, "daemon"))
        pool.start_condor()
        pool.await_ad("GpufenceReady", "false")
        assert "bpf(2) cannot" in pool.ad("GpufenceProblem")
        with_gpu = pool.submit()
        assert pool.submit(gpus=0).finished().opened == [ALL]  # there is no guard
        pass_some_negotiations(pool)
        assert with_gpu.starts == 0

        pool.start_daemon()
        assert with_gpu.finished().opened == [with_gpu.minors] and with_gpu.starts == 1
        assert (pool.ad("GpufenceMode"), pool.ad("GpufenceProblem")) == ("enforce", "")

        pool.stop_daemon()
        pool.await_ad("GpufenceReady", "false")
        pool.output(GPUFENCE, "disarm")
        assert pool.submit().finished().opened == [ALL]
        assert pool.ad("GpufenceMode") == "disarmed"


@pytest.mark.parametrize("name", ["START", "SLOT_TYPE_1_START"])
def test_the_sites_own_start_and_offline_list_stay(version, name):
    site = f"""
        {name} = Owner == "nobody" || Owner == "bob"
        OFFLINE_MACHINE_RESOURCE_GPUs = GPU-d3223334
    """
    with Pool(version, site) as pool:
        pool.start_fenced().stop_daemon()
        pool.await_ad("GpufenceReady", "false")
        unwanted, wanted = pool.submit(user="alice"), pool.submit(user="bob")
        pass_some_negotiations(pool)
        assert wanted.starts == 0
        pool.start_daemon()
        pool.output(GPUFENCE, "quarantine", "0", "--reason", "test")
        pool.await_ad("OfflineGPUs", "GPU-a0223334,GPU-d3223334")
        wanted.finished()
        assert unwanted.starts == 0


def test_an_unkillable_holder_takes_its_own_gpu_offline_and_no_other(version):
    with Pool(version) as pool:
        pool.configure("[handover]\nkill_seconds = 0.5")
        first = pool.start_fenced().submit("pause 1", gpus=2).paused()
        [cgroup] = pool.leases()[first.id]["cgroups"]
        holder = Unkillable(pool, cgroup, "/dev/nvidia2")
        first.resume().finished()
        pool.await_ad("OfflineGPUs", "GPU-a0223334")
        pool.await_ad("GpufenceQuarantinedGPUs", "GPU-a0223334")
        assert f"pid {holder.process.pid} (stat) of job {first.id}" in pool.ad(
            "GpufenceQuarantineReasons"
        )
        pool.await_idle()

        successor = pool.submit("probe; grep 0:: /proc/self/cgroup; pause 1; probe", "bob", gpus=3)
        assert cgroup in successor.paused().file("out")
        wants_it = pool.submit()
        holder.let_go()
        assert wants_it.finished().opened == [{2}] and wants_it.starts == 1
        assert successor.resume().finished().opened == [ALL - {2}] * 2 and successor.starts == 1
        pool.await_ad("GpufenceQuarantinedGPUs", "")


def test_a_gpu_that_was_quarantined_when_the_startd_started_comes_back(version):
    # In CUDA's order, which here is not PCI order.
    with Pool(version, f"{DISCOVERY} -properties -by-index") as pool:
        pool.sh("cd /proc/driver/nvidia/gpus; mv 0000:40:00.0 0000:50:00.0")
        pool.start_fenced().output(GPUFENCE, "quarantine", UUIDS[0], "--reason", 'fan "2" $$(x)\\')
        pool.await_ad("OfflineGPUs", "CUDA0")
        first_startd = pool.pid_of("startd")
        pool.tool("condor_restart", "-startd")
        until(lambda: not pool.is_alive(first_startd), "the startd to stop")
        three = pool.submit(gpus=3).finished()
        assert three.opened == [ALL - {2}] and three.starts == 1
        assert pool.ad("GpufenceQuarantineReasons") == "GPU-a0223334: fan ?2? ??(x)?"

        pool.stop_daemon()
        pool.start_daemon()
        pool.output(GPUFENCE, "quarantine", UUIDS[1], "--reason", "too")
        pool.await_ad("OfflineGPUs", "CUDA0,CUDA1")
        for uuid in UUIDS[:2]:
            pool.output(GPUFENCE, "resume", uuid)
        assert pool.submit(gpus=4).finished().opened == [ALL]


def test_a_static_slot_runs_jobs_on_the_gpu_that_it_has_left(version):
    with Pool(version, STATIC_SLOTS) as pool:
        pool.start_fenced().output(GPUFENCE, "quarantine", "0", "--reason", "test")
        pool.await_ad("GpufenceOfflineGPUs", "GPU-a0223334")
        job = pool.submit(extra="requirements = SlotID == 1").finished()
        assert job.opened == [{MINORS[1]}] and job.value("visible") == "0" and job.starts == 1


def test_a_job_that_is_given_an_admins_gpu_is_refused_once_and_runs_on_another(pool):
    holder = pool.hold("/dev/nvidia2", cgroup=pool.grant("admin", "0,1,2"))
    job = pool.submit().finished()
    assert "job admin (root) still owns it" in job.file("log") and job.starts == 2
    assert job.opened == [{MINORS[3]}] and holder.running
    pool.output(GPUFENCE, "release", "admin")
    assert pool.submit(gpus=4).finished().opened == [ALL]


@pytest.mark.parametrize("daemon", ["running", "dead"])
def test_disarm_puts_every_gpu_back(pool, daemon):
    pool.output(GPUFENCE, "quarantine", "1", "--reason", "test")
    pool.await_ad("GpufenceOfflineGPUs", "GPU-b1223334")
    if daemon == "dead":
        pool.stop_daemon()
    pool.output(GPUFENCE, "disarm")
    assert pool.submit(gpus=4).finished().opened == [ALL]
    if daemon == "running":
        pool.stop_daemon()
    pool.sh("rm /var/lib/gpufence/quarantines.json")


def test_gpus_that_the_driver_does_not_list_go_offline_until_it_does(version):
    with Pool(version) as pool:
        pool.sh("mv /proc/driver/nvidia /proc/driver/later")
        job = pool.start_fenced().submit().refused("unknown GPU 'a0223334")
        pass_some_negotiations(pool)
        assert job.starts == 1
        pool.sh("mv /proc/driver/later /proc/driver/nvidia")
        assert job.finished().opened == [job.minors]


def test_a_job_with_no_cgroup_of_its_own_is_refused_and_its_user_kept_away(version):
    with Pool(version, "BASE_CGROUP =") as pool:
        job = pool.start_fenced().submit().refused("BASE_CGROUP")
        pass_some_negotiations(pool)
        assert job.starts == 1 and pool.ad("GpufencePausedUsers") == "alice@test"
        assert pool.leases() == {} and pool.master.running


@pytest.mark.parametrize("version", ["25"], indirect=True)
def test_a_startd_that_will_not_take_a_gpu_offline_gets_no_gpu_job(version):
    with Pool(version) as pool:
        pool.integrate()
        pool.write(f"{POOL}/config.d/99-later", "OFFLINE_MACHINE_RESOURCE_GPUs =")
        pool.start_fenced().output(GPUFENCE, "quarantine", "0", "--reason", "test")
        pool.await_ad("GpufenceReady", "false")
        assert "no later line may set" in pool.ad("GpufenceProblem")
        pool.output(GPUFENCE, "resume", "0")
        assert pool.submit().finished().starts == 1
