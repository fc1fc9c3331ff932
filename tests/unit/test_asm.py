import pytest

from gpufence_bpf import program
from gpufence_bpf.asm import (
    Comment,
    Helper,
    Label,
    Register,
    Size,
    assemble,
    atomic_add,
    call,
    disassemble,
    jump,
    jump_if,
    leave,
    load,
    load_map,
    move,
    store,
)
from gpufence_bpf.features import Features

R0, R1, R2, FP = Register.R0, Register.R1, Register.R2, Register.FP
LOOP = [
    Label("top"),
    Comment("a map takes two slots"),
    jump_if(R0, "==", 0, "out"),
    load_map(R1, "grants"),
    jump("top"),
    Label("out"),
    leave(),
]


@pytest.mark.parametrize(
    ("instruction", "encoding"),
    [
        (move(R0, 1), "b7 00 0000 01000000"),
        (move(R2, FP), "bf a2 0000 00000000"),
        (load(Size.U32, R2, R1, 4), "61 12 0400 00000000"),
        (store(Size.U64, FP, -8, R0), "7b 0a f8ff 00000000"),
        (store(Size.U32, FP, -4, -1), "62 0a fcff ffffffff"),
        (atomic_add(Size.U64, R0, 0, R1), "db 10 0000 00000000"),
        (call(Helper.MAP_LOOKUP_ELEM), "85 00 0000 01000000"),
    ],
)
def test_encoding(instruction, encoding):
    assert assemble([instruction], {}) == bytes.fromhex(encoding)


def test_labels_and_maps_bind_late():
    assert assemble(LOOP, {"grants": 7}) == bytes.fromhex(
        "15 00 0300 00000000  18 11 0000 07000000 0000000000000000"
        "05 00 fcff 00000000  95 00 0000 00000000"
    )


def test_disassembly():
    assert disassemble(LOOP).splitlines() == [
        "top:",
        "      ; a map takes two slots",
        "   0: if r0 == 0 goto out",
        "   1: r1 = map[grants]",
        "   3: goto top",
        "out:",
        "   4: exit",
    ]


@pytest.mark.parametrize(
    ("lines", "words"),
    [([jump("a")], "label a is not"), ([Label("a")] * 2, "twice"), ([load_map(R1, "m")], "map m")],
)
def test_mistakes_are_named(lines, words):
    with pytest.raises(ValueError, match=words):
        assemble(lines, {})


def test_another_device_costs_four_instructions_and_no_lookup():
    policy = program.Policy((program.DeviceRange(195, 0, 253),))
    listing = disassemble(
        program.build(policy, Features(None, None), program.Host(1, 1))
    ).splitlines()
    assert listing[1:4] == [
        "   0: r2 = *(u32 *)(r1 + 4)",
        "   1: r3 = *(u32 *)(r1 + 8)",
        "   2: if r2 != 195 goto outside_range_0",
    ]
    assert listing[6:8] == ["outside_range_0:", "   5: goto allow"]
