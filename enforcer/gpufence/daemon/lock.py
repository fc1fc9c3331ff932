"""Keeps out a second daemon."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator

from .. import paths
from ..errors import NodeError


class AnotherDaemonError(NodeError):
    """The lock is taken."""


@contextlib.contextmanager
def only_daemon(wait_seconds: float = 0) -> Iterator[None]:
    # Closed to users, who could otherwise hold the lock.
    lock = os.open(paths.LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + wait_seconds
    while not (is_ours := _take(lock)) and time.monotonic() < deadline:
        time.sleep(0.05)
    if not is_ours:
        other = os.read(lock, 32).decode().strip()
        os.close(lock)
        raise AnotherDaemonError(f"another daemon is already running (pid {other})")
    # Written over the last pid, which needs no room on a full disk.
    os.ftruncate(lock, os.write(lock, f"{os.getpid()}\n".encode()))
    try:
        yield
    finally:
        # A kill that is under way must end before the next daemon starts. A thread that is stuck
        # on a dead disk need not, and would keep the lock if we left it to the process's exit.
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()
        os.close(lock)


def _take(lock: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
