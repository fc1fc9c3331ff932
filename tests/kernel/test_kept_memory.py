"""Exits that are slow, and memory that outlives the last descriptor of its GPU."""

import signal
import time
from dataclasses import replace

import pytest

from gpufence.sim import machines
from support.faults import Unkillable
from support.hardware import change
from support.node import GPUFENCE, Node, one_line, until

GIB = 1 << 30
EXITED = 4_000_000  # a pid that nobody has
FREE = ["free"] * 4


def first_gpu_has(node, **facts):
    first, *others = (machine := machines.plain()).nvidia
    change(node, replace(machine, nvidia=(replace(first, **facts), *others)), uevent=None)


def first_card_has(node, **facts):
    apu, first, *others = (machine := machines.amd()).amd
    change(node, replace(machine, amd=(apu, replace(first, **facts), *others)), uevent=None)


def test_case_53_a_slow_exit_is_waited_for_and_never_quarantined(node):
    exiting = Unkillable(node, node.grant("a", "0"), "/dev/nvidia2", in_exit=True)
    release = node.start(GPUFENCE, "release", "a")
    until(lambda: node.states()[0] == "clearing", "the teardown")
    newcomer = node.start(GPUFENCE, "run", "--gpus", "0", "--name", "b", "true")
    node.await_waiter("b")
    time.sleep(11)  # longer than the first release's limit; test_policy.py has the minutes
    assert node.states()[0] == "clearing" and newcomer.running
    exiting.let_go()
    assert (release.wait().returncode, newcomer.wait().returncode) == (0, 0)
    assert "quarantine" not in [each["event"] for each in node.log()]


@pytest.mark.parametrize(
    ("file", "listed", "words"),
    [
        ("/dev/nvidiactl", "itself", "keeps memory on it without a lease"),
        ("/dev/nvidiactl", "the job", "keeps an ended job's memory"),
        ("/dev/nvidiactl", "nobody", "keeps an ended job's memory"),
        ("/dev/dri/card1", "nobody", "keeps an ended job's memory"),
    ],
)
def test_case_55_memory_kept_through_another_file_quarantines_its_gpu(bare, file, listed, words):
    keeper = bare.hold(file, "bob")
    bare.start_daemon()
    bare.grant("a", "0,1")
    pids = {"itself": (keeper.pid,), "the job": (EXITED,), "nobody": ()}[listed]
    first_gpu_has(bare, used_bytes=30 * GIB, pids=pids, bytes_per_pid=30 * GIB)
    complaint = one_line(bare.gpufence("release", "a"))
    assert f"pid {keeper.pid} (sleep) of bob" in complaint and words in complaint
    bare.stop_daemon()
    bare.start_daemon()
    assert bare.states() == ["quarantined", *FREE[1:]] and keeper.running
    first_gpu_has(bare)
    until(lambda: bare.states() == FREE, "the GPU to return")


def test_case_55_a_monitor_quarantines_nothing(node):
    node.hold("/dev/nvidiactl", "bob")
    xorg = node.hold("/dev/nvidia2", None)
    for facts in (
        {"used_bytes": 4 << 20},
        {"used_bytes": 4 << 20, "pids": (EXITED,), "bytes_per_pid": GIB},
        {"used_bytes": 30 * GIB + (300 << 20), "pids": (xorg.pid,), "bytes_per_pid": 30 * GIB},
        {"used_bytes": 30 * GIB, "is_numa": True},
    ):
        node.grant("a", "0")
        first_gpu_has(node, **facts)
        node.release("a")
        assert node.states() == FREE


def test_case_55_the_driver_is_asked_only_about_a_suspect(node):
    node.hold("/dev/nvidiactl", None)
    node.hold("/dev/nvidiactl", cgroup=node.grant("neighbour", "1"))
    node.grant("a", "0")
    first_gpu_has(node, used_bytes=30 * GIB, nvml_error=999)
    node.release("a")

    node.reload("[handover]\nkill_seconds = 0")
    node.grant("a", "0")
    suspect = node.hold("/dev/nvidiactl", "bob")
    assert "may keep memory on it, and NVML gives error 999" in one_line(
        node.gpufence("release", "a")
    )
    suspect.signal(signal.SIGKILL)
    until(lambda: node.states()[0] == "free", "the GPU to return")


def test_memory_that_was_kept_while_the_node_was_open_is_found_before_the_first_grant(bare):
    keeper = bare.hold("/dev/nvidiactl", "bob")
    first_gpu_has(bare, used_bytes=30 * GIB)
    bare.start_daemon()
    bare.output(GPUFENCE, "run", "--gpus", "1", "true")
    assert f"pid {keeper.pid} " in one_line(bare.gpufence("run", "--gpus", "0", "true"), 125)


def test_case_55_amds_driver_is_given_time_to_free_an_exited_jobs_memory():
    with Node("amd") as node:
        node.start_daemon()
        node.grant("a", "0")
        node.grant("b", "1")
        first_card_has(node, used_bytes=30 * GIB, pids=(EXITED,), bytes_per_pid=30 * GIB)
        release = node.start(GPUFENCE, "release", "a")
        until(lambda: node.states()[0] == "clearing", "the teardown")
        node.release("b")
        time.sleep(3)
        assert node.states()[:2] == ["clearing", "free"]
        first_card_has(node, used_bytes=300 << 20)
        assert release.wait().returncode == 0 and node.states()[0] == "free"


def test_case_55_a_login_that_keeps_memory_through_kfd_is_named():
    with Node("amd") as node:
        node.start_daemon()
        keeper = node.hold("/dev/kfd", "bob")
        node.output(GPUFENCE, "run", "--gpus", "0", "true")
        node.grant("a", "0")
        first_card_has(node, used_bytes=GIB, pids=(keeper.pid,), bytes_per_pid=GIB)
        assert f"pid {keeper.pid} (sleep) of bob" in one_line(node.gpufence("release", "a"))
