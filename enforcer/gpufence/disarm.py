"""The off switch. It needs no daemon, and signals no job."""

import os

from . import paths, store
from .errors import GpufenceError, NodeError
from .fence import remove_guard
from .model import Lease


def disarm() -> tuple[bool, list[Lease]]:
    """Whether a guard was armed, and the leases whose CUDA numbering relied on it."""
    if os.geteuid() != 0:
        raise NodeError("only root may disarm the guard")
    store.make_run_directory()
    store.write_mode(store.DISARMED)  # first, or a running daemon would arm it again
    was_armed = remove_guard()
    try:
        ledger = store.load_ledger()
    except GpufenceError as error:
        raise NodeError(f"disarmed, but cannot name the running jobs: {error}") from error
    live = ledger.live() if ledger and was_armed else []
    return was_armed, [lease for lease in live if lease.enforced and lease.gpus]


def let_htcondor_have_all_gpus() -> bool:
    """Whether any was offline. A running daemon tells the startd; a dead or hung one cannot."""
    try:
        listed = paths.HTCONDOR_OFFLINE.read_bytes()
    except FileNotFoundError:
        return False
    paths.HTCONDOR_OFFLINE.unlink(missing_ok=True)
    return bool(listed)
