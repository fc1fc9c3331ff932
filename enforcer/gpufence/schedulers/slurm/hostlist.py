"""Slurm's way to write many names at once: n[1-2,07],login."""

import itertools
import math
import re
from collections.abc import Iterator

from ...errors import SchedulerError

_MOST_NAMES = 4096
_MOST_PARTS = 64 * _MOST_NAMES
_MOST_DIGITS = 9
_ENTRY = re.compile(r"(?:[^,\[\]]|\[[\d,-]+\])+", re.ASCII)
_RANGE = re.compile(rf"(\d{{1,{_MOST_DIGITS}}})(?:-(\d{{1,{_MOST_DIGITS}}}))?", re.ASCII)


def expand(text: str) -> list[str]:
    """Expands a list of a node's devices. A list of a job's nodes can be too long for this."""
    names: list[str] = []
    for parts in _entries(text):
        count = math.prod(sum(map(len, _ranges(part))) for part in parts[1::2])
        if len(names) + count >= _MOST_NAMES or count * len(parts) > _MOST_PARTS:
            raise _malformed(text)
        choices = [numbers(part) if at % 2 else [part] for at, part in enumerate(parts)]
        names += map("".join, itertools.product(*choices))
    return names


def includes(text: str, name: str) -> bool:
    return any(_matches(parts, name) for parts in _entries(text))


def numbers(text: str) -> list[str]:
    """Expands ranges such as 0-2,07. Leading zeros stay."""
    ranges = _ranges(text)
    if sum(len(each) for each, _ in ranges) >= _MOST_NAMES:
        raise _malformed(text)
    return [f"{number:0{width}}" for each, width in ranges for number in each]


def _entries(text: str) -> list[list[str]]:
    """Splits each entry into its plain parts, with what was in brackets between them."""
    entries = _ENTRY.findall(text)
    if ",".join(entries) != text:
        raise _malformed(text)
    return [re.split(r"\[(.*?)\]", entry) for entry in entries]


def _matches(parts: list[str], name: str) -> bool:
    """Matches a name. Digits split many ways where brackets adjoin, so it tries them all."""
    ends = {0}
    for at, part in enumerate(parts):
        if not ends:
            return False
        if at % 2:
            ranges = _ranges(part)
            ends = {end for start in ends for end in _ends_of_numbers(name, start, ranges)}
        else:
            ends = {start + len(part) for start in ends if name.startswith(part, start)}
    return len(name) in ends


def _ends_of_numbers(name: str, start: int, ranges: list[tuple[range, int]]) -> Iterator[int]:
    starts = itertools.accumulate(name[start : start + _MOST_DIGITS])
    for digits in itertools.takewhile(str.isdecimal, starts):
        number = int(digits)
        if any(number in each and digits == f"{number:0{width}}" for each, width in ranges):
            yield start + len(digits)


def _ranges(text: str) -> list[tuple[range, int]]:
    """Reads the ranges, each with its least number of digits."""
    found = [_RANGE.fullmatch(each) for each in text.split(",")]
    ranges = [(range(int(m[1]), int(m[2] or m[1]) + 1), len(m[1])) for m in found if m]
    if len(ranges) < len(found) or not all(each for each, _ in ranges):
        raise _malformed(text)
    return ranges


def _malformed(text: str) -> SchedulerError:
    return SchedulerError(f"cannot read Slurm's list {text[:100]!r}")
