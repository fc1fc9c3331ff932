"""Structure offsets from the kernel's own type information (BTF)."""

import struct
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .errors import BpfError

KERNEL_BTF = Path("/sys/kernel/btf/vmlinux")

_MAGIC = 0xEB9F
_HEADER = struct.Struct("=HBBIIIII")
_TYPE_WORDS = 3  # name, kind and member count, size or referenced type
_WORDS_AT_ONCE = 256
_MEMBER = struct.Struct("=III")  # name, type, offset in bits
_STRUCT, _UNION, _FUNCTION = 4, 5, 12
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
    _FUNCTION: (0, 0),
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
        # No copies of these megabytes, since the allocator would keep their memory for good.
        self._data = data
        self._names_start, self._names_end = header + names, header + names + names_size
        self._records = memoryview(data)[header + types :][:types_size]
        self._words = self._records[: types_size // 4 * 4].cast("I")
        # In words: type id n is at n - 1, and the first unread one is last.
        self._starts = array("I", [0])
        # For each kind, its types' ids and the offsets of their names. Nor is there an object for
        # each type, for the same reason.
        self._named = {kind: (array("I"), array("I")) for kind in (_STRUCT, _FUNCTION)}
        self._ids: dict[tuple[int, str], int] = {}

    @classmethod
    def of_kernel(cls) -> "Btf":
        try:
            return cls(KERNEL_BTF.read_bytes())
        except OSError as error:
            raise BpfError(f"cannot read {KERNEL_BTF}: {error.strerror}") from error

    def offsets(self, struct_name: str) -> dict[str, int]:
        """Each member's offset in bytes, with those of anonymous structs and unions."""
        return dict(self._members(self._id(_STRUCT, struct_name, f"struct {struct_name}")))

    def offset(self, struct_name: str, member: str) -> int:
        offsets = self.offsets(struct_name)
        if member not in offsets:
            raise BpfError(f"the kernel's struct {struct_name} has no member {member}")
        return offsets[member]

    def has(self, struct_name: str, member: str | None = None) -> bool:
        try:
            offsets = self.offsets(struct_name)
        except BpfError:
            return False
        return member is None or member in offsets

    def size(self, struct_name: str) -> int:
        type_id = self._id(_STRUCT, struct_name, f"struct {struct_name}")
        return self._words[self._starts[type_id - 1] + 2]

    def function_id(self, name: str) -> int:
        return self._id(_FUNCTION, name, f"function {name}")

    def _id(self, kind: int, name: str, wanted: str) -> int:
        if (kind, name) not in self._ids:
            places, (ids, names), seen = set(self._places_of(name)), self._named[kind], 0
            while not (used := places.intersection(names[seen:])):
                seen = len(names)
                self._read_on(wanted)
            self._ids[kind, name] = ids[min(map(names.index, used))]
        return self._ids[kind, name]

    def _places_of(self, name: str) -> Iterator[int]:
        """The offsets at which a type with this name can have it."""
        text, at = f"{name}\0".encode(), self._names_start
        while (at := self._data.find(text, at + 1, self._names_end)) >= 0:
            yield at - self._names_start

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
        while type_id >= len(self._starts):
            self._read_on(f"type {type_id}")
        start = self._starts[type_id - 1]
        info = self._words[start + 1]
        return _Type(info >> 24 & 0x1F, info & 0xFFFF, bool(info >> 31), 4 * (start + _TYPE_WORDS))

    def _read_on(self, wanted: str) -> None:
        """Reads the next few types, and raises if there are none. It is a plain loop, for speed."""
        words, starts, named, end = self._words, self._starts, self._named, len(self._words)
        at = starts[-1]
        if at + _TYPE_WORDS > end:
            raise BpfError(f"the kernel's BTF has no {wanted}")
        stop = min(at + _WORDS_AT_ONCE, end - _TYPE_WORDS)
        while at <= stop:
            start, info = at, words[at + 1]
            if (kind := info >> 24 & 0x1F) not in _TRAILERS:
                raise BpfError(f"the kernel's BTF has a type of unknown kind {kind}")
            fixed, each = _TRAILERS[kind]
            at += _TYPE_WORDS + (fixed + each * (info & 0xFFFF)) // 4
            if at > end:
                raise BpfError("the kernel's BTF is cut short")
            if kind in named and words[start]:
                named[kind][0].append(len(starts))
                named[kind][1].append(words[start])
            starts.append(at)

    def _name(self, offset: int) -> bytes:
        start = self._names_start + offset
        if (end := self._data.find(b"\0", start, self._names_end)) < 0:
            raise BpfError("the kernel's BTF has a name with no end")
        return self._data[start:end]
