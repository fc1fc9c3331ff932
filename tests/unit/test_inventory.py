import pytest

from gpufence.node.inventory import gpu_major, read_gpus
from support.node import UUIDS


@pytest.fixture
def proc(tmp_path):
    (tmp_path / "devices").write_text("Character devices:\n195 nvidia\n")
    return tmp_path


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
def test_the_major_is_found_by_its_whole_name(proc, text, major):
    (proc / "devices").write_text(text)
    assert gpu_major(proc) == major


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
