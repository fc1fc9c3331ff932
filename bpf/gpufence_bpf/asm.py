"""A small eBPF assembler. Instructions are values, jumps go to labels, maps bind by name."""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum


class Register(Enum):
    """One of eBPF's registers."""

    R0, R1, R2, R3, R4, R5, R6, R7, R8, R9, FP = range(11)

    def __str__(self) -> str:
        return self.name.lower()


class Size(IntEnum):
    """The width of a load or a store, as its opcode has it."""

    U8 = 0x10
    U16 = 0x08
    U32 = 0x00
    U64 = 0x18

    @property
    def bytes(self) -> int:
        return int(self.name[1:]) // 8


class Helper(IntEnum):
    """A kernel function that a program can call, by its number."""

    MAP_LOOKUP_ELEM = 1
    MAP_UPDATE_ELEM = 2
    GET_CURRENT_UID_GID = 15
    GET_CURRENT_TASK = 35
    GET_CURRENT_CGROUP_ID = 80
    PROBE_READ_KERNEL = 113
    PROBE_READ_KERNEL_STR = 115
    GET_CURRENT_ANCESTOR_CGROUP_ID = 123
    SEQ_WRITE = 127


# An opcode is a class, ORed with an operation and a source, or with a mode and a size.
_LD, _LDX, _ST, _STX, _JMP, _ALU64 = 0x00, 0x01, 0x02, 0x03, 0x05, 0x07
_FROM_REGISTER = 0x08
_MEMORY, _ATOMIC = 0x60, 0xC0
_CALL, _EXIT = 0x80, 0x90
_ARITHMETIC = {"=": 0xB0, "+=": 0x00, "*=": 0x20, "&=": 0x50, "^=": 0xA0, "<<=": 0x60, ">>=": 0x70}
_COMPARISONS = {"==": 0x10, "!=": 0x50, ">": 0x20, "<": 0xA0, "<=": 0xB0}  # unsigned
_SOURCE_IS_MAP_FD = 1
_ENCODING = struct.Struct("<BBhi")

Operand = Register | int


@dataclass(frozen=True)
class Instruction:
    """One eBPF instruction, with its text for the listing."""

    text: str
    opcode: int
    dst: int = 0
    src: int = 0
    offset: int = 0
    immediate: int = 0
    target: str | None = None  # a label, which becomes the offset
    map: str | None = None  # a map's name, which becomes the immediate

    @property
    def slots(self) -> int:
        return 1 if self.map is None else 2


@dataclass(frozen=True)
class Label:
    """A place that a jump can go to."""

    name: str


@dataclass(frozen=True)
class Comment:
    """A line for the listing. It makes no code."""

    text: str


Line = Instruction | Label | Comment


def _binary(
    text: str, opcode: int, dst: Register, src: Operand, target: str | None = None
) -> Instruction:
    if isinstance(src, Register):
        return Instruction(text, opcode | _FROM_REGISTER, dst.value, src.value, target=target)
    return Instruction(text, opcode, dst.value, immediate=src, target=target)


def _place(size: Size, base: Register, offset: int) -> str:
    return f"*({size.name.lower()} *)({base} {'-' if offset < 0 else '+'} {abs(offset)})"


def compute(dst: Register, operator: str, src: Operand) -> Instruction:
    return _binary(f"{dst} {operator} {src}", _ALU64 | _ARITHMETIC[operator], dst, src)


def move(dst: Register, src: Operand) -> Instruction:
    return compute(dst, "=", src)


def load(size: Size, dst: Register, base: Register, offset: int) -> Instruction:
    text = f"{dst} = {_place(size, base, offset)}"
    return Instruction(text, _LDX | _MEMORY | size, dst.value, base.value, offset)


def store(size: Size, base: Register, offset: int, src: Operand) -> Instruction:
    text = f"{_place(size, base, offset)} = {src}"
    if isinstance(src, Register):
        return Instruction(text, _STX | _MEMORY | size, base.value, src.value, offset)
    return Instruction(text, _ST | _MEMORY | size, base.value, offset=offset, immediate=src)


def atomic_add(size: Size, base: Register, offset: int, src: Register) -> Instruction:
    text = f"lock {_place(size, base, offset)} += {src}"
    return Instruction(text, _STX | _ATOMIC | size, base.value, src.value, offset)


def load_map(dst: Register, name: str) -> Instruction:
    text = f"{dst} = map[{name}]"
    return Instruction(text, _LD | Size.U64, dst.value, _SOURCE_IS_MAP_FD, map=name)


def stack_address(register: Register, offset: int) -> list[Instruction]:
    return [move(register, Register.FP), compute(register, "+=", offset)]


def jump(target: str) -> Instruction:
    return Instruction(f"goto {target}", _JMP, target=target)


def jump_if(left: Register, comparison: str, right: Operand, target: str) -> Instruction:
    text = f"if {left} {comparison} {right} goto {target}"
    return _binary(text, _JMP | _COMPARISONS[comparison], left, right, target)


def call(helper: Helper) -> Instruction:
    return Instruction(f"call {helper.name.lower()}", _JMP | _CALL, immediate=helper)


def leave() -> Instruction:
    return Instruction("exit", _JMP | _EXIT)


def _numbered(lines: Iterable[Line]) -> list[tuple[int, Line]]:
    numbered, position = [], 0
    for line in lines:
        numbered.append((position, line))
        if isinstance(line, Instruction):
            position += line.slots
    return numbered


def assemble(lines: Iterable[Line], map_fds: Mapping[str, int]) -> bytes:
    numbered = _numbered(lines)
    labels: dict[str, int] = {}
    for position, line in numbered:
        if isinstance(line, Label):
            if line.name in labels:
                raise ValueError(f"label {line.name} is defined twice")
            labels[line.name] = position

    code = bytearray()
    for position, line in numbered:
        if not isinstance(line, Instruction):
            continue
        if line.target is not None and line.target not in labels:
            raise ValueError(f"label {line.target} is not defined")
        if line.map is not None and line.map not in map_fds:
            raise ValueError(f"map {line.map} is not bound")
        offset = line.offset if line.target is None else labels[line.target] - position - 1
        immediate = line.immediate if line.map is None else map_fds[line.map]
        encoded = _ENCODING.pack(line.opcode, line.src << 4 | line.dst, offset, immediate)
        code += encoded.ljust(line.slots * _ENCODING.size, b"\0")
    return bytes(code)


def disassemble(lines: Iterable[Line]) -> str:
    """A listing whose instruction numbers match the verifier's log."""
    listing = []
    for position, line in _numbered(lines):
        if isinstance(line, Label):
            listing.append(f"{line.name}:")
        elif isinstance(line, Comment):
            listing.append(f"      ; {line.text}")
        else:
            listing.append(f"{position:4}: {line.text}")
    return "\n".join(listing)
