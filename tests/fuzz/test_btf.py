"""The kernel's type information."""

import struct

from hypothesis import example, given
from hypothesis import strategies as st

from gpufence_bpf.btf import Btf
from gpufence_bpf.errors import BpfError
from unit.test_btf import STRUCT, UNION, encode

from .damage import promptly

# Each member is an offset, and if it is anonymous, its own members.
OFFSETS = st.integers(0, 4096)
LAYOUTS = st.recursive(
    st.lists(st.tuples(OFFSETS, st.none()), max_size=3),
    lambda inner: st.lists(st.tuples(OFFSETS, st.none() | inner), max_size=3),
    max_leaves=5,
)
# As in linux/btf.h: the kind, its count of members, and the bytes that follow.
OTHER_KINDS = [(1, 0, 4), (2, 0, 0), (3, 0, 12), (6, 2, 16), (12, 1, 0), (13, 3, 24), (14, 0, 4)]
OTHER_KINDS += [(15, 1, 12), (17, 0, 4), (19, 2, 24)]


@st.composite
def kernels(draw):
    """BTF with a struct named task, and its members' offsets."""
    records, names, wanted = [], bytearray(b"\0task\0"), {}

    def add(layout, base, name):
        has_bitfields, members = draw(st.booleans()), b""
        for offset, inner in layout:
            bits = offset * 8 | (3 << 24 if has_bitfields else 0)
            if inner is None:
                members += struct.pack("=III", len(names), 0, bits)
                names.extend(b"m%d\0" % len(wanted))
                wanted[f"m{len(wanted)}"] = base + offset
            else:
                members += struct.pack("=III", 0, add(inner, base + offset, 0), bits)
        for kind, count, size in draw(st.lists(st.sampled_from(OTHER_KINDS), max_size=2)):
            records.append(struct.pack("=III", 1, kind << 24 | count, 0) + b"\xff" * size)
        kind = STRUCT if name else draw(st.sampled_from([STRUCT, UNION]))
        info = has_bitfields << 31 | kind << 24 | len(layout)
        records.append(struct.pack("=III", name, info, 0) + members)
        return len(records)

    add(draw(LAYOUTS), 0, 1)
    types = b"".join(records)
    header = struct.pack("=HBBIIIII", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(names))
    return header + types + names, wanted


def overwritten(kernel, changes):
    data = bytearray(kernel[0])
    for place, value in changes:
        data[place % len(data)] = value
    return bytes(data)


def nested(depth, width):
    levels = ((STRUCT, "" if at else "task", [("", at + 2, 0)] * width) for at in range(depth))
    return encode(*levels, (STRUCT, "", [("m0", 0, 0)]))


CHANGES = st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 255)), min_size=1, max_size=4)


@given(kernels())
def test_a_struct_gives_its_offsets(kernel):
    assert Btf(kernel[0]).offsets("task") == kernel[1]


@given(st.builds(overwritten, kernels(), CHANGES))
@example(nested(depth=2000, width=1))
@example(nested(depth=40, width=2))
@example(encode((STRUCT, "task", [("credentials", 0, 8)]))[:-1] + b"x")
def test_damage_gives_no_member_that_is_not_named(data):
    with promptly(BpfError):
        for name in Btf(data).offsets("task"):
            assert "\ufffd" in name or name.encode() + b"\0" in data
