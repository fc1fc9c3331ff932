"""The off switch. It needs no daemon, and signals no job."""

import contextlib
import os

from . import paths, store, trail
from .errors import GpufenceError, NodeError, describe, warn
from .fence import remove_guard
from .model import Lease
from .node.cgroups import Hierarchy
from .node.freezer import thaw_after_crash
from .schedulers.htcondor import offline
from .trail import writer


def disarm() -> tuple[bool, list[Lease]]:
    """Whether a guard was armed, and the leases whose CUDA numbering relied on it."""
    if os.geteuid() != 0:
        raise NodeError("only root may disarm the guard")
    store.make_run_directory()
    store.write_mode(store.DISARMED)  # first, or a running daemon would arm it again
    was_armed = remove_guard()
    with contextlib.suppress(NodeError, OSError):
        thaw_after_crash(Hierarchy.find())
    with contextlib.suppress(OSError):
        record = trail.new("disarm", "disarmed: nothing is fenced until the daemon next starts", {})
        writer.append(paths.AUDIT_LOG, trail.encode(record))
    try:
        ledger = store.load_ledger()
    except GpufenceError as error:
        raise NodeError(f"disarmed, but cannot name the running jobs: {error}") from error
    live = ledger.live() if ledger and was_armed else []
    return was_armed, [lease for lease in live if lease.enforced and lease.gpus]


def put_gpus_back_online() -> None:
    try:
        offline.clear_all()
    except (GpufenceError, OSError) as error:
        warn(f"GPUs stay offline in HTCondor until condor_reconfig -startd: {describe(error)}")
