"""The daemon: the only privileged part of gpufence."""

import asyncio
import contextlib
import fcntl
import logging
import os
import resource
import signal
from pathlib import Path

from .. import paths, store
from ..config import Config
from ..config import load as load_config
from ..errors import GpufenceError, NodeError, describe
from ..fence import Fence
from ..node.cgroups import Hierarchy
from ..schedulers.htcondor import Htcondor
from .denials import DenialLog
from .events import is_set_within
from .exemptions import ExemptUsers
from .keeper import Keeper
from .recovery import load_or_rebuild_ledger
from .server import listening
from .service import Service

# Events drive the daemon. The timer is the net under them.
TIMER_SECONDS = 5

log = logging.getLogger(__name__)


def run(config_file: Path) -> None:
    """Until SIGTERM or SIGINT. However it ends, the guard stays armed."""
    if os.geteuid() != 0:
        raise NodeError("the daemon must run as root")
    store.make_run_directory()
    _become_the_only_daemon()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    paths.SOCKET.unlink(missing_ok=True)
    try:
        config = load_config(config_file)
        store.write_mode(config.mode)
        asyncio.run(_serve(config))
    except (GpufenceError, OSError) as error:
        with contextlib.suppress(OSError):
            store.write_failure(describe(error))  # for the log of each job that is refused
        raise


def _become_the_only_daemon() -> None:
    # Closed to users, who could otherwise hold the lock. The descriptor stays open for life.
    lock = os.open(paths.LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        other = os.read(lock, 32).decode().strip()
        raise NodeError(f"another daemon is already running (pid {other})") from None
    os.ftruncate(lock, 0)
    os.write(lock, f"{os.getpid()}\n".encode())


async def _serve(config: Config) -> None:
    hierarchy = Hierarchy.find()
    fence = Fence(hierarchy)
    htcondor = Htcondor(hierarchy)
    ledger = await load_or_rebuild_ledger(hierarchy, fence)
    exempt_users = ExemptUsers(config.exempt_users, fence.rules().exemptions.uids)
    keeper = Keeper(config, hierarchy, fence, ledger, {htcondor.name: htcondor})
    keeper.start(await exempt_users.resolve())
    denials = DenialLog(fence)
    paths.FAILURE.unlink(missing_ok=True)

    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    service = Service(config, hierarchy, fence, keeper, htcondor, exempt_users)
    async with listening(service.handle):
        ancestors = "a BTF walk" if fence.walks_ancestors else "the kernel's helper"
        log.info(
            "armed on %s in %s mode; ancestors from %s", hierarchy.root, config.mode, ancestors
        )
        for warning in service.warnings():
            log.warning("%s", warning)
        while not await is_set_within(stop, TIMER_SECONDS):
            keeper.exempt_uids = await exempt_users.resolve()
            keeper.reconcile()
            denials.report_new()
    log.info("stopped; the guard stays as it is")
