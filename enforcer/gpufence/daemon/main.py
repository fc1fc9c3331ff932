"""Starts the daemon, and puts its parts together."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path

from gpufence_hooks import modes

from .. import files, paths, schedulers, store
from ..background import cancel_other_tasks, in_background, in_thread, logging_errors
from ..config import Config
from ..errors import ConfigError, GpufenceError, NodeError, describe
from ..fence.writer import FenceWriter
from ..ledger import Ledger
from ..node.arrivals import Arrivals
from ..node.cgroups import Hierarchy
from ..node.containers import around_us
from ..node.freezer import thaw_after_crash
from ..node.gpu_memory import GpuMemory
from ..scan.child import ScannerChild
from ..schedulers.api import Hooks
from ..schedulers.services import Daemon
from . import last_good, unattended
from .audit.denials import DenialLog
from .audit.log import AuditLog
from .audit.missed_jobs import MissedJobs
from .audit.quarantines import QuarantineRecords
from .audit.usage import UsageRecords
from .audit.waits import WaitRecords
from .audit.writer import TrailWriter
from .leases.admission import Admission
from .leases.adoption import Adoption
from .leases.doubts import Doubts
from .leases.for_schedulers import SchedulerLeases
from .leases.holders import HolderScans
from .leases.negotiation import Negotiator
from .leases.own_cgroups import OwnCgroups
from .leases.preemption import Preemptions
from .leases.processes import JobProcesses
from .leases.quarantine import AdminQuarantines
from .leases.queue import LeaseQueue
from .leases.recovery import recover_ledger
from .leases.state import LeaseState
from .leases.teardown import Teardowns
from .lock import only_daemon
from .rpc.commands import LeaseCommands, NodeCommands
from .rpc.server import listening
from .rpc.status import StatusReport
from .settings import Settings
from .systemd import ServiceManager
from .watch.containers import ExemptContainers, SparedContainers
from .watch.exempt_users import ExemptUsers
from .watch.gpus import GpuWatch
from .watch.leases import LeaseWatch
from .watch.users import Users

# Events drive the daemon. The timer catches whatever they miss.
TIMER_SECONDS = 5
WATCH_SECONDS = 2  # between looks for jobs that met no hook

_LOCK_SECONDS = 2  # a command can have it for a moment
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

log = logging.getLogger(__name__)


def run(config_file: Path) -> None:
    """Serves until SIGTERM or SIGINT. However it ends, the guard stays armed."""
    if os.geteuid() != 0:
        raise NodeError("the daemon must run as root")
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    store.make_run_directory()
    with only_daemon(_LOCK_SECONDS):
        for directory in (paths.RUN, paths.STATE):
            files.remove_drafts(directory)
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        paths.SOCKET.unlink(missing_ok=True)
        manager, before, config = ServiceManager(), modes.current(), None
        try:
            config, fault = last_good.for_start(config_file)
            if fault:
                if not paths.MODE.exists():  # the hooks may have believed the faulty file
                    before = modes.remembered() or before
                log.error("%s; starting with the last good settings instead", fault)
            with contextlib.suppress(asyncio.CancelledError):
                asyncio.run(_serve(config, config_file, before, manager))
        except (GpufenceError, OSError) as error:
            with contextlib.suppress(OSError):
                store.write_failure(describe(error))  # for the log of each job that is refused
            raise
        finally:
            if not manager.is_ready:
                unattended.after_failed_start(before, config_file, config)


async def _serve(config: Config, config_file: Path, before: str, manager: ServiceManager) -> None:
    start = asyncio.current_task()
    assert start
    for number in _STOP_SIGNALS:  # the start can wait long for the driver
        asyncio.get_running_loop().add_signal_handler(number, start.cancel)
    hierarchy = Hierarchy.find()
    thaw_after_crash(hierarchy)
    fence, gpus, users = FenceWriter(hierarchy), GpuWatch(config.amd_gpus), Users()
    fence.spare(around_us(hierarchy))
    await asyncio.gather(gpus.find_fenced_devices(), users.read_files())
    stored = await recover_ledger(hierarchy, fence, gpus, users)
    parts = _Parts(config, config_file, hierarchy, fence, gpus, users, stored)
    try:
        await parts.serve(manager, before)
    finally:
        await cancel_other_tasks()
        parts.audit_log.writer.flush()


class _Parts:
    """Makes each part of the daemon, and hands it the parts that it needs."""

    def __init__(
        self,
        config: Config,
        config_file: Path,
        hierarchy: Hierarchy,
        fence: FenceWriter,
        gpus: GpuWatch,
        users: Users,
        stored: Ledger,
    ) -> None:
        self.hierarchy, self.fence, self.gpus, self.users = hierarchy, fence, gpus, users
        all_jobs = schedulers.all_jobs(hierarchy)
        processes = JobProcesses(hierarchy, all_jobs)
        self.audit_log = audit_log = AuditLog(TrailWriter(config.log_megabytes))
        self.state = state = LeaseState(
            config, stored, fence, hierarchy, gpus, processes, audit_log
        )
        audit_log.writer.ledger, gpus.on_change = state.ledger, state.catch_up

        in_force = fence.rules().exemptions
        exempt_users = ExemptUsers(users, in_force.uids)
        containers = ExemptContainers(all_jobs.values(), in_force)
        self.scanner, self.gpu_memory = ScannerChild(), GpuMemory()
        doubts = Doubts(state, self.gpu_memory)
        self.scans = scans = HolderScans(
            state, self.scanner, doubts, gpus, processes, users, exempt_users
        )
        admission = Admission(hierarchy, all_jobs, processes)
        queue = LeaseQueue(state, admission, processes, scans, audit_log)
        self.teardowns = teardowns = Teardowns(state, processes, scans, doubts, audit_log)
        self.preemptions = Preemptions(state, processes)
        self.own_cgroups = own_cgroups = OwnCgroups(hierarchy, state.ledger, all_jobs.values())
        self.lease_watch = LeaseWatch(hierarchy, state.catch_up)
        self.arrivals = Arrivals()
        self.quarantine_records = QuarantineRecords(state.ledger, audit_log)
        self.denials = denials = DenialLog(
            hierarchy, fence, state, gpus, users, containers, audit_log
        )
        missed = MissedJobs(audit_log)
        self.waits = WaitRecords(state.ledger, audit_log)
        self.usage = usage = UsageRecords(
            state,
            lambda holder: (
                state.is_exempt(holder) and not processes.is_a_schedulers(holder.process)
            ),
            audit_log,
        )
        scans.on_scan, audit_log.use_of = usage.note_scan, usage.take

        self.adoptions: list[Adoption] = []
        self.hooks: list[Hooks] = []
        for jobs in all_jobs.values():
            adoption = Adoption(jobs, state, queue, processes, gpus, users, audit_log)
            negotiator = Negotiator(state, queue, processes, adoption)
            leases = SchedulerLeases(
                jobs, state, queue, negotiator, adoption, teardowns, own_cgroups, fence
            )
            daemon = Daemon(hierarchy, state, leases, gpus, audit_log, missed, users.name)
            self.adoptions.append(adoption)
            self.hooks.append(schedulers.hooks(jobs, daemon))

        adopters = [*(each.start for each in self.adoptions), *(each.start for each in self.hooks)]
        self.settings = settings = Settings(
            config_file,
            hierarchy,
            state,
            scans,
            exempt_users,
            containers,
            SparedContainers(hierarchy, in_force),
            adopters,
            denials,
            audit_log,
        )
        containers.on_change = settings.note_containers
        warnings = [each.warnings for each in self.hooks]
        warnings += (missed.warnings, scans.warnings, audit_log.writer.warnings)
        self.status = status = StatusReport(
            fence,
            state,
            gpus,
            self.scanner,
            settings,
            denials,
            users,
            audit_log,
            all_jobs.values(),
            warnings,
        )
        lease_commands = LeaseCommands(
            hierarchy, state, queue, teardowns, scans, own_cgroups, gpus, users, audit_log
        )
        node_commands = NodeCommands(
            state, AdminQuarantines(state), scans, gpus, settings, status, denials, usage, audit_log
        )
        self.routes = [*status.routes(), *lease_commands.routes(), *node_commands.routes()]
        self.routes += (route for each in self.hooks for route in each.routes())

    def after_change(self) -> None:
        """The end of the state's step. Each part starts what is now due, and changes nothing."""
        self.teardowns.follow()
        self.preemptions.follow()
        self.lease_watch.follow(self.state.ledger.live(), self.state.config.exempt_cgroups)
        self.scans.follow()
        self.own_cgroups.follow()
        self.quarantine_records.follow()
        self.denials.note_leases()
        self.waits.follow()
        self.usage.follow()
        for hooks in self.hooks:
            hooks.on_change()

    async def serve(self, manager: ServiceManager, before: str) -> None:
        """`before` is the mode that the hooks have gone by until now."""
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.scanner.aclose)
            stack.push_async_callback(self.gpu_memory.stop)
            stack.push_async_callback(self.gpus.aclose)
            stack.push_async_callback(self.usage.stop)
            node_was_open = not self.fence.armed or paths.UNFENCED.exists()
            await self.settings.start(before, node_was_open, self.after_change)
            paths.FAILURE.unlink(missing_ok=True)
            for number in _STOP_SIGNALS:
                loop.add_signal_handler(number, stop.set)
            loop.add_signal_handler(signal.SIGHUP, lambda: in_background(self._reload()))
            await stack.enter_async_context(listening(self.routes, self.users))
            stack.callback(self.state.stop)
            self._announce(manager)
            self.gpus.follow_uevents()
            in_background(self.settings.follow_users())  # the start did not wait for slow answers
            # Each has its own timer, so that a slow scan or scheduler stops no other.
            ticks: list[Callable[[], Awaitable[None]]] = [self._tick, self.settings.follow_users]
            ticks += (
                self.settings.follow_containers,
                self.settings.remember,
                self.denials.report,
                self.gpus.tick,
                self.scans.tick,
                self.usage.tick,
            )
            ticks += (adoption.tick for adoption in self.adoptions)
            timers = [*map(_repeat, ticks), _repeat(self._look_for_missed_jobs, WATCH_SECONDS)]
            await next(asyncio.as_completed((*timers, stop.wait())))  # only a bug ends a timer
        with logging_errors():
            await self.denials.report(everything=True)
        self.audit_log.record("stop", "stopped; the guard stays as it is")

    def _announce(self, manager: ServiceManager) -> None:
        mode = self.state.config.mode
        ancestors = "a BTF walk" if self.fence.walks_ancestors else "the kernel's helper"
        message = f"armed on {self.hierarchy.root} in {mode} mode; ancestors from {ancestors}"
        if self.state.is_off:
            message = "running with no guard, since the mode is off"
        self.audit_log.started(message, mode, self.state.ledger.quarantines)
        manager.ready()
        for warning in self.status.setup_warnings():
            log.warning("%s", warning)

    async def _tick(self) -> None:
        self.state.repair()
        self.state.name_users(self.users.known_name)
        self.audit_log.writer.record_loss()

    async def _look_for_missed_jobs(self) -> None:
        if self.state.is_off:
            return
        new = await in_thread(self.arrivals.take) if self.gpus.last_seen else []
        for hooks in self.hooks:
            await hooks.look(new)

    async def _reload(self) -> None:
        with contextlib.suppress(ConfigError):  # it is in the log already
            await self.settings.reload()


async def _repeat(work: Callable[[], Awaitable[None]], seconds: float | None = None) -> None:
    while True:
        await asyncio.sleep(seconds or TIMER_SECONDS)
        with logging_errors():
            await work()
