"""HTCondor's own hiding gives up on any job with a MIG instance."""

import re

import pytest

from gpufence.sim import machines
from support.hardware import capabilities
from support.node import GPUFENCE, PROBE
from support.pool import DISCOVERY, Pool

[GPU] = machines.mig(1).nvidia
EVERYTHING = "probe /dev/nvidia[0-9]; probe /dev/nvidia-caps/*"


@pytest.mark.parametrize(("form", "simulated"), [("MIG-a0", 6), ("MIG-GPU-", 5)])
def test_each_job_is_confined_to_its_instance(version, form, simulated):
    site = DISCOVERY.replace(":2,4", f":{simulated},1") + " -properties -extra"
    with Pool(version, f"{site}\nSTARTER_HIDE_GPU_DEVICES = true", gpus="mig:1") as pool:
        assert len(pool.output("sh", "-c", f"{PROBE} /dev/nvidia-caps/*", user="bob").split()) == 15
        pool.start_fenced()
        jobs = [pool.submit(f"{EVERYTHING}; pause 1", user).paused() for user in ("alice", "bob")]
        for job in jobs:
            assigned = job.value("assigned")
            gi = int(
                re.search(r"/(\d)/0$|^MIG-a022330(\d)", assigned).group(2 if simulated == 6 else 1)
            )
            own = {int(name.removeprefix("nvidia-cap")) for name in capabilities(pool, 0, gi)}
            assert assigned.startswith(form) and job.opened == [{0}, own]
            assert job.value("visible") == GPU.instances[gi].uuid
        assert jobs[0].opened != jobs[1].opened
        for job in jobs:
            job.resume().finished()


def test_a_quarantined_instance_goes_offline_alone(version):
    with Pool(version, DISCOVERY.replace(":2,4", ":6,1"), gpus="mig:1") as pool:
        pool.start_fenced().output(GPUFENCE, "quarantine", GPU.instances[0].uuid, "--reason", "ECC")
        pool.await_ad("GpufenceOfflineGPUs", GPU.instances[0].uuid)
        job = pool.submit(gpus=6).finished()
        assert job.value("visible").split(",") == [each.uuid for each in GPU.instances[1:]]
