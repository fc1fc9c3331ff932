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


def test_case_26_an_instance_by_one_capability_alone(cluster, n1):
    """With two profiles, which are two types."""
    n1.stop_daemon()  # it remembers the position that another test has had refused
    n1.start_daemon()
    own = [capabilities(n1, FIRST.minor, gi) for gi in (1, 2)]
    unused = capabilities(n1, FIRST.minor, 7)[0].replace("nvidia-cap", "/dev/pts/")
    files = (f"/dev/nvidia-caps/{own[0][0]}", f"/dev/nvidia-caps/{own[1][1]}", unused)
    gres = [f"NodeName=n1 Name=gpu Type={t} File={f}" for t, f in zip("abc", files, strict=True)]
    gres += [
        f"NodeName=n2 Name=gpu Type={t} File=/dev/dri/renderD{129 + n}" for n, t in enumerate("abc")
    ]
    cluster.set_up(offer="gpu:a:1,gpu:b:1,gpu:c:1").write(f"{ETC}/gres.conf", "\n".join(gres))
    cluster.launch()

    script = "$report; probe /dev/nvidia-caps/*; pause 1"
    job = cluster.submit(script, "--gres=gpu:a:1,gpu:b:1").paused()
    uuids = ",".join(FIRST.instances[gi].uuid for gi in (1, 2))
    assert job.reports == [({FIRST.minor}, uuids)]
    assert f"opened: {' '.join(name[10:] for pair in own for name in pair)}\n" in job.output
    refused = cluster.submit("$report", "--gres=gpu:c:1")
    assert unused in n1.await_drain() and refused.await_state("PENDING").reports == []
    assert unused in n1.check("doctor", code=1)["found"]["unknown-gpu"]["message"]
