"""What a process and its children use. It runs on a simulated node."""

import contextlib
import ctypes
import time
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    megabytes: float  # resident, with shared pages counted for each
    descriptors: int
    threads: int
    cpu_seconds: float


def usage_of(pid):
    parent, each = psutil.Process(pid), []
    for process in (parent, *parent.children()):
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            megabytes = process.memory_info().rss / 2**20
            each.append((megabytes, process.num_fds(), process.num_threads(), _cpu(process.pid)))
    return Usage(*map(sum, zip(*each, strict=True)))


def _cpu(pid):
    """Finer than the ticks in /proc."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProcessLookupError(pid)
    return time.clock_gettime(clock.value)
