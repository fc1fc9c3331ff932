import contextlib
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufence_bpf.btf import Btf
from gpufence_bpf.errors import BpfError
from gpufence_bpf.features import CgroupOffsets

FORWARD, STRUCT, UNION = 7, 4, 5


def encode(*types):
    """Each type is (kind, name, members), and each member (name, type id, byte offset)."""
    names, records = bytearray(b"\0"), b""

    def intern(name):
        names.extend(name.encode() + b"\0")
        return len(names) - len(name) - 1 if name else 0

    for kind, name, members in types:
        records += struct.pack("=III", intern(name), kind << 24 | len(members), 0)
        for member, type_id, offset in members:
            records += struct.pack("=III", intern(member), type_id, offset * 8)
    header = struct.pack("=HBBIIIII", 0xEB9F, 1, 0, 24, 0, len(records), len(records), len(names))
    return header + records + names


def kernel(*cgroup_members):
    return encode(
        (FORWARD, "cgroup", []),
        (STRUCT, "task_struct", [("cgroups", 0, 2000)]),
        (STRUCT, "css_set", [("dfl_cgrp", 0, 120)]),
        (STRUCT, "cgroup", [("level", 0, 200), ("kn", 0, 256), *cgroup_members]),
        (STRUCT, "kernfs_node", [("id", 0, 104)]),
        (UNION, "", [("ancestors", 0, 8)]),
    )


def test_an_array_of_ancestor_ids():
    offsets = CgroupOffsets.read(Btf(kernel(("ancestor_ids", 0, 900))))
    assert offsets == CgroupOffsets(2000, 120, 200, 900, ())


def test_an_array_of_ancestors_inside_an_anonymous_union():
    offsets = CgroupOffsets.read(Btf(kernel(("", 6, 900))))
    assert offsets == CgroupOffsets(2000, 120, 200, 908, (256, 104))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not BTF"),
        (kernel()[:-20], "cut short"),
        (kernel(), "no member ancestors"),
        (encode((STRUCT, "other", [])), "no struct cgroup"),
        (encode((31, "future", [])), "unknown kind 31"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_missing_is_named(data, words):
    with pytest.raises(BpfError, match=words):
        CgroupOffsets.read(Btf(data))


@given(st.dictionaries(st.integers(0, 190), st.integers(0, 255), max_size=6))
def test_damage_gives_offsets_or_one_kind_of_error(damage):
    data = bytearray(kernel(("", 6, 900)))
    for position, value in damage.items():
        data[position] = value
    with contextlib.suppress(BpfError):
        assert CgroupOffsets.read(Btf(bytes(data))).level >= 0
