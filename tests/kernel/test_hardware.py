"""DRM nodes, NVML, and hardware that comes, goes or fails."""

import os
import re
import stat
from dataclasses import replace

import pytest

from gpufence.sim import machines
from gpufence.sim.machines import Machine
from support.hardware import change, open_files, seen_by_nvml
from support.node import ALL, GPUFENCE, UUIDS, Node, one_line, until
from support.programs import major

MACHINE = machines.plain(4)
DRM = "/dev/dri/*"


def changed(index, **fields):
    gpus = list(MACHINE.nvidia)
    gpus[index] = replace(gpus[index], **fields)
    return replace(MACHINE, nvidia=tuple(gpus))


def verify(node, code=0):
    found = node.check("verify", code=code)["found"]
    return {kind: each["message"] for kind, each in found.items() if kind != "idle"}


def test_drm_nodes_follow_the_lease_and_other_adapters_stay_open(bare):
    assert len(open_files(bare, DRM)) == 9
    bare.start_daemon()
    job = bare.grant("a", "1")
    assert open_files(bare, DRM) == {"card0"}
    assert open_files(bare, DRM, cgroup=job) == {"card0", "card2", "renderD129"}
    bare.release("a")
    assert open_files(bare, DRM, cgroup=job) == {"card0"}


def test_a_render_nodes_holder_quarantines_and_a_card_nodes_is_only_reported(bare):
    render, card = bare.hold("/dev/dri/renderD128"), bare.hold("/dev/dri/card2")
    bare.start_daemon()
    until(lambda: len(bare.status()["warnings"]) == 1, "NVML's word that card2 keeps no memory")
    status = bare.status()
    assert [gpu["state"] for gpu in status["gpus"]] == ["quarantined", "free", "free", "free"]
    assert status["gpus"][0]["quarantines"][0]["pids"] == [render.pid]
    assert status["warnings"] == [f"pid {card.pid} (sleep) holds /dev/dri/card2 without a lease"]


def test_drm_nodes_that_appear_under_a_job_are_fenced_and_granted(bare):
    change(
        bare,
        replace(MACHINE, nvidia=tuple(replace(g, has_drm_nodes=False) for g in MACHINE.nvidia)),
    )
    bare.start_daemon()
    job = bare.grant("a", "0")
    assert len(open_files(bare, DRM)) == 9
    change(bare, MACHINE, "drm")
    until(lambda: open_files(bare, DRM) == {"card0"}, "the nodes to be fenced")
    until(lambda: len(open_files(bare, DRM, cgroup=job)) == 3, "the grant")


def test_nvml_sees_the_fence(bare):
    assert seen_by_nvml(bare) == UUIDS
    bare.start_daemon()
    assert seen_by_nvml(bare, cgroup=bare.grant("a", "1,3")) == UUIDS[1::2]
    assert seen_by_nvml(bare) == []


def test_eight_gpus_with_shuffled_minors():
    with Node("shuffled") as node:
        assert node.opens() == set(range(8))
        node.start_daemon()
        assert [node.opens(cgroup=node.grant(f"j{i}", i)) for i in (0, 7)] == [{5}, {4}]


def test_case_4_a_driver_that_loads_late(bare):
    change(bare, Machine())
    bare.start_daemon()
    assert "driver is not loaded" in one_line(bare.gpufence("run", "--gpus", "0", "true"), 125)
    # Before the driver loads, the guard fences the major that is reserved for it.
    bare.call(os.mknod, "/dev/early", stat.S_IFCHR | 0o666, os.makedev(195, 0))
    bare.call(os.chmod, "/dev/early", 0o666)
    assert bare.opens("/dev/early") == set()
    change(bare, MACHINE, "module")
    until(lambda: bare.opens() == set(), "the driver's own major to be fenced")
    assert bare.opens(cgroup=bare.grant("a", "0")) == {2}


def test_a_uevent_alone_makes_the_daemon_look(node):
    """procfs shows no new folder here, so only the scans, 15 seconds apart, would notice."""
    job = node.grant("a", "0")
    listener = r"^\S+ 15 +\d+ +00000001 "
    until(lambda: re.search(listener, node.read("/proc/net/netlink"), re.M), "the listener")
    change(node, changed(0, minor=7))
    until(lambda: node.opens(cgroup=job) == {7}, "the grant to move", 10)


def test_case_5_uvm_that_loads_under_a_job_is_usable(node):
    job = node.grant("a", "0")
    zero = os.stat("/dev/zero").st_rdev
    node.call(os.mknod, "/dev/nvidia-uvm", stat.S_IFCHR, zero)
    node.call(os.chmod, "/dev/nvidia-uvm", 0o666)
    devices = node.read("/proc/devices").replace("\n", f"\n{os.major(zero)} nvidia-uvm\n", 1)
    node.call(_overwrite, "/proc/devices", devices)
    node.status()
    assert open_files(node, "/dev/nvidia-uvm /dev/nvidia[0-9]", cgroup=job) == {
        "nvidia-uvm",
        "nvidia2",
    }


def _overwrite(path, text):
    with open(path, "r+") as file:
        file.write(text)


def test_case_6_the_drivers_older_name(bare):
    change(bare, replace(MACHINE, driver_name="nvidia-frontend"))
    assert f"{bare.call(major)} nvidia\n" not in bare.read("/proc/devices")
    bare.start_daemon()
    assert bare.opens() == set() and bare.opens(cgroup=bare.grant("a", "0")) == {2}


