"""What the kernel, the driver and NVML say of GPUs, mounts and processes."""

import asyncio
import json
import os
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpufence.node import inventory, mounts, nvml, processes

from .damage import (
    ARABIC_ONE,
    DEEP,
    HUGE_NUMBER,
    damaged,
    damaged_json,
    emptied,
    promptly,
    raw,
    write,
)

INFORMATION = "proc/driver/nvidia/gpus/{}/information"
PROPERTIES = "sys/class/kfd/kfd/topology/nodes/{}/properties"
UUIDS = st.uuids().map("GPU-{}".format)
ADDRESSES = st.tuples(st.sampled_from([0, 1, 0x2000, 0x10000]), st.integers(0, 255))
CARDS = st.lists(
    st.tuples(ADDRESSES, UUIDS, st.integers(0, 253), st.booleans()),
    max_size=4,
    unique_by=(lambda card: card[0], lambda card: card[1], lambda card: card[2]),
)


def information(uuid, minor, is_excluded=False):
    return (
        f"Model: \t\t NVIDIA A100\nGPU UUID: \t {uuid}\nBus Location: \t 0000:01:00.0\n"
        f"Device Minor: \t {minor}\nGPU Excluded:\t {'Yes' if is_excluded else 'No'}\n"
    )


def devices(major):
    return (
        f"Character devices:\n  1 mem\n{major:3} nvidia\n226 drm\n511 nvidia-caps\n\n"
        "Block devices:\n  8 sd\n"
    )


def properties(minor, unique_id=7):
    return f"vendor_id 4098\nlocation_id 49408\ndrm_render_minor {minor}\nunique_id {unique_id}\n"


# One of NVIDIA's, with a MIG instance, and one of AMD's.
UUID = "GPU-a0223334-4445-5667-899a-abbccddeeff0"
CARD, NODE = INFORMATION.format("0000:01:00.0"), PROPERTIES.format(1)
DEV, VENDOR = "sys/class/drm/renderD128/dev", "sys/devices/0000:c1:00.0/vendor"
FILES = {
    "proc/devices": devices(195),
    CARD: information(UUID, 1),
    NODE: properties(128),
    DEV: "226:128\n",
    VENDOR: "0x1002\n",
    "sys/class/kfd/kfd/topology/generation_id": "3\n",
}
MIG_FILES = {
    "proc/driver/nvidia-caps/mig-minors": "gpu1/gi2/access 120\ngpu1/gi2/ci0/access 121\n",
    "proc/driver/nvidia/capabilities/gpu1/mig/gi2/ci0/access": "",
}


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    root = tmp_path_factory.mktemp("machine")
    for name, text in (FILES | MIG_FILES).items():
        write(root / name, text)
    (root / DEV).with_name("device").symlink_to((root / VENDOR).parent)
    assert len(inventory.read_gpus(root=root)) == 3
    return root


@given(CARDS, st.integers(2, 510))
def test_nvidias_gpus_are_read_as_the_driver_lists_them(scratch, cards, major):
    write(emptied(scratch) / "proc/devices", devices(major))
    wanted = []
    for (domain, bus), uuid, minor, is_excluded in sorted(cards):
        address = f"{domain:04x}:{bus:02x}:00.0"
        write(scratch / INFORMATION.format(address), information(uuid, minor, is_excluded))
        wanted += [] if is_excluded else [(len(wanted), address, uuid, (major, minor))]
    usable = [gpu for gpu in inventory.read_gpus(root=scratch) if not gpu.problem]
    assert [(gpu.index, gpu.address, gpu.uuid, gpu.numbers) for gpu in usable] == wanted


@given(st.lists(st.integers(128, 191), max_size=4, unique=True), st.integers(1, 2**64 - 5))
def test_amds_gpus_are_read_in_the_order_of_their_nodes(scratch, minors, first_id):
    write(emptied(scratch) / "proc/devices", "")
    for at, minor in enumerate(minors):
        write(scratch / PROPERTIES.format(8 + at), properties(minor, first_id + at))
        dev = write(scratch / f"sys/class/drm/renderD{minor}/dev", f"226:{minor}\n")
        dev.with_name("device").symlink_to(f"../0000:{minor:02x}:00.0")
    found = [(gpu.numbers, int(gpu.uuid[4:], 16)) for gpu in inventory.read_gpus(root=scratch)]
    assert found == [((226, minor), first_id + at) for at, minor in enumerate(minors)]


@given(st.one_of(*(st.tuples(st.just(name), damaged(st.just(FILES[name]))) for name in FILES)))
@example(("proc/devices", "240 caf\udce9\n" + devices(195)))
@example(("proc/devices", f"{HUGE_NUMBER} nvidia\n"))
@example(("proc/devices", "4294967296 nvidia\n"))
@example((CARD, information(UUID, HUGE_NUMBER)))
@example((CARD, information(UUID, ARABIC_ONE)))
@example((NODE, properties(HUGE_NUMBER)))
@example((DEV, "226:-1\n"))
@example((DEV, "226:1_28\n"))
@example((VENDOR, "\udcff"))
@example(("sys/class/kfd/kfd/topology/generation_id", "\udcff"))
def test_a_damaged_file_gives_only_devices_that_are_named_and_fenced(machine, change):
    files = FILES | MIG_FILES | dict([change])
    for name in FILES:
        write(machine / name, files[name])
    with promptly():
        inventory.Fingerprint.take(machine)
        gpus, ranges = inventory.read_gpus(root=machine), inventory.fenced_ranges(root=machine)
    assert all(0 <= number < 2**20 for each in ranges for number in each)
    for gpu in gpus:
        source = files[DEV if gpu.amd else CARD]
        assert gpu.minor is None or re.search(rf"(?m):\s*0*{gpu.minor}\s*$", source)
        assert all(any(each.includes(*device) for each in ranges) for device in gpu.devices)


