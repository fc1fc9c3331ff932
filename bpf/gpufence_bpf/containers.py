"""The part of the guard that tells whether the caller is in a container.

There are two signs, and gpufence.node.containers reads the same two from /proc. An engine names a
container's cgroup after its id, even if the container shares the host's namespaces. Any other
container has both a pid namespace and a root directory of its own. Either of those alone is no
sign, since systemd gives them to services.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .asm import (
    Helper,
    Label,
    Line,
    Register,
    Size,
    call,
    compute,
    jump,
    jump_if,
    load,
    move,
    stack_address,
    store,
)
from .features import ContainerOffsets
from .frame import FP, R0, R1, R2, R3, R6, R7, R8, SCRATCH, copy_from_kernel, look_up, read_kernel
from .maps import EXEMPT_CONTAINERS

_ID_DIGITS = EXEMPT_CONTAINERS.key.size
_MOST_CGROUPS, _MOST_NAMESPACES = 16, 32  # searched from the caller upwards
_NAME_BYTES = 256
_EACH_BYTE = 0x01010101

_STEP, _PLACE, _NAME_END = R6, R7, R8
# On the stack, below what all parts share.
_HAS_ID, _NAME_START = SCRATCH - 8, SCRATCH - 16
_ID = _NAME_START - _ID_DIGITS
_NAME = _ID - _NAME_BYTES


class Host(NamedTuple):
    """What counts as outside every container. The whole node may itself be inside one."""

    root_cgroup_id: int
    pid_namespace: int

    @classmethod
    def ours(cls, root_cgroup: Path) -> "Host":
        return cls(root_cgroup.stat().st_ino, os.stat("/proc/self/ns/pid").st_ino)


def find_ids(at: ContainerOffsets, host: Host, if_exempt: str) -> Iterator[Line]:
    """Looks for containers' ids in the names of the caller's cgroups, for `if_in_container`."""
    yield store(Size.U64, FP, _HAS_ID, 0)
    yield call(Helper.GET_CURRENT_TASK)
    yield from _follow(*at.task_to_cgroup)
    yield move(_STEP, 0)
    yield Label("next_cgroup")
    yield move(_PLACE, R0)
    yield from _follow(at.cgroup_to_node, at.node_id)
    yield from _constant(R1, host.root_cgroup_id)
    yield jump_if(R0, "==", R1, "no_more_cgroups")
    yield from _copy_id(at, otherwise="parent_cgroup")
    yield store(Size.U64, FP, _HAS_ID, 1)
    yield from look_up(EXEMPT_CONTAINERS, _ID)
    yield jump_if(R0, "==", 0, "parent_cgroup")
    # A user can give a cgroup of their own any name. Root's have no attributes, or uid 0.
    yield move(R0, _PLACE)
    yield from _follow(at.cgroup_to_node, at.node_attributes)
    yield jump_if(R0, "==", 0, if_exempt)
    yield from read_kernel(Size.U32, at.attributes_uid)
    yield jump_if(R0, "==", 0, if_exempt)
    yield Label("parent_cgroup")
    yield move(R0, _PLACE)
    yield from _follow(at.cgroup_parent)
    yield compute(_STEP, "+=", 1)
    yield jump_if(_STEP, "<", _MOST_CGROUPS, "next_cgroup")
    yield Label("no_more_cgroups")


def if_in_container(at: ContainerOffsets, host: Host, target: str) -> Iterator[Line]:
    yield load(Size.U64, R0, FP, _HAS_ID)
    yield jump_if(R0, "!=", 0, target)
    yield from _find_hosts_pid_namespace(at, host, unless_below="on_host")
    yield move(R0, _PLACE)
    yield from _follow(at.namespace_init, *at.task_to_root)
    yield move(_PLACE, R0)
    yield call(Helper.GET_CURRENT_TASK)
    yield from _follow(*at.task_to_root)
    yield jump_if(R0, "!=", _PLACE, target)
    yield Label("on_host")


def _copy_id(at: ContainerOffsets, otherwise: str) -> Iterator[Line]:
    """Copies the id that ends a cgroup's name, as in ID, libpod-ID and docker-ID.scope."""
    yield move(R0, _PLACE)
    yield from _follow(at.cgroup_to_node, at.node_name)
    yield store(Size.U64, FP, _NAME_START, R0)
    yield move(_NAME_END, R0)
    yield move(R3, R0)
    yield move(R2, _NAME_BYTES)
    yield from stack_address(R1, _NAME)
    yield call(Helper.PROBE_READ_KERNEL_STR)  # only for its length, with the NUL
    yield compute(_NAME_END, "+=", R0)
    yield compute(_NAME_END, "+=", -1)
    yield from _unless_ends_in(b".scope", "no_suffix")
    yield compute(_NAME_END, "+=", -len(".scope"))
    yield Label("no_suffix")
    yield from _unless_has_room(_ID_DIGITS, otherwise)
    yield compute(_NAME_END, "+=", -_ID_DIGITS)
    # The monitor of podman and CRI-O is on the host, and runs NVIDIA's hook.
    yield from _unless_ends_in(b"-conmon-", "not_a_monitor")
    yield jump(otherwise)
    yield Label("not_a_monitor")
    yield move(R0, _NAME_END)
    yield from copy_from_kernel(_ID, _ID_DIGITS, 0)
    yield from _unless_all_hexadecimal(otherwise)


