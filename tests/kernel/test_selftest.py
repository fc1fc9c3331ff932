"""`selftest` on stand-ins, which can be made to break each assumption."""

import json
from dataclasses import replace

import pytest

from gpufence.sim import machines
from support import hardware, programs
from support.node import ALL, GPUFENCE, TESTS, Node, one_line, until

pytestmark = pytest.mark.cold  # so that LD_LIBRARY_PATH counts
UNLISTED = {"holder-listed", "memory-back"}
OF_CUDA = {"denied", "usable", "own", "renumbered", *UNLISTED}


def with_runtimes(node):
    library = "/dev/.sim/libcuda.so.1"
    flags = ("-shared", "-fPIC", "-Wall", "-Wextra", "-Werror")
    node.output("cc", *flags, "-o", library, TESTS / "support/runtimes.c")
    node.output("cp", library, "/dev/.sim/libamdhip64.so.6")
    return node


def selftest(node, code, *options, fault=""):
    """The assumptions of each outcome, and the whole report."""
    result = node.gpufence("selftest", "--json", *options, env={"FAULT": fault})
    assert result.returncode == code, result
    report = json.loads(result.stdout)
    assert report["ok"] == (code == 0) and report["stand_ins"]
    for outcome in ("confirmed", "refuted", "not checked"):
        report[outcome] = {r["assumption"] for r in report["results"] if r["outcome"] == outcome}
    return report


def test_it_confirms_all_on_a_free_gpu_and_disturbs_nothing(node):
    job = with_runtimes(node).hold("/dev/nvidia1", cgroup=node.grant("a", "3"))
    guards, records = node.call(programs.in_effect), node.log()
    report = selftest(node, 0)
    assert report["not checked"] == {"mig"} and report["confirmed"] > OF_CUDA
    assert {each["gpu"] for each in report["results"]} == {"GPU 2 (GPU-c2223334)", None}
    [released] = (each for each in report["results"] if each["assumption"] == "released")
    assert released["seconds"] > 0
    files = report["driver_files"]
    assert "Device Minor: \t 0" in files["/proc/driver/nvidia/gpus/0000:42:00.0/information"]
    assert files["/dev/nvidia0"].startswith("crw-rw-rw-")

    assert job.running and node.states() == ["free"] * 3 + ["leased"]
    assert (node.call(programs.in_effect), node.log()) == (guards, records)
    assert not node.sh("find /sys/fs/cgroup -name '*selftest*'")
    assert "is in use by job a" in one_line(node.gpufence("selftest", "--gpu=3"), 3)


def test_without_a_guard_it_fences_only_itself_and_says_what_it_cannot_check(bare):
    running = bare.start(GPUFENCE, "selftest")
    until(lambda: bare.sh("find /sys/fs/cgroup -name '*selftest*'"), "its cgroup")
    while running.running:
        assert bare.opens() == ALL
    result = running.wait()
    assert result.returncode == 3 and "These GPUs are stand-ins" in result.stdout
    assert "not checked  With one, CUDA can use its memory" in result.stdout
    assert not bare.exists("/sys/fs/bpf/gpufence") and not bare.exists("/run/gpufence")
    assert "needs root" in one_line(bare.gpufence("selftest", user="alice"), 3)


def test_an_nvml_that_ignores_the_fence_is_refuted(bare):
    assert selftest(bare, 3)["not checked"] == OF_CUDA | {"mig"}
    hardware.change(bare, replace(machines.plain(4), nvml_ignores_fence=True))
    assert selftest(bare, 1)["refuted"] == {"nvml-denied", "nvml-own"}
    assert "refuted      Without a lease, NVML shows no GPU" in bare.gpufence("selftest").stdout


def test_a_runtime_that_gets_past_the_fence_or_leaks_is_refuted(bare):
    report = selftest(with_runtimes(bare), 1, fault="sees-all")
    assert report["refuted"] == {"denied", "own", "renumbered"}
    assert "process" not in bare.read("/dev/.sim/state")  # its first GPU might have been a job's
    assert "usable" in selftest(bare, 3, fault="exclusive")["not checked"]
    assert selftest(bare, 3, fault="broken")["not checked"] == OF_CUDA | {"mig"}
    assert selftest(bare, 1, fault="leaks")["refuted"] == {"memory-back"}


def test_gpus_that_are_busy_or_quarantined_are_left_alone(node):
    machine = machines.plain(4)
    busy = replace(machine.nvidia[1], pids=(node.start("sleep", "600").pid,))
    hardware.change(node, replace(machine, nvidia=(machine.nvidia[0], busy, *machine.nvidia[2:])))
    node.grant("a", "0,3")
    node.output(GPUFENCE, "quarantine", "2", "--reason=Xid")
    report = selftest(node, 3)
    assert report["not checked"] == {"free-gpu", "mig"} and not report["confirmed"]


def test_mig():
    with Node("mig:2") as node:
        report = selftest(with_runtimes(node), 3)  # this CUDA does not tell NVML of its instance
        assert report["confirmed"] > {"mig", "mig-denied"} and report["not checked"] == UNLISTED
        assert "mig-denied" in selftest(node, 1, fault="sees-all")["refuted"]
        hardware.change(node, replace(machines.mig(2), nvml_ignores_fence=True))
        assert "mig" in selftest(node, 1)["refuted"]


def test_amd_beside_an_adapter_that_is_not_fenced():
    with Node("amd") as node:
        report = selftest(with_runtimes(node), 1, "--gpu=1", fault="sees-all")
        assert report["refuted"] >= {"denied", "own"}
        report = selftest(node, 3, "--gpu=1")  # this HIP does not tell the driver of its memory
        assert report["not checked"] == UNLISTED and not report["refuted"]