PATHS = st.text("ab -\\\t\n\r\x1c\u2028é0134", min_size=1).map("/{}".format)
MOUNTS = st.builds(
    mounts.Mount,
    st.integers(0, 2**31),
    st.just("0:27"),
    PATHS | st.just("/\udcff"),
    PATHS.map(Path),
    st.sampled_from(["cgroup2", "bpf", "fuse.a b", "fuse.x - cgroup2"]),
)


@given(st.lists(MOUNTS), st.sampled_from(["", " shared:1", " shared:1 master:2"]), PATHS)
def test_no_name_of_a_mount_changes_the_table(table, tags, source):
    def escaped(name):
        return re.sub(r"[ \t\n\\]", lambda char: f"\\{ord(char[0]):03o}", str(name))

    text = "".join(
        f"{each.id} 1 {each.device} {escaped(each.root)} {escaped(each.point)} rw{tags} - "
        f"{escaped(each.kind)} {escaped(source[2:])} rw\n"
        for each in table
    )
    with mock.patch.object(Path, "read_bytes", return_value=os.fsencode(text)):
        assert mounts.table() == table


_RENAMING = """
import ctypes, sys
for line in sys.stdin:
    ctypes.CDLL(None).prctl(15, bytes.fromhex(line), 0, 0, 0)  # PR_SET_NAME
    print(flush=True)
"""
NAME_PIECES = [
    ") ",
    "(",
    "Z ",
    "1 ",
    "\n",
    "\r",
    "\t",
    "\\",
    "\x1b",
    "\udcff",
    "Gid:",
    "PPid:",
    "0",
]


@pytest.fixture(scope="module")
def child():
    command = [sys.executable, "-c", _RENAMING]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process


def facts_when_named(child, name):
    child.stdin.write(raw(name).hex().encode() + b"\n")
    child.stdin.flush()
    child.stdout.readline()
    process = processes.identify(child.pid)
    assert processes.describe(process).isprintable()
    questions = (processes.credentials, processes.pid_in_own_namespace, processes.is_dying)
    return process, next(processes.ancestors(process)), [ask(process) for ask in questions]


@given(st.lists(st.sampled_from(NAME_PIECES), max_size=8).map("".join))
@example("\nUid:\t7\t7\t7\t7")
@example("\nSigPnd:\t100")
def test_no_name_of_a_process_changes_what_is_known_of_it(child, name):
    assert facts_when_named(child, name) == facts_when_named(child, "plain")


SMALL = st.integers(0, 253)
NVML_CARDS = st.builds(
    nvml.Card,
    st.just("00000000:0A:00.0"),
    UUIDS,
    SMALL,
    st.none() | st.tuples(st.builds(nvml.Instance, SMALL, SMALL, st.uuids().map("MIG-{}".format))),
    st.tuples(
        st.builds(
            nvml.Process, SMALL, st.none() | SMALL, st.none(), st.booleans(), st.none() | SMALL
        )
    ),
    st.none() | st.integers(0, 2**40),
)
NVML_LINES = NVML_CARDS.map(lambda card: {"card": asdict(card)}) | st.just({"failure": "lost"})
GOOD = nvml.Card("00000000:0B:00.0", UUID, 3, None, (), None)


def survey_of(*lines):
    async def start(*_, limit, **__):
        stream = asyncio.StreamReader(limit)
        stream.feed_data(raw("".join(f"{line}\n" for line in lines)))
        stream.feed_eof()
        return mock.Mock(stdout=stream, returncode=0, wait=lambda: asyncio.sleep(0, 0))

    with mock.patch.object(asyncio, "create_subprocess_exec", start):
        return asyncio.run(nvml.NvmlWorker().survey())


def line_of(card, **changes):
    return json.dumps({"card": asdict(card) | changes})


@given(st.lists(NVML_CARDS, max_size=3))
def test_nvmls_cards_arrive_as_they_were_sent(cards):
    assert survey_of("WARNING: infoROM", *map(line_of, cards)) == nvml.Survey(tuple(cards))


@given(damaged(NVML_LINES.map(json.dumps)) | damaged_json(NVML_LINES).map(json.dumps))
@example("{a warning}")
@example('{"card": 1}')
@example('{"failure": 1}')
@example('{"card": ' + DEEP)
@example(line_of(GOOD, minor=-1))
@example(line_of(GOOD, uuid="GPU-1'\n"))
def test_a_damaged_line_of_nvmls_hides_no_other_card(line):
    with promptly():
        survey = survey_of(line, line_of(GOOD))
    assert survey.cards[-1:] == (GOOD,) and all(map(str.isprintable, survey.failures))
    for card in survey.cards:
        assert survey.card(card.address, None, None) and card.minor >= 0
        # These go into CUDA_VISIBLE_DEVICES.
        for each in (card, *(card.instances or ())):
            assert re.fullmatch(r"[\w/-]+", each.uuid, re.ASCII)
