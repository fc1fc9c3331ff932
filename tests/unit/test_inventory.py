import ctypes

import pynvml
import pytest

from gpufence.node import inventory
from gpufence.node.inventory import mig
from gpufence.node.inventory.nvidia import gpu_major
from gpufence.node.nvml import Card, Instance, Survey, Tally
from support.node import UUIDS


@pytest.fixture
def proc(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/devices").write_text("Character devices:\n195 nvidia\n511 nvidia-caps\n")
    return tmp_path / "proc"


def read_gpus(proc, **options):
    return inventory.read_gpus(root=proc.parent, **options)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def add_adapter(proc, owner, **nodes):
    for name, minor in nodes.items():
        folder = proc.parent / "sys/class/drm" / name.replace("_", "-")
        write(folder / "dev", f"226:{minor}\n")
        (folder / "device").symlink_to(f"../../../{owner}")


def add(proc, address, *lines):
    folder = proc / "driver/nvidia/gpus" / address
    folder.mkdir(parents=True)
    (folder / "information").write_text("\n".join(["Model: \t\t A GPU", *lines, ""]))


@pytest.mark.parametrize(
    ("text", "major"),
    [
        ("Character devices:\n  1 mem\n240 nvidia-frontend\n", 240),
        ("Character devices:\n234 nvidia-uvm\n235 nvidia-caps\n240 nvidia\n", 240),
        ("Character devices:\n234 nvidia-uvm\n\nBlock devices:\n  8 nvidia\n", 195),
    ],
)
def test_case_6_the_major_is_found_by_its_whole_name(proc, text, major):
    (proc / "devices").write_text(text)
    assert gpu_major(proc.parent) == major


def test_no_driver(proc):
    assert read_gpus(proc) == []


def test_indices_follow_pci_order_by_number(proc):
    add(proc, "10000:01:00.0", "Device Minor: \t 0")
    add(proc, "2000:01:00.0", "Device Minor:    1")
    add(proc, "0000:B1:00.0", "Device Minor: \t 2")
    add(proc, "0000:a1:00.0", "Device Minor: \t 3")
    assert [(gpu.index, gpu.minor) for gpu in read_gpus(proc)] == [(0, 3), (1, 2), (2, 1), (3, 0)]


def test_an_excluded_gpu_has_no_index(proc):
    add(proc, "0000:01:00.0", "Device Minor: \t 0", "GPU Excluded:\t Yes")
    add(proc, "0000:02:00.0", "Device Minor: \t 1", "GPU Excluded:\t No")
    assert [(gpu.index, bool(gpu.problem)) for gpu in read_gpus(proc)] == [(None, True), (0, False)]


def test_a_gpu_without_a_uuid_goes_by_its_address(proc):
    add(
        proc,
        "0000:01:00.0",
        "GPU UUID: \t GPU-????????-????-????-????-????????????",
        "Device Minor: 0",
    )
    add(proc, "0000:02:00.0", "Device Minor: 1")
    add(proc, "0000:03:00.0", f"GPU UUID: \t {UUIDS[0]}", "Device Minor: 2")
    assert [gpu.id for gpu in read_gpus(proc)] == ["0000:01:00.0", "0000:02:00.0", UUIDS[0]]


@pytest.mark.parametrize("line", ["", "Device Minor: 255", "Device Minor: N/A", "Device Minor: 1"])
def test_a_minor_is_never_guessed(proc, line):
    add(proc, "0000:01:00.0", line)
    add(proc, "0000:02:00.0", "Device Minor: 1")
    assert "minor" in read_gpus(proc)[0].problem.lower()


def test_one_unreadable_file_stops_no_other_gpu(proc):
    (proc / "driver/nvidia/gpus/0000:01:00.0/information").mkdir(parents=True)
    add(proc, "0000:02:00.0", "Device Minor: 1")
    bad, good = read_gpus(proc)
    assert "Is a directory" in bad.problem and (good.index, good.problem) == (1, None)


def test_nvml_fills_in_only_what_procfs_lacks(proc):
    add(proc, "0000:0a:00.0", "Device Minor: 0")
    add(proc, "0000:0b:00.0", f"GPU UUID: {UUIDS[1]}")
    add(proc, "0000:0c:00.0", "Device Minor: 2")
    cards = (
        Card(f"00000000:0{bus}:00.0", UUIDS[at], minor, (), (), 0)
        for at, (bus, minor) in enumerate([("A", 0), ("B", 1), ("C", 3)])
    )
    found = read_gpus(proc, survey=Survey(tuple(cards)))
    assert [(gpu.uuid, gpu.minor) for gpu in found] == [(UUIDS[0], 0), (UUIDS[1], 1), (None, 2)]


def test_case_7_the_capabilities_major_is_found_by_its_whole_name(proc):
    (proc / "devices").write_text("234 nvidia-caps-imex-channels\n511 nvidia-caps\n")
    assert mig.capability_major(proc.parent) == 511
    assert inventory.fenced_ranges(root=proc.parent) == ((195, 0, 253), (511, 3, 4322))


@pytest.mark.parametrize("source", ["procfs", "nvml"])
def test_case_20_capabilities_go_by_the_minor(proc, source):
    add(proc, "0000:01:00.0", f"GPU UUID: {UUIDS[0]}", "Device Minor: 1")
    lines = (f"gpu{g}/gi2/access {g}20\ngpu{g}/gi2/ci0/access {g}21\n" for g in (0, 1))
    write(proc / "driver/nvidia-caps/mig-minors", "config 1\n" + "".join(lines))
    card = Card("0000:01:00.0", UUIDS[0], 1, (Instance(2, 0, "MIG-1"),), (), 0)
    if source == "procfs":
        write(proc / "driver/nvidia/capabilities/gpu1/mig/gi2/ci0/access", "")
    _, instance = read_gpus(proc, survey=Survey((card,) if source == "nvml" else ()))
    assert instance.devices == {(195, 1), (511, 120), (511, 121)}
    assert instance.id == ("MIG-1" if source == "nvml" else f"MIG-{UUIDS[0]}/2/0")


def test_an_instance_with_no_capability_is_named_and_not_guessed(proc):
    add(proc, "0000:01:00.0", "Device Minor: 0")
    write(proc / "driver/nvidia/capabilities/gpu0/mig/gi2/ci0/access", "")
    whole, instance = read_gpus(proc)
    assert whole.problem is None and "mig-minors does not list gpu0/gi2/ci0" in instance.problem


def test_drm_nodes_go_by_pci_address(proc):
    add(proc, "0000:3B:00.0", "Device Minor: 0")
    add_adapter(proc, "0000:02:00.0", card0=0)
    add_adapter(proc, "0000:3b:00.0", card2=2, renderD129=129)
    add_adapter(proc, "simple-framebuffer.0", card1=1)
    assert [file.path for file in read_gpus(proc)[0].drm] == [
        "/dev/dri/card2",
        "/dev/dri/renderD129",
    ]
    assert inventory.fenced_ranges(root=proc.parent)[2:] == ((226, 2, 2), (226, 129, 129))


@pytest.mark.parametrize(
    ("choice", "fenced"),
    [("headless", [130, 131]), (["c1:00.0"], [129]), ([], [])],
)
def test_an_apu_or_a_display_adapter_is_fenced_only_by_name(proc, choice, fenced):
    add_adapter(proc, "0000:04:00.0", card0=0, renderD128=128)
    add_adapter(proc, "0000:c1:00.0", card1=1, renderD129=129, card1_DP_1=0)
    add_adapter(proc, "0000:d1:00.0", card2=2, renderD130=130, card2_Writeback_1=0)
    add_adapter(proc, "amdgpu_xcp_0", card3=3, renderD131=131)
    for number, (cores, location) in enumerate([(8, 0x400), (0, 0xC100), (0, 0xD100), (0, 0xD101)]):
        write(
            proc.parent / f"sys/class/kfd/kfd/topology/nodes/{number + 9}/properties",
            f"cpu_cores_count {cores}\nvendor_id 4098\nlocation_id {location}\ndomain 0\n"
            f"drm_render_minor {128 + number}\nunique_id 7\n",
        )
    found = read_gpus(proc, amd_gpus=choice)
    assert [gpu.minor for gpu in found] == fenced
    if choice == "headless":
        assert [gpu.id for gpu in found] == ["0000:d1:00.0", "0000:d1:00.0/1"]
        assert [gpu.amd for gpu in found] == [(0, 2, 2), (1, 3, 2)]


@pytest.mark.parametrize(
    ("tally", "indices"),
    [
        (None, [0, None, None, None]),
        (Tally(("0000:01:00.0", "0000:02:00.0"), failed=0), [0, None, None, 1]),
        (Tally(("0000:01:00.0", "0000:02:00.0"), failed=2), [0, 1, 2, 3]),
        (Tally(("0000:01:00.0", "0000:02:00.0"), failed=1), [0, None, None, None]),
    ],
    ids=["not asked", "both left out", "both lost", "one of each"],
)
def test_case_40_an_index_is_nvmls_or_there_is_none(proc, tally, indices):
    for at in range(4):
        identity = "Model: Unknown" if at in (1, 2) else f"GPU UUID: {UUIDS[at % 2]}"
        add(proc, f"0000:0{at}:00.0", identity, f"Device Minor: {at}")
    assert [gpu.index for gpu in read_gpus(proc, survey=Survey(tally=tally))] == indices


def test_the_nvidia_ml_py_in_use_reads_nvmls_list_of_processes_right():
    assert ctypes.sizeof(pynvml.c_nvmlProcessInfo_t) == 24
    assert hasattr(pynvml, "nvmlDeviceGetComputeRunningProcesses_v2")
