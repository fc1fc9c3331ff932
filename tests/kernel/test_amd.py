"""AMD's GPUs are fenced by their render nodes."""

import pytest

from support.hardware import open_files
from support.node import GPUFENCE, Node, one_line

RENDER = "/dev/dri/renderD*"
APU = "renderD128"
SHOW = (
    "sh",
    "-c",
    'echo "$ROCR_VISIBLE_DEVICES $CUDA_VISIBLE_DEVICES ${HIP_VISIBLE_DEVICES-unset}"',
)


@pytest.fixture
def bare():
    with Node("amd") as node:
        assert len(open_files(node, RENDER)) == 6
        yield node


def test_accelerators_and_partitions_are_fenced_and_the_apu_is_not(node):
    assert open_files(node, RENDER) == {APU}
    a, b = node.grant("a", "renderD130,0"), node.grant("b", "4")
    assert open_files(node, RENDER, cgroup=a) == {APU, "renderD129", "renderD130"}
    assert open_files(node, RENDER, cgroup=b) == {APU, "renderD133"}
    node.grant("c", "3")
    assert "job b" in one_line(node.gpufence("run", "--gpus", "0000:43:00.0/1", "true"), 125)
    assert "job c (root) still owns it" in one_line(
        node.gpufence("run", "--gpus", "43:00.0", "true"), 125
    )
    assert {gpu["vendor"] for gpu in node.status()["gpus"]} == {"amd"}

    holder = node.hold("/dev/dri/renderD133", cgroup=b)
    assert node.gpufence("verify", "--pid", holder.pid).returncode == 0
    node.release("b")
    assert not holder.running and node.gpufence("verify").returncode == 0


def test_rocms_variable_steps_over_the_apu(node):
    def shown(gpus):
        return node.output(GPUFENCE, "run", "--gpus", gpus, *SHOW, env={"HIP_VISIBLE_DEVICES": "3"})

    assert shown("1") == "GPU-a022333444455668 0 unset\n"
    assert shown("3,4") == "1,2 0,1 unset\n"  # partitions have no UUID of their own


def test_the_admin_can_name_the_gpus_to_fence(bare):
    bare.configure('amd_gpus = ["0000:0a:00.0", "40:00.0"]')
    bare.start_daemon()
    assert open_files(bare, RENDER) == {f"renderD{number}" for number in range(130, 134)}
    assert bare.output(GPUFENCE, "run", "--gpus", "0,1", *SHOW) == "0,1 0,1 unset\n"


@pytest.mark.parametrize("hidden", ["2", "[2-6]"])
def test_a_topology_that_cannot_be_read_unfences_and_renumbers_nothing(node, hidden):
    a, b = node.grant("a", "0"), node.grant("b", "4")
    node.stop_daemon()
    node.sh(f"rm /sys/class/kfd/kfd/topology/nodes/{hidden}/properties")
    node.start_daemon()
    first, second, *_ = node.status()["gpus"]
    assert "cannot be read" in first["problem"] and second["pci_address"] == "0000:41:00.0"
    assert open_files(node, RENDER) == {APU}
    assert open_files(node, RENDER, cgroup=a) == {APU, "renderD129"}
    assert open_files(node, RENDER, cgroup=b) == {APU, "renderD133"}


def test_a_holder_with_no_lease_quarantines_its_partition_alone(bare):
    bare.hold("/dev/dri/renderD133")
    bare.start_daemon()
    assert bare.states() == ["free"] * 4 + ["quarantined"]
