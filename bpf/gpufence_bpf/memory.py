"""Reads kernel memory, for lists that are too long for a loop that the verifier accepts."""

from . import syscalls
from .asm import (
    Helper,
    Label,
    Line,
    Register,
    Size,
    assemble,
    call,
    jump_if,
    leave,
    load,
    load_map,
    move,
    stack_address,
    store,
)

_ARRAY = 2
_PIECE_BYTES = 2048
_ONLY_KEY = bytes(4)

R0, R1, R2, R3, FP = Register.R0, Register.R1, Register.R2, Register.R3, Register.FP
ARGUMENTS = Register.R6

# Copies (address, size) into the map's one value, and returns 0 if that worked.
_COPY: list[Line] = [
    move(ARGUMENTS, R1),
    store(Size.U32, FP, -4, 0),
    load_map(R1, "piece"),
    *stack_address(R2, -4),
    call(Helper.MAP_LOOKUP_ELEM),
    jump_if(R0, "==", 0, "fail"),
    move(R1, R0),
    load(Size.U64, R2, ARGUMENTS, 8),
    jump_if(R2, ">", _PIECE_BYTES, "fail"),
    load(Size.U64, R3, ARGUMENTS, 0),
    call(Helper.PROBE_READ_KERNEL),
    leave(),
    Label("fail"),
    move(R0, 1),
    leave(),
]


class UnreadableError(Exception):
    """A pointer led nowhere, because what it was part of has changed."""


class KernelMemory:
    """Takes no lock, so what it reads may be stale. Use it from one thread at a time."""

    def __init__(self) -> None:
        shape = syscalls.MapShape(_ARRAY, len(_ONLY_KEY), _PIECE_BYTES)
        self._piece = syscalls.map_create("gpufence_piece", shape, 1)
        code = assemble(_COPY, {"piece": self._piece})
        self._copy = syscalls.program_load("gpufence_read", code, syscalls.ON_DEMAND)

    def read(self, address: int, size: int) -> bytes:
        pieces = []
        for start in range(address, address + size, _PIECE_BYTES):
            length = min(address + size - start, _PIECE_BYTES)
            if start >> 64 or syscalls.program_run(self._copy, start, length):
                raise UnreadableError
            piece = syscalls.map_lookup(self._piece, _ONLY_KEY, _PIECE_BYTES) or b""
            pieces.append(piece[:length])
        return b"".join(pieces)

    def number(self, address: int, size: int = 8) -> int:
        return int.from_bytes(self.read(address, size), "little")

    def pointers(self, address: int, count: int) -> set[int]:
        """The distinct pointers in an array, without NULL."""
        return set(memoryview(self.read(address, 8 * count)).cast("Q")) - {0}
