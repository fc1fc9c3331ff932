"""The guard's registers and stack, and the steps that all of its parts take."""

from collections.abc import Iterator

from .asm import (
    Helper,
    Line,
    Register,
    Size,
    call,
    compute,
    jump_if,
    load,
    load_map,
    move,
    stack_address,
)
from .maps import MapSpec

R0, R1, R2, R3, R4 = Register.R0, Register.R1, Register.R2, Register.R3, Register.R4
FP = Register.FP
# Helper calls preserve these. Each part may use the first three as it likes.
R6, R7, R8, VERDICT = Register.R6, Register.R7, Register.R8, Register.R9

# The stack holds one denial key. The keys of most other maps are slices of it.
KEY_CGROUP, KEY_MAJOR, KEY_MINOR, KEY_UID, KEY_PADDING = -24, -16, -12, -8, -4
SCRATCH = -32


def read_kernel(size: Size, offset: int) -> Iterator[Line]:
    """r0 = *(r0 + offset), with a copy at SCRATCH."""
    yield from copy_from_kernel(SCRATCH, size.bytes, offset)
    yield load(size, R0, FP, SCRATCH)


def copy_from_kernel(place: int, count: int, offset: int) -> Iterator[Line]:
    """Copies bytes from r0 + offset to the stack.

    A failed read gives zero, which is root's uid, so it ends the search instead.
    """
    yield move(R3, R0)
    yield compute(R3, "+=", offset)
    yield move(R2, count)
    yield from stack_address(R1, place)
    yield call(Helper.PROBE_READ_KERNEL)
    yield jump_if(R0, "!=", 0, "count")


def look_up(spec: MapSpec, key: int) -> Iterator[Line]:
    yield load_map(R1, spec.name)
    yield from stack_address(R2, key)
    yield call(Helper.MAP_LOOKUP_ELEM)
