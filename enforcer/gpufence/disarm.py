"""The off switch. It needs no daemon, and signals no job."""

import contextlib
import os
import select
from typing import NoReturn

from gpufence_hooks import modes

from . import paths, store, trail
from .errors import GpufenceError, NodeError
from .fence import remove_guard
from .model import Lease
from .node import linux
from .node.cgroups import Hierarchy
from .node.freezer import thaw_after_crash
from .trail import writer

_RECORD_SECONDS = 2


def disarm() -> tuple[bool, list[Lease]]:
    """Whether a guard was armed, and the leases whose CUDA numbering relied on it."""
    if os.geteuid() != 0:
        raise NodeError("only root may disarm the guard")
    store.make_run_directory()
    store.write_mode(modes.DISARMED)  # first, or a running daemon would arm it again
    was_armed = remove_guard()
    with contextlib.suppress(NodeError, OSError):
        thaw_after_crash(Hierarchy.find())
    _record()
    try:
        ledger = store.load_ledger()
    except GpufenceError as error:
        raise NodeError(f"disarmed, but cannot name the running jobs: {error}") from error
    live = ledger.live() if ledger and was_armed else []
    return was_armed, [lease for lease in live if lease.enforced and lease.gpus]


def _record() -> None:
    """Writes from a child that we can leave behind: disarm must return if a disk hangs."""

    def append() -> NoReturn:
        os.closerange(0, 3)  # or whoever reads our output would wait for it
        record = trail.new("disarm", "disarmed: nothing is fenced until the daemon next starts", {})
        try:
            with contextlib.suppress(OSError):
                store.remember_mode(modes.DISARMED)
            writer.append(paths.AUDIT_LOG, trail.encode(record))
        finally:
            os._exit(0)

    with contextlib.suppress(OSError), open(linux.pidfd_open(os.fork() or append()), "rb") as child:
        select.select([child], [], [], _RECORD_SECONDS)