def _unless_has_room(count: int, target: str) -> Iterator[Line]:
    yield load(Size.U64, R0, FP, _NAME_START)
    yield compute(R0, "+=", count)
    yield jump_if(R0, ">", _NAME_END, target)


def _unless_ends_in(text: bytes, target: str) -> Iterator[Line]:
    yield from _unless_has_room(len(text), target)
    yield store(Size.U64, FP, SCRATCH, 0)
    yield move(R0, _NAME_END)
    yield from copy_from_kernel(SCRATCH, len(text), -len(text))
    yield load(Size.U64, R0, FP, SCRATCH)
    yield from _constant(R1, int.from_bytes(text, "little"))
    yield jump_if(R0, "!=", R1, target)


def _unless_all_hexadecimal(target: str) -> Iterator[Line]:
    """Tests four bytes at a time, with no branch for the verifier to follow.

    Adding 0x80 - BOUND to an ASCII byte sets its top bit if it has reached BOUND. A digit has
    reached an odd number of the four bounds.
    """
    yield move(R3, -1)
    for place in range(_ID, _ID + _ID_DIGITS, 4):
        yield load(Size.U32, R0, FP, place)
        yield move(R2, R0)
        yield compute(R2, "^=", -1)
        yield compute(R3, "&=", R2)  # it is ASCII
        yield move(R2, 0)
        for bound in (ord("0"), ord("9") + 1, ord("a"), ord("f") + 1):
            yield move(R1, R0)
            yield compute(R1, "+=", (0x80 - bound) * _EACH_BYTE)
            yield compute(R2, "^=", R1)
        yield compute(R3, "&=", R2)
    yield compute(R3, ">>=", 7)
    yield compute(R3, "&=", _EACH_BYTE)
    yield jump_if(R3, "!=", _EACH_BYTE, target)


def _find_hosts_pid_namespace(
    at: ContainerOffsets, host: Host, unless_below: str
) -> Iterator[Line]:
    """Leaves it in _PLACE, if the caller's own namespace lies below it."""
    yield call(Helper.GET_CURRENT_TASK)
    yield from _follow(at.task_pid)
    yield move(_PLACE, R0)
    yield from read_kernel(Size.U32, at.pid_level)
    yield compute(R0, "*=", at.pid_number_bytes)
    yield compute(R0, "+=", _PLACE)
    yield from _follow(at.pid_first_namespace)
    yield move(_PLACE, R0)
    yield move(_STEP, 0)
    yield Label("next_namespace")
    yield move(R0, _PLACE)
    yield from _follow(at.namespace_parent)
    yield jump_if(R0, "==", 0, unless_below)
    yield compute(_STEP, "+=", 1)
    yield jump_if(_STEP, ">", _MOST_NAMESPACES, unless_below)
    yield move(_PLACE, R0)
    yield from read_kernel(Size.U32, at.namespace_inode)
    yield from _constant(R1, host.pid_namespace)
    yield jump_if(R0, "!=", R1, "next_namespace")


def _follow(*offsets: int) -> Iterator[Line]:
    for offset in offsets:
        yield from read_kernel(Size.U64, offset)


def _constant(register: Register, value: int) -> Iterator[Line]:
    """Builds a 64-bit number from pieces, since an instruction holds only 31 bits and a sign."""
    yield move(register, value >> 60)
    for shift in (30, 0):
        yield compute(register, "<<=", 30)
        yield compute(register, "+=", value >> shift & (1 << 30) - 1)
