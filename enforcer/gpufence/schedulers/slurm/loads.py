"""Tells one load of slurmd's configuration from the next, and which files are newer than it."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from gpufence_hooks.slurm.slurmd import Slurmd

from ...node import processes

_TICK_SECONDS = 0.02  # a process's start time is rounded down


def signature(slurmd: Slurmd, watched_files: Iterable[str]) -> str:
    """Returns a value that changes at each load. Under -D only slurmd's addresses do."""
    signs: list[object] = [processes.identify(slurmd.pid)]
    with contextlib.suppress(OSError):
        signs.append(Path(f"/proc/{slurmd.pid}/auxv").read_bytes())
        signs += [os.stat(file).st_ctime_ns for file in watched_files]
    return hashlib.sha256(repr(signs).encode()).hexdigest()


def changed_since_load(slurmd: Slurmd, files: Iterable[Path]) -> list[Path]:
    """Picks the files that changed after slurmd read them. For 23.11 and later."""
    # After an exec in place, the threads are new and the process is not.
    threads = (
        set(processes.threads(slurmd.pid)) - {slurmd.pid} if slurmd.keeps_pid else {slurmd.pid}
    )
    starts = [each.started for each in map(processes.identify, threads) if each]
    if not starts:
        return []
    now = time.time()
    loaded = now - processes.seconds_since(min(starts)) + _TICK_SECONDS
    # A time in the future is a file server's clock, and says nothing.
    return [file for file in files if loaded < _last_change(file) <= now + 1]


def digest(file: Path) -> str:
    with contextlib.suppress(OSError):
        return hashlib.sha256(file.read_bytes()).hexdigest()
    return ""


def _last_change(file: Path) -> float:
    """Returns the ctime, because mv and rsync carry the old mtime over."""
    with contextlib.suppress(OSError):
        return max(file.stat().st_ctime, file.lstat().st_ctime)
    return 0
