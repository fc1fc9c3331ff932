"""The daemon: the only privileged part of gpufence."""

import asyncio
import contextlib
import fcntl
import logging
import os
import resource
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path

from .. import files, paths, store
from ..config import Config, asks_for_audit
from ..config import load as load_config
from ..errors import ConfigError, GpufenceError, NodeError, describe
from ..fence import Fence
from ..node.arrivals import Arrivals
from ..node.cgroups import Hierarchy
from ..node.freezer import thaw_after_crash
from ..schedulers import Scheduler
from ..schedulers.htcondor import Htcondor
from ..schedulers.slurm import Slurm
from .adoption import Adoption
from .chronicle import chronicle
from .denials import DenialLog
from .events import in_background, logging_errors
from .handover import Handovers
from .hardware import hardware
from .htcondor_jobs import HtcondorJobs
from .htcondor_liaison import Liaison
from .htcondor_watch import HtcondorWatch
from .inspector import Inspector
from .keeper import Keeper
from .missed_jobs import MissedJobs
from .negotiation import Negotiator
from .own_cgroups import OwnCgroups
from .recovery import recover_ledger
from .server import listening
from .service import Service
from .settings import Settings
from .slurm_health import SlurmHealth
from .slurm_jobs import SlurmJobs
from .slurm_watch import SlurmWatch
from .status import StatusReport
from .systemd import ServiceManager
from .teardown import Teardowns
from .users import subordinates

# Events drive the daemon. The timer is the net under them.
TIMER_SECONDS = 5
WATCH_SECONDS = 2  # between looks for jobs that met no hook

log = logging.getLogger(__name__)


def run(config_file: Path) -> None:
    """Until SIGTERM or SIGINT. However it ends, the guard stays armed."""
    if os.geteuid() != 0:
        raise NodeError("the daemon must run as root")
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    store.make_run_directory()
    _become_the_only_daemon()
    for directory in (paths.RUN, paths.STATE):
        files.remove_drafts(directory)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    paths.SOCKET.unlink(missing_ok=True)
    try:
        config = load_config(config_file)
        store.write_mode(config.mode)
        asyncio.run(_serve(config, config_file))
    except (GpufenceError, OSError) as error:
        with contextlib.suppress(OSError):
            store.write_failure(describe(error))  # for the log of each job that is refused
            # A typo beside it must not have a node in audit mode refuse jobs after a reboot.
            if not paths.MODE.exists() and asks_for_audit(config_file):
                store.write_mode("audit")
        raise


def _become_the_only_daemon() -> None:
    # Closed to users, who could otherwise hold the lock. The descriptor stays open for life.
    lock = os.open(paths.LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        other = os.read(lock, 32).decode().strip()
        raise NodeError(f"another daemon is already running (pid {other})") from None
    # Over the last one, which needs no room on a full disk.
    os.ftruncate(lock, os.write(lock, f"{os.getpid()}\n".encode()))


async def _serve(config: Config, config_file: Path) -> None:
    manager = ServiceManager()
    subordinates.refresh()
    hierarchy = Hierarchy.find()
    thaw_after_crash(hierarchy)
    fence = Fence(hierarchy)
    hardware.configure(config.amd_gpus)
    htcondor, slurm = Htcondor(hierarchy), Slurm(hierarchy)
    schedulers: dict[str, Scheduler] = {htcondor.name: htcondor, slurm.name: slurm}
    keeper = Keeper(config, hierarchy, fence, await recover_ledger(hierarchy, fence))
    chronicle.megabytes, chronicle.leases = config.log_megabytes, keeper.ledger
    inspector = Inspector(keeper, schedulers.values())
    teardowns = Teardowns(hierarchy, keeper, inspector, schedulers)
    handovers = Handovers(hierarchy, keeper, schedulers)
    adoptions = {each: Adoption(hierarchy, keeper, handovers, each) for each in schedulers.values()}
    negotiators = {
        each: Negotiator(hierarchy, keeper, handovers, each, adoption)
        for each, adoption in adoptions.items()
    }
    liaison = Liaison(keeper, htcondor)
    htcondor_jobs = HtcondorJobs(
        hierarchy, keeper, handovers, htcondor, adoptions[htcondor], negotiators[htcondor], liaison
    )
    health, own_cgroups = SlurmHealth(keeper, slurm), OwnCgroups(hierarchy, keeper)
    slurm_jobs = SlurmJobs(
        hierarchy,
        keeper,
        teardowns,
        own_cgroups,
        slurm,
        adoptions[slurm],
        negotiators[slurm],
        health,
    )
    missed, arrivals = MissedJobs(), Arrivals()
    watches = (
        HtcondorWatch(hierarchy, fence, keeper, htcondor, htcondor_jobs, missed),
        SlurmWatch(
            hierarchy, keeper, handovers, negotiators[slurm], own_cgroups, slurm, slurm_jobs, missed
        ),
    )
    denials = DenialLog(hierarchy, fence, keeper)
    settings = Settings(
        config_file,
        hierarchy,
        keeper,
        handovers,
        inspector,
        [*adoptions.values(), *watches],
        denials,
    )
    status = StatusReport(
        fence, keeper, settings, inspector, [liaison.warnings, health.warnings, missed.warnings]
    )
    answerers = (htcondor_jobs, slurm_jobs, liaison, status, settings, denials)
    service = Service(hierarchy, keeper, handovers, teardowns, inspector, own_cgroups, *answerers)

    async def tick() -> None:
        subordinates.refresh()
        await settings.resolve_users()
        keeper.reconcile()

    async def look_for_missed_jobs() -> None:
        new = await asyncio.to_thread(arrivals.take) if hardware.last_seen else []
        for watch in watches:
            watch.look(new)

    async def reload() -> None:
        with contextlib.suppress(ConfigError):  # it is in the log already
            await settings.reload()

    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)

    async with contextlib.aclosing(inspector), contextlib.aclosing(hardware):
        await settings.start(node_was_open=not fence.armed or paths.UNFENCED.exists())
        paths.FAILURE.unlink(missing_ok=True)
        loop.add_signal_handler(signal.SIGHUP, lambda: in_background(reload()))
        async with listening(service.handle):
            ancestors = "a BTF walk" if fence.walks_ancestors else "the kernel's helper"
            chronicle.started(
                f"armed on {hierarchy.root} in {config.mode} mode; ancestors from {ancestors}",
                config.mode,
                keeper.ledger.quarantines,
            )
            manager.ready()
            for warning in status.warnings():
                log.warning("%s", warning)
            hardware.watch()
            # Each by itself, so that a slow scan or scheduler stops no other.
            ticks: list[Callable[[], Awaitable[None]]]
            ticks = [tick, denials.report, hardware.tick, inspector.tick]
            ticks += (adoption.tick for adoption in adoptions.values())
            with contextlib.closing(handovers):
                # A timer ends only with a bug.
                timers = [*map(_repeat, ticks), _repeat(look_for_missed_jobs, WATCH_SECONDS)]
                await next(asyncio.as_completed((*timers, stop.wait())))
    with logging_errors():
        await denials.report(everything=True)
    chronicle.record("stop", "stopped; the guard stays as it is")


async def _repeat(work: Callable[[], Awaitable[None]], seconds: float = TIMER_SECONDS) -> None:
    while True:
        await asyncio.sleep(seconds)
        with logging_errors():
            await work()
