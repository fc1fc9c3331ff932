"""The ways in which sites set HTCondor up."""

import pytest

from support.node import ALL, PROBE, UUIDS, WRAPPER, opened, until
from support.pool import DISCOVERY, POOL, STATIC_SLOTS, Pool

MANUAL = "MACHINE_RESOURCE_INVENTORY_GPUs =\nMACHINE_RESOURCE_GPUs ="
# Each with the form of id that it must give.
SITES = {
    "native-hiding": ("STARTER_HIDE_GPU_DEVICES = true", "GPU-"),
    "static-slots": (STATIC_SLOTS, "GPU-"),
    "full-uuids": (f"{DISCOVERY} -properties -uuid", UUIDS[0][-20:]),
    "by-index": (f"{DISCOVERY} -properties -by-index", "CUDA"),
    "not-nested": (f"{DISCOVERY} -properties -by-index -not-nested", "CUDA"),
    "no-properties": (DISCOVERY, "GPU-"),
    "manual-list": (f"{MANUAL} CUDA3, CUDA2, CUDA1, CUDA0", "CUDA"),
    "renamed-slots": ("SLOT_TYPE_1_NAME_PREFIX = gpu\nSTARTER_LOG_NAME_APPEND = JobId", "GPU-"),
}


@pytest.mark.parametrize("site", SITES)
def test_two_jobs_open_exactly_their_own(version, site):
    configuration, id_form = SITES[site]
    with Pool(version, configuration) as pool:
        assert pool.opens() == ALL
        pool.start_fenced()
        jobs = [pool.submit("probe; pause 1", user, gpus=2) for user in ("alice", "bob")]
        for job in jobs:
            assert job.paused().opened == [job.minors]
            assert id_form in job.value("assigned") and job.value("visible") == "0,1"
        assert jobs[0].minors | jobs[1].minors == ALL


# 23.9.6 drops repeated ids, and offers each GPU once.
@pytest.mark.parametrize("version", ["25"], indirect=True)
@pytest.mark.parametrize(
    "configuration",
    [f"{DISCOVERY} -properties -repeat 4 -packed", f"{MANUAL} CUDA0, CUDA0, CUDA0, CUDA0"],
    ids=["repeat", "manual"],
)
def test_a_gpu_that_the_site_repeats_is_shared(version, configuration):
    with Pool(version, configuration) as pool:
        pool.start_fenced()
        twice = pool.submit("pause 1; probe", "alice", gpus=2).paused()
        once = pool.submit(user="bob").finished()
        assert once.opened == twice.resume().finished().opened == [{2}]
        assert twice.value("visible") == "0"


def test_a_sites_wrapper_is_chained_and_no_job_can_skip_it(version):
    with Pool(version, "USER_JOB_WRAPPER = /run/site-wrapper") as pool:
        site = f'#!/bin/sh\necho "site=$CUDA_VISIBLE_DEVICES"; {PROBE}; exec "$@"\n'
        pool.write("/run/site-wrapper", site, 0o755)
        warnings = pool.gpufence("integrate", "htcondor", env=pool.environment).stderr
        assert f"{POOL}/config.d/50-site sets USER_JOB_WRAPPER" in warnings
        pool.start_fenced()
        first = pool.read(f"{POOL}/config.d/99-gpufence")
        assert f"USER_JOB_WRAPPER = {WRAPPER}\n" in first
        pool.integrate()
        assert pool.read(f"{POOL}/config.d/99-gpufence") == first

        skipping = 'environment = "GPUFENCE_SITE_WRAPPER=/usr/bin/env"'
        job = pool.submit("env", extra=skipping).finished()
        assert job.value("site") == "0" and job.opened == [job.minors]
        assert "GPUFENCE" not in job.file("out") and "AssignedDisk" not in job.file("out")
        pool.stop_daemon()
        assert pool.submit(gpus=0, extra=skipping).finished().value("site") == "10000"


def test_gpu_discovery_and_monitoring_keep_their_access(version):
    configuration = """
        MACHINE_RESOURCE_INVENTORY_GPUs = /run/discovery
        use feature : Monitor(GPUs, Periodic, 1, /run/monitor, SUM:GPUs)
    """
    with Pool(version, configuration) as pool:
        real = "/run/htcondor/usr/libexec/condor/condor_gpu_discovery -simulate:2,4 -properties"
        pool.write(
            "/run/discovery", f"#!/bin/sh\n{PROBE} >>/dev/shm/discovery\nexec {real}\n", 0o755
        )
        pool.write("/run/monitor", f"#!/bin/sh\n{PROBE} >>/dev/shm/monitor\n", 0o755)
        job = pool.start_fenced().submit("probe; pause 1").paused()
        assert job.opened == [job.minors]
        assert opened(pool.read("/dev/shm/discovery"))[0] == ALL
        pool.sh("rm -f /dev/shm/monitor")
        seen = until(lambda: opened(pool.run("cat", "/dev/shm/monitor").stdout), "the monitor")
        assert seen[0] == ALL


def test_a_node_without_gpus_or_driver_takes_the_same_configuration(version):
    with Pool(version, "MACHINE_RESOURCE_INVENTORY_GPUs =\nuse feature : GPUs", gpus=0) as pool:
        pool.sh(
            "grep -v nvidia /proc/devices >/run/devices; mount --bind /run/devices /proc/devices"
        )
        pool.sh("umount /dev/nvidia*; rm /dev/nvidia*")
        assert pool.start_fenced().submit("echo ran=yes", gpus=0).finished().value("ran") == "yes"


def test_a_configuration_that_only_the_startd_knows_of(version):
    with Pool(version) as pool:
        pool.integrate()
        pool.start_daemon()
        pool.sh(f"mv /etc/condor/condor_config {POOL}/elsewhere")
        pool.environment["CONDOR_CONFIG"] = f"{POOL}/elsewhere"
        pool.start_condor()
        job = pool.submit().finished()
        assert job.opened == [job.minors]


# On 23.9.6 these jobs fail to start, with or without a wrapper.
@pytest.mark.parametrize("version", ["25"], indirect=True)
def test_jobs_in_pid_namespaces(version):
    with Pool(version, "USE_PID_NAMESPACES = true") as pool:
        job = pool.start_fenced().submit("probe").finished()
        assert job.opened == [job.minors] and int(job.value("pid")) <= 2
