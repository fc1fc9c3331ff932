"""MIG instances and AMD's GPUs, as Slurm hands them out."""

from gpufence.sim import machines
from support.cluster import ETC
from support.hardware import capabilities

HOSTS = {"n1": "mig:2", "n2": "amd:2"}
FIRST, _ = machines.mig(2).nvidia


def instance(n1, minor, gi, capabilities_of=None):
    names = capabilities(n1, minor if capabilities_of is None else capabilities_of, gi)
    files = ",".join([f"/dev/nvidia{minor}", *(f"/dev/nvidia-caps/{name}" for name in names)])
    return f"NodeName=n1 Name=gpu MultipleFiles={files}\n"


def test_instances_and_render_nodes(cluster, n1):
    cluster.set_up(offer="gpu:3").write(
        f"{ETC}/gres.conf",
        instance(n1, FIRST.minor, 3)
        + instance(n1, FIRST.minor, 0)
        + instance(n1, FIRST.minor, 1, capabilities_of=0)  # by the GPU's index, as Slurm once did
        + "NodeName=n2 Name=gpu File=/dev/dri/renderD[131,130,129]\n",
    )
    cluster.launch()
    for gi in (3, 0):
        job = cluster.submit("$report; probe /dev/nvidia-caps/*; pause 1", "--gres=gpu:1").paused()
        own = " ".join(
            name.removeprefix("nvidia-cap") for name in capabilities(n1, FIRST.minor, gi)
        )
        assert job.reports == [({FIRST.minor}, FIRST.instances[gi].uuid)]
        assert f"opened: {own}\n" in job.output
    assert n1.findings() == {}
    cluster.submit("true", "--gres=gpu:1")
    assert "capabilities of no MIG instance of GPU 0" in n1.await_drain()

    script = "probe /dev/dri/renderD*; echo $ROCR_VISIBLE_DEVICES $CUDA_VISIBLE_DEVICES"
    job = cluster.submit(script, "--gres=gpu:2", host="n2").finished()
    assert job.output == "opened: 128 130 131\n2,1 0,1\n"  # 128 is the APU, which ROCm counts
