"""Keeps out a second daemon."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator

from .. import paths
from ..errors import NodeError


class AnotherDaemonError(NodeError):
    """The lock is taken."""


@contextlib.contextmanager
def only_daemon() -> Iterator[None]:
    # Closed to users, who could otherwise hold the lock.
    lock = os.open(paths.LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        other = os.read(lock, 32).decode().strip()
        os.close(lock)
        raise AnotherDaemonError(f"another daemon is already running (pid {other})") from None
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
