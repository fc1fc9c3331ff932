"""Slurm's way to write many names at once: n[1-2,07],login."""

import itertools
import re

from ...errors import SchedulerError

_MOST_NAMES = 4096
_ENTRY = re.compile(r"(?:[^,\[\]]|\[[\d,-]+\])+", re.ASCII)
_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)


def expand(text: str) -> list[str]:
    """For a node's devices. A job's nodes can be too many."""
    names: list[str] = []
    for parts in _entries(text):
        choices = [numbers(part) if at % 2 else [part] for at, part in enumerate(parts)]
        names += map("".join, itertools.islice(itertools.product(*choices), _MOST_NAMES))
        if len(names) >= _MOST_NAMES:
            raise _malformed(text)
    return names


def includes(text: str, name: str) -> bool:
    return any(_matches(parts, name) for parts in _entries(text))


def numbers(text: str) -> list[str]:
    """From 0-2,07. Leading zeros stay."""
    ranges = _ranges(text)
    if sum(len(each) for each, _ in ranges) >= _MOST_NAMES:
        raise _malformed(text)
    return [f"{number:0{width}}" for each, width in ranges for number in each]


def _entries(text: str) -> list[list[str]]:
    """Each as its plain parts, with what was in brackets between them."""
    entries = _ENTRY.findall(text)
    if ",".join(entries) != text:
        raise _malformed(text)
    return [re.split(r"\[(.*?)\]", entry) for entry in entries]


def _matches(parts: list[str], name: str) -> bool:
    if len(parts) == 1 or not name.startswith(parts[0]):
        return parts == [name]
    rest, ranges = name.removeprefix(parts[0]), _ranges(parts[1])
    starts = itertools.takewhile(str.isdecimal, itertools.accumulate(rest))
    return any(
        any(int(digits) in each and digits == f"{int(digits):0{width}}" for each, width in ranges)
        and _matches(parts[2:], rest.removeprefix(digits))
        for digits in starts
    )


def _ranges(text: str) -> list[tuple[range, int]]:
    """Each with its least number of digits."""
    found = [_RANGE.fullmatch(each) for each in text.split(",")]
    ranges = [(range(int(m[1]), int(m[2] or m[1]) + 1), len(m[1])) for m in found if m]
    if len(ranges) < len(found) or not all(each for each, _ in ranges):
        raise _malformed(text)
    return ranges


def _malformed(text: str) -> SchedulerError:
    return SchedulerError(f"cannot read Slurm's list {text[:100]!r}")
