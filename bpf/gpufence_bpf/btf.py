"""Structure offsets from the kernel's own type information (BTF)."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .errors import BpfError

KERNEL_BTF = Path("/sys/kernel/btf/vmlinux")

_MAGIC = 0xEB9F
_HEADER = struct.Struct("=HBBIIIII")
_TYPE_WORDS = 3  # name, kind and member count, size or referenced type
_MEMBER = struct.Struct("=III")  # name, type, offset in bits
_STRUCT, _UNION = 4, 5
# What follows a type's record, by kind: (bytes, bytes per member).
_TRAILERS = {
    1: (4, 0),  # int
    2: (0, 0),  # pointer
    3: (12, 0),  # array
    _STRUCT: (0, 12),
    _UNION: (0, 12),
    6: (0, 8),  # enum
    7: (0, 0),  # forward declaration
    8: (0, 0),  # typedef
    9: (0, 0),  # volatile
    10: (0, 0),  # const
    11: (0, 0),  # restrict
    12: (0, 0),  # function
    13: (0, 8),  # function prototype
    14: (4, 0),  # variable
    15: (0, 12),  # data section
    16: (0, 0),  # float
    17: (4, 0),  # declaration tag
    18: (0, 0),  # type tag
    19: (0, 12),  # 64-bit enum
}


class _Type(NamedTuple):
    kind: int
    members: int
    has_bitfields: bool
    body: int


class Btf:
    """Reads no further than a question needs: the kernel has over 100,000 types."""

    def __init__(self, data: bytes) -> None:
        if len(data) < _HEADER.size or _HEADER.unpack_from(data)[0] != _MAGIC:
            raise BpfError("the kernel's type information is not BTF")
        header, types, types_size, names, names_size = _HEADER.unpack_from(data)[3:]
        if header + max(types + types_size, names + names_size) > len(data):
            raise BpfError("the kernel's BTF is cut short")
        self._records = data[header + types :][:types_size]
        self._names = data[header + names :][:names_size]
        self._words = memoryview(self._records[: types_size // 4 * 4]).cast("I")
        self._starts = [0]  # in words: type id n is at n - 1, and the first unread one is last
        self._structs: dict[bytes, int] = {}  # their type ids

    @classmethod
    def of_kernel(cls) -> "Btf":
        try:
            return cls(KERNEL_BTF.read_bytes())
        except OSError as error:
            raise BpfError(f"cannot read {KERNEL_BTF}: {error.strerror}") from error

    def offsets(self, struct_name: str) -> dict[str, int]:
        """Each member's offset in bytes, with those of anonymous structs and unions."""
        name = struct_name.encode()
        if name not in self._structs:
            self._read_on(f"struct {struct_name}", name=name)
        return dict(self._members(self._structs[name]))

    def _members(self, struct_id: int) -> Iterator[tuple[str, int]]:
        # Each type once: C allows no name twice in a struct, so only damage repeats one.
        pending, seen = [(self._type(struct_id), 0)], {0, struct_id}
        while pending:
            parent, base = pending.pop()
            body = self._records[parent.body : parent.body + parent.members * _MEMBER.size]
            for name, type_id, bits in _MEMBER.iter_unpack(body):
                offset = base + (bits & 0xFFFFFF if parent.has_bitfields else bits) // 8
                if name:
                    yield self._name(name).decode(errors="replace"), offset
                elif type_id not in seen:
                    seen.add(type_id)
                    if (inner := self._type(type_id)).kind in (_STRUCT, _UNION):
                        pending.append((inner, offset))

    def _type(self, type_id: int) -> _Type:
        if type_id >= len(self._starts):
            self._read_on(f"type {type_id}", type_id=type_id)
        start = self._starts[type_id - 1]
        info = self._words[start + 1]
        return _Type(info >> 24 & 0x1F, info & 0xFFFF, bool(info >> 31), 4 * (start + _TYPE_WORDS))

    def _read_on(self, wanted: str, name: bytes | None = None, type_id: int | None = None) -> None:
        """Reads types until it has the wanted one. It is one plain loop, for speed."""
        words, starts, end = self._words, self._starts, len(self._words)
        at = starts[-1]
        while name not in self._structs and len(starts) - 1 != type_id:
            if at + _TYPE_WORDS > end:
                raise BpfError(f"the kernel's BTF has no {wanted}")
            start, info = at, words[at + 1]
            if (kind := info >> 24 & 0x1F) not in _TRAILERS:
                raise BpfError(f"the kernel's BTF has a type of unknown kind {kind}")
            fixed, each = _TRAILERS[kind]
            at += _TYPE_WORDS + (fixed + each * (info & 0xFFFF)) // 4
            if at > end:
                raise BpfError("the kernel's BTF is cut short")
            if kind == _STRUCT and words[start]:
                self._structs.setdefault(self._name(words[start]), len(starts))
            starts.append(at)

    def _name(self, offset: int) -> bytes:
        if (end := self._names.find(b"\0", offset)) < 0:
            raise BpfError("the kernel's BTF has a name with no end")
        return self._names[offset:end]
