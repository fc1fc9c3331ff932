"""The node's mode, with or without a daemon. hooks/common/mode.c reads the same files."""

import contextlib
import os
import re
from pathlib import Path

DISARMED, OFF, AUDIT, ENFORCE = MILDEST_FIRST = ("disarmed", "off", "audit", "enforce")

IN_FORCE = Path("/run/gpufence/mode")  # since this boot
REMEMBERED = Path("/var/lib/gpufence/mode")  # the last that was in force
CONFIGURATION = Path("/etc/gpufence/gpufence.toml")

_MOST_BYTES = 1 << 20
_LINE = re.compile(
    rb"""^[ \t"'\xef\xbb\xbf]*mode[ \t"']*=[ \t"']*(off|audit|enforce)(?![a-z])""", re.M
)


def current() -> str:
    """Before the daemon's first start, a job is refused only if nothing says otherwise."""
    if (mode := _word_in(IN_FORCE)) is not None:
        return mode
    return milder(remembered() or ENFORCE, named_in(CONFIGURATION) or ENFORCE)


def remembered() -> str | None:
    return _word_in(REMEMBERED)


def named_in(file: Path) -> str | None:
    """Returns the mode that a configuration file names, whatever else is wrong with it."""
    with contextlib.suppress(OSError):
        if os.path.isfile(file):  # a pipe would block
            with file.open("rb") as stream:
                found = _LINE.search(stream.read(_MOST_BYTES))
            return found[1].decode() if found else None
    return None


def milder(one: str, other: str) -> str:
    return min(one, other, key=MILDEST_FIRST.index)


def _word_in(file: Path) -> str | None:
    try:
        word = file.read_text(errors="replace").strip()
    except OSError:
        return None
    return word if word in MILDEST_FIRST else ENFORCE
