"""Containers of a real Docker engine that are no scheduler's jobs."""

import json

import pytest

from support.docker import EVERY_GPU, IMAGE, Docker
from support.node import ALL, GPUFENCE, PROBE, opened, until

SHARES_ALL = ("--privileged", "--pid=host", "--cgroupns=host", "--ipc=host", "--userns=host")


@pytest.fixture
def docker(bare):
    engine = Docker(bare)
    assert engine.opens() == ALL
    return engine


def test_case_62_a_root_container_opens_no_gpu(bare, docker):
    bare.start_daemon()
    bare.grant("a", "0")
    assert (docker.opens(), docker.opens(*SHARES_ALL)) == (set(), set())
    assert bare.opens(user=None) == ALL
    bare.reload("exempt_users_in_containers = true")
    assert docker.opens() == ALL


@pytest.mark.parametrize(
    ("naming", "entry"), [(["--name=dcgm_exporter"], "dcgm_exporter"), ([], "image:lab/busybox")]
)
def test_the_line_for_a_monitor_survives_its_re_creation(bare, docker, naming, entry):
    def create_again():
        docker.remove_all()
        script = f"{PROBE}; exec 9<>/dev/nvidia2; echo held; exec sleep 600"
        own = docker("run", "--detach", *naming, *EVERY_GPU, IMAGE, "sh", "-c", script).strip()
        until(lambda: "held" in docker("logs", own), "the monitor")
        return opened(docker("logs", own))

    bare.configure('mode = "audit"')
    bare.start_daemon()
    create_again()
    line = f'exempt_containers = ["{entry}"]'
    [finding] = bare.check("doctor")["findings"]
    assert finding["kind"] == "loses-gpu" and finding["fix"].startswith(f"{line}  ")
    assert f"    {line}\n" in bare.output(GPUFENCE, "log", "--summary")
    summary = json.loads(bare.output(GPUFENCE, "log", "--summary", "--json"))
    assert (summary["fix"], summary["summary"][0]["where"]) == (line, f"container {entry}")

    bare.reload(finding["fix"])
    bare.grant("a", "0")
    for _ in range(3):
        assert create_again() == [ALL]
    assert "exempt container" in bare.check("verify", code=0)["found"]["exempt-holder"]["message"]
    assert bare.check("doctor", code=0) and "exempt_containers" not in bare.output(
        GPUFENCE, "log", "--summary"
    )
    bare.release("a")
    assert bare.states() == ["free"] * 4


def test_doctor_names_a_monitor_that_exited_for_want_of_gpus(bare, docker):
    bare.start_daemon()
    assert opened(docker("run", "--name=dcgm", *EVERY_GPU, IMAGE, PROBE)) == [set()]
    bare.reload(bare.check("doctor")["found"]["loses-gpu"]["fix"])
    assert opened(docker("start", "--attach", "dcgm")) == [ALL]


def test_doctor_exempts_no_persons_container_and_names_an_entry_that_matches_none(bare, docker):
    bare.configure('exempt_containers = ["monitr", "image:docker.io/lab/other"]')
    docker.hold("train", "/dev/nvidia0", "--user=1001")
    report = bare.check("doctor")
    assert report["found"]["loses-gpu"]["fix"].startswith("run it as a job, or under a grant")
    assert sum(each["kind"] == "unknown-exemption" for each in report["notes"]) == 2
    bare.configure('exempt_containers = ["image:docker.io/lab/busybox"]')
    assert "unknown-exemption" not in bare.check("doctor", code=0)["found"]


def test_the_recipe_for_an_admins_own_container(bare, docker):
    bare.start_daemon()
    bare.sh(f"mkdir /sys/fs/cgroup/train; {GPUFENCE} grant --cgroup /train --gpus 1 --name train")
    docker.hold("own", "/dev/nvidia3", "--cgroup-parent=/train")
    assert docker.opens_in("own") == {3}
    assert bare.check("verify", "--job", "train", code=0)["can_open"] == ["/dev/nvidia3"]
    bare.output(GPUFENCE, "release", "train")
    until(lambda: not docker.running(), "the container's end")
    assert bare.states() == ["free"] * 4


def test_a_monitor_that_starts_with_an_engine_whose_root_is_on_its_command_line(node):
    node.reload('exempt_containers = ["monitor"]')
    docker = Docker(node, {"data-root": None}, options=["--data-root=/run/elsewhere/docker"])
    assert (docker.opens("--name=monitor"), docker.opens()) == (ALL, set())
