"""The guard's five rules, as an eBPF program. It runs at each open or access of a device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from . import containers
from .asm import (
    Comment,
    Helper,
    Label,
    Line,
    Size,
    atomic_add,
    call,
    compute,
    jump,
    jump_if,
    leave,
    load,
    load_map,
    move,
    stack_address,
    store,
)
from .containers import Host
from .features import CgroupOffsets, Features
from .frame import (
    FP,
    KEY_CGROUP,
    KEY_MAJOR,
    KEY_MINOR,
    KEY_PADDING,
    KEY_UID,
    R0,
    R1,
    R2,
    R3,
    R4,
    R6,
    R7,
    R8,
    SCRATCH,
    VERDICT,
    look_up,
    read_kernel,
)
from .maps import DENIALS, EXEMPT_CGROUPS, EXEMPT_UIDS, GRANTS, LEASED, SPARED, WATCHED, MapSpec

# Ancestors are searched from the root down, so this bounds how deep a lease's own cgroup
# may lie, and not how deep a job may go below it.
MAX_LEVELS = 64
# The real gid of a process that only asks what another could open. It changes no verdict, and keeps
# the denial from being counted against that process.
PROBE_GID = 0x7FFF_FFFE

LEVEL, OWN_CGROUP, OWN_LEVEL = R6, R7, R8

# struct bpf_cgroup_dev_ctx; access_type is (access << 16) | device type
CTX_ACCESS_TYPE, CTX_MAJOR, CTX_MINOR = 0, 4, 8
CHARACTER_DEVICE, ACCESS_MKNOD = 2, 1
DENY, ALLOW = 0, 1
ONLY_IF_ABSENT = 1  # BPF_NOEXIST


class DeviceRange(NamedTuple):
    """A run of minors under one major, which the guard fences."""

    major: int
    first_minor: int
    last_minor: int


@dataclass(frozen=True)
class Policy:
    """What is compiled in, so that a device outside the fence costs no map lookup."""

    fenced: tuple[DeviceRange, ...]
    audit: bool = False
    stops_at_containers: bool = False  # whether a user's exemption does


def build(policy: Policy, features: Features, host: Host) -> list[Line]:
    walk = features.walk
    return [
        Comment("1. not a fenced device, or a pure mknod: allow"),
        *_allow_unless_fenced(policy.fenced),
        Comment("2. granted to the caller's cgroup or an ancestor: allow"),
        *_if_any_ancestor_in(GRANTS, "allow", walk),
        Comment("3. inside a lease: deny, root included; a watched lease is only counted"),
        *_if_any_ancestor_in(LEASED, "count_in_lease", walk),
        *_if_any_ancestor_in(WATCHED, "count_in_watched_lease", walk),
        move(VERDICT, ALLOW if policy.audit else DENY),
        Comment("4. in an exempt cgroup or container, or an exempt user on the host: allow"),
        *_if_any_ancestor_in(EXEMPT_CGROUPS, "allow", walk),
        *(containers.find_ids(features.containers, host, "allow") if features.containers else ()),
        *_count_unless_exempt_user(features),
        *(_count_if_in_container(features, host) if policy.stops_at_containers else ()),
        jump("allow"),
        Comment("5. count it, and deny unless auditing"),
        *_count_denial(),
        move(R0, VERDICT),
        leave(),
        Label("allow"),
        move(R0, ALLOW),
        leave(),
    ]


def _allow_unless_fenced(fenced: tuple[DeviceRange, ...]) -> Iterator[Line]:
    yield load(Size.U32, R2, R1, CTX_MAJOR)
    yield load(Size.U32, R3, R1, CTX_MINOR)
    for number, devices in enumerate(fenced):
        outside = f"outside_range_{number}"
        yield jump_if(R2, "!=", devices.major, outside)
        yield jump_if(R3, "<", devices.first_minor, outside)
        yield jump_if(R3, "<=", devices.last_minor, "in_range")
        yield Label(outside)
    yield jump("allow")
    yield Label("in_range")
    yield load(Size.U32, R4, R1, CTX_ACCESS_TYPE)
    yield move(R0, R4)
    yield compute(R0, "&=", 0xFFFF)
    yield jump_if(R0, "!=", CHARACTER_DEVICE, "allow")
    # Container runtimes create nodes that they never open, and fail if they cannot.
    yield compute(R4, ">>=", 16)
    yield jump_if(R4, "==", ACCESS_MKNOD, "allow")
    yield store(Size.U32, FP, KEY_MAJOR, R2)
    yield store(Size.U32, FP, KEY_MINOR, R3)
    yield move(VERDICT, DENY)


def _if_any_ancestor_in(spec: MapSpec, target: str, walk: CgroupOffsets | None) -> Iterator[Line]:
    again, done = f"next_in_{spec.name}", f"not_in_{spec.name}"
    if walk:
        yield from _find_own_cgroup(walk)
    yield move(LEVEL, 0)
    yield Label(again)
    yield from _ancestor_by_walk(walk, done) if walk else _ancestor_by_helper(done)
    yield store(Size.U64, FP, KEY_CGROUP, R0)
    yield from look_up(spec, KEY_CGROUP)
    yield jump_if(R0, "!=", 0, target)
    yield compute(LEVEL, "+=", 1)
    yield jump_if(LEVEL, "<", MAX_LEVELS, again)
    yield Label(done)


def _ancestor_by_helper(past_the_end: str) -> Iterator[Line]:
    yield move(R1, LEVEL)
    yield call(Helper.GET_CURRENT_ANCESTOR_CGROUP_ID)
    yield jump_if(R0, "==", 0, past_the_end)


def _find_own_cgroup(walk: CgroupOffsets) -> Iterator[Line]:
    yield call(Helper.GET_CURRENT_TASK)
    yield from read_kernel(Size.U64, walk.cgroups)
    yield from read_kernel(Size.U64, walk.dfl_cgrp)
    yield move(OWN_CGROUP, R0)
    yield from read_kernel(Size.U32, walk.level)
    yield move(OWN_LEVEL, R0)


def _ancestor_by_walk(walk: CgroupOffsets, past_the_end: str) -> Iterator[Line]:
    """What the helper does, for kernels that do not offer it to device programs."""
    yield jump_if(LEVEL, ">", OWN_LEVEL, past_the_end)
    yield move(R0, LEVEL)
    yield compute(R0, "<<=", 3)
    yield compute(R0, "+=", OWN_CGROUP)
    for offset in (walk.ancestors, *walk.to_id):
        yield from read_kernel(Size.U64, offset)


def _count_unless_exempt_user(features: Features) -> Iterator[Line]:
    yield call(Helper.GET_CURRENT_UID_GID)
    yield store(Size.U32, FP, KEY_UID, R0)
    yield from look_up(EXEMPT_UIDS, KEY_UID)
    yield jump_if(R0, "==", 0, "count")
    if features.credentials:
        # Schedulers open a job's input and output with real uid 0, and hand the descriptor on.
        yield call(Helper.GET_CURRENT_TASK)
        yield from read_kernel(Size.U64, features.credentials.cred)
        yield from read_kernel(Size.U32, features.credentials.fsuid)
        yield from look_up(EXEMPT_UIDS, SCRATCH)
        yield jump_if(R0, "==", 0, "count")


def _count_if_in_container(features: Features, host: Host) -> Iterator[Line]:
    assert features.containers
    yield from _if_any_ancestor_in(SPARED, "allow", features.walk)
    yield from containers.if_in_container(features.containers, host, "count")


def _count_denial() -> Iterator[Line]:
    yield Label("count")
    yield call(Helper.GET_CURRENT_CGROUP_ID)
    yield store(Size.U64, FP, KEY_CGROUP, R0)
    yield jump("count_in_lease")
    yield Label("count_in_watched_lease")
    yield move(VERDICT, ALLOW)
    # The search has left the lease's cgroup in the key, so a job's sub-cgroups add no entries.
    yield Label("count_in_lease")
    yield call(Helper.GET_CURRENT_UID_GID)
    yield store(Size.U32, FP, KEY_UID, R0)
    yield compute(R0, ">>=", 32)
    yield jump_if(R0, "==", PROBE_GID, "counted")
    yield store(Size.U32, FP, KEY_PADDING, 0)
    yield from look_up(DENIALS, KEY_CGROUP)
    yield jump_if(R0, "!=", 0, "increment")
    # Insert a zero and look again, so that two CPUs that both missed are both counted.
    yield store(Size.U64, FP, SCRATCH, 0)
    yield load_map(R1, DENIALS.name)
    yield from stack_address(R2, KEY_CGROUP)
    yield from stack_address(R3, SCRATCH)
    yield move(R4, ONLY_IF_ABSENT)
    yield call(Helper.MAP_UPDATE_ELEM)
    yield from look_up(DENIALS, KEY_CGROUP)
    yield jump_if(R0, "==", 0, "counted")
    yield Label("increment")
    yield move(R1, 1)
    yield atomic_add(Size.U64, R0, 0, R1)
    yield Label("counted")