def test_a_lease_follows_its_gpu_and_never_its_minor(node):
    a = node.grant("a", "0")
    first, second, *rest = MACHINE.nvidia
    change(node, replace(MACHINE, nvidia=tuple(rest)))
    until(lambda: node.opens(cgroup=a) == set(), "the grant to go")
    swapped = (replace(first, minor=second.minor), replace(second, minor=first.minor))
    change(node, replace(MACHINE, nvidia=(swapped[1], *rest)))
    b = node.grant("b", second.uuid)
    assert (node.opens(cgroup=a), node.opens(cgroup=b)) == (set(), {first.minor})

    change(node, replace(MACHINE, nvidia=(*swapped, *rest)))
    until(lambda: node.opens(cgroup=a) == {second.minor}, "the grant to return")
    assert node.states() == ["leased", "leased", "free", "free"] and verify(node) == {}


def test_another_card_in_the_same_slot_is_another_gpu_also_after_a_restart(node):
    a = node.grant("a", "0")
    node.stop_daemon()
    change(node, changed(0, uuid=UUIDS[0].replace("a0", "ff")))
    for _ in range(2):
        node.start_daemon()
        assert node.opens(cgroup=a) == set() and list(node.leases()) == ["a"]
        node.output(GPUFENCE, "run", "--gpus", "0", "true")
        node.stop_daemon()


def test_a_lost_gpu_is_not_taken_for_a_card_in_its_slot_that_shows_no_uuid(node):
    a = node.grant("a", "0")
    change(node, replace(MACHINE, nvidia=MACHINE.nvidia[1:]))
    until(lambda: node.opens(cgroup=a) == set(), "the grant to go")
    change(
        node, changed(0, uuid=UUIDS[0].replace("a0", "ff"), uuid_in_procfs=False, nvml_error=999)
    )
    assert node.opens(cgroup=node.grant("b", "0")) == {2} and node.opens(cgroup=a) == set()


def test_a_file_that_cannot_be_read_takes_no_gpu_from_its_job(node):
    a = node.grant("a", "0")
    information = "/proc/driver/nvidia/gpus/0000:40:00.0/information"
    node.sh(f"rm {information}; mkdir {information}")
    assert node.opens(cgroup=node.grant("b", "1")) == {3} and node.opens(cgroup=a) == {2}
    assert "cannot read" in verify(node)["unusable-gpu"]


@pytest.mark.parametrize("error", [15, 999])
def test_case_17_one_lost_gpu_stops_no_other(error):
    with Node("lost") as node:
        assert node.opens() == ALL
        hidden = (replace(gpu, uuid_in_procfs=False) for gpu in machines.lost().nvidia)
        gpus = [replace(gpu, nvml_error=error) if gpu.nvml_error else gpu for gpu in hidden]
        change(node, Machine(tuple(gpus)))
        node.start_daemon()
        assert node.opens(cgroup=node.grant("a", f"{UUIDS[0]},{UUIDS[3]}")) == {2, 1}
        assert f"error {error}" in one_line(node.gpufence("run", "--gpus", UUIDS[1], "true"), 125)
        assert f"error {error}" in verify(node)["nvml"]


def test_case_18_whole_gpus_start_while_nvml_hangs(bare):
    change(bare, replace(changed(0, uuid_in_procfs=False), nvml_sleeps=600))
    bare.start_daemon()
    asking = bare.start(GPUFENCE, "run", "--gpus", UUIDS[0], "true")
    worker = until(lambda: bare.run("pgrep", "-f", "node.nvml_worker").stdout.split(), "NVML")[0]
    assert bare.opens(cgroup=bare.grant("a", f"0,{UUIDS[1]}")) == {2, 3}
    bare.release("a")
    assert asking.running
    assert "NVML gave no answer" in one_line(asking.wait(), 125) and not bare.is_alive(worker)


def test_verify_notes_memory_on_a_free_gpu_and_finds_a_process_with_no_lease(node):
    own = node.hold("/dev/nvidia3", cgroup=node.grant("a", "1"))
    change(node, changed(1, used_bytes=3 << 30, pids=(own.pid,)))
    assert verify(node) == {}
    change(node, changed(0, used_bytes=3 << 30, pids=(99999,)))
    note = "GPU 0 (GPU-a0223334) is free, and has 3072 MiB in use; NVML lists pid 99999"
    assert verify(node) == {"memory-in-use": note}
    change(node, changed(0, pids=(own.pid,)))
    assert f"pid {own.pid} (sleep) on GPU 0" in verify(node, 1)["holder-without-lease"]


def test_verify_names_a_device_file_with_the_wrong_numbers_or_an_odd_mode(node):
    node.sh(
        "chmod 1233 /dev/nvidia1; umount /dev/nvidia0; rm /dev/nvidia0; mknod /dev/nvidia0 c 234 0"
    )
    node.sh("chmod 666 /dev/nvidia0")
    found = verify(node, 1)
    assert found["wrong-device-file"].startswith("/dev/nvidia0 is device 234:0, and the driver's")
    assert found["file-mode"].startswith("/dev/nvidia1 has mode c-w--wx-wt")
