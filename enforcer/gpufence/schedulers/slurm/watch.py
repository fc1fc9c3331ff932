"""Finds Slurm's jobs that have GPUs and no lease, or too small a one, and leases them.

The controller serves the whole cluster, so it is asked only for a reason: slurmd has loaded its
configuration, a job begins where our Prolog may not run, or a task's variables name a GPU that
its job has no lease on.
"""

import asyncio
import contextlib
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gpufence_hooks.slurm import slurmd

from ...background import SlowCall, in_background, in_thread
from ...errors import GpufenceError, JobEndedError, RefusedError, SchedulerError, describe
from ...model import Cgroup, Lease, Miss, ProcessId, State
from ...node import processes
from ...node.arrivals import Arrival
from ...node.pauser import Orders
from ...timeouts import Backoff, now
from ..new_cgroups import NewCgroups
from ..services import Daemon
from . import NAME, gres, numbering, steps
from .controller import Record
from .jobs import SlurmJobs
from .leases import SlurmLeases
from .setup import NotLoadedError, Setup

_FIRST_ANSWER_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 8  # srun gives up on a step after MessageTimeout, which is usually 10
_PROLOG_SECONDS = 5  # by when a Prolog that runs inside the job has asked
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2, 60
_ENVIRONMENT_SECONDS = 1
_HINT = re.compile(r"[0-9]{1,4}(,[0-9]{1,4})*")

log = logging.getLogger(__name__)


@dataclass
class _Node:
    """What is known of one slurmd's node."""

    name: str
    was_open: bool  # its jobs are older than enforcement, until they have all been found
    setup: Setup | None = None
    problem: str | None = None  # why its next GPU job would be refused
    is_compared: bool = False  # with the controller's list, since the last reason to
    retries: Backoff = field(
        default_factory=lambda: Backoff(_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
    )
    retries_at: float = 0
    doubted: set[Cgroup] = field(default_factory=set)  # leased, but a task names other GPUs
    failing: set[str] = field(default_factory=set)  # the ids of jobs that could not be leased


class SlurmWatch:
    """Follows each slurmd's loads and new tasks, and leases the jobs that met no Prolog."""

    def __init__(self, jobs: SlurmJobs, daemon: Daemon, leases: SlurmLeases) -> None:
        self._jobs = jobs
        self._daemon = daemon
        self._hierarchy = daemon.hierarchy
        self._ledger = daemon.state.ledger
        self._inventory = daemon.inventory
        self._missed = daemon.missed
        self._leases = leases
        self._nodes: dict[str, _Node] = {}
        self._was_open = False
        self._has_new_slurmd = True
        self._settled: set[Cgroup] = set()  # the controller has been asked, or the job released
        self._leased: set[Cgroup] = set()  # now or earlier
        self._paused: set[Cgroup] = set()
        self._look: asyncio.Task[None] | None = None
        self._tasks: list[ProcessId] = []
        self._new_cgroups = NewCgroups(daemon.hierarchy, self._lease_early)

    async def start(self, node_was_open: bool) -> None:
        """Adoption has found the jobs that have a process here. Others are between two steps."""
        self._was_open |= node_was_open
        self._has_new_slurmd = True
        for node in self._nodes.values():
            node.was_open, node.is_compared = node.was_open or node_was_open, False
        for lease in self._ledger.live(NAME):
            if lease.provisional or not lease.enforced:
                await self._anchor_if_begun(lease.cgroups[0])
        self.note_leases()
        self.look([])
        assert self._look
        await asyncio.wait([self._look], timeout=_FIRST_ANSWER_SECONDS)

    def look(self, arrivals: Sequence[Arrival]) -> None:
        self._has_new_slurmd |= any(each.program in slurmd.NAMES for each in arrivals)
        if self._nodes:
            self._tasks += (new.process for new in arrivals if new.parent_program in steps.PROGRAMS)
        if self._look is None or self._look.done():
            self._look = in_background(self._look_at_nodes())

    def warnings(self) -> list[str]:
        problems = filter(None, (node.problem for node in self._nodes.values()))
        return [f"Slurm's GPU jobs cannot be fenced: {each}" for each in problems]

    async def _look_at_nodes(self) -> None:
        if self._has_new_slurmd:
            names = await self._jobs.nodes()
            self._has_new_slurmd = False
            self._nodes = {n: self._nodes.get(n) or _Node(n, self._was_open) for n in names}
            self._was_open = False
            for node in self._nodes.values():
                node.retries_at = 0
        has_gpus = self._nodes and (self._inventory.last_seen or await self._inventory.gpus())
        for node in list(self._nodes.values()) if has_gpus else ():
            if now() >= node.retries_at and self._jobs.is_running(node.name):
                await self._look_at(node)
        self._give_orders()
        if self._tasks:  # their node has no slurmd just now
            tasks, self._tasks = self._tasks, []
            alive = await in_thread(lambda: list(filter(processes.is_alive, tasks)))
            self._tasks += alive
        self._settled, self._leased = (
            set(filter(self._hierarchy.exists, each)) for each in (self._settled, self._leased)
        )

    async def _look_at(self, node: _Node) -> None:
        try:
            await self._follow_setup(node)
            tasks, self._tasks = self._tasks, []
            for task in tasks:
                with contextlib.suppress(GpufenceError, OSError, asyncio.TimeoutError):
                    await self._read_hint(task)
            if not node.is_compared or node.failing:
                await self._compare(node)
        except (GpufenceError, OSError) as error:
            if not node.retries.has_begun:
                log.warning(
                    "cannot yet check the jobs of Slurm's %s: %s", node.name, describe(error)
                )
        if node.is_compared and not node.failing:
            node.retries.reset()
        else:
            node.retries_at = now() + node.retries.next_seconds()

    async def _follow_setup(self, node: _Node) -> None:
        """Reads each load at once, before anyone edits the files again."""
        try:
            setup = await self._jobs.setup(node.name)
        except (GpufenceError, OSError) as error:
            node.is_compared = False
            node.problem = str(error) if isinstance(error, NotLoadedError) else None
            raise
        node.problem = None
        if setup is not node.setup:
            is_same_load = node.setup is not None and node.setup.devices is setup.devices
            node.is_compared &= is_same_load
            node.setup = setup
            kinds = gres.other_kinds_with_gpus(setup.devices, await self._inventory.gpus())
            numbering.list_other_gres(node.name, kinds)
            self._give_orders()
        if not setup.scope:
            raise SchedulerError(setup.flaw or "")

    def note_leases(self) -> None:
        self._leased.update(
            lease.cgroups[0] for lease in self._ledger.live(NAME) if not lease.provisional
        )

    async def _anchor_if_begun(self, cgroup: Cgroup) -> None:
        with contextlib.suppress(OSError, RefusedError):
            async with self._daemon.leases.making(cgroup.path):
                if await self._jobs.has_begun(cgroup):
                    await in_thread(steps.anchor, self._hierarchy, cgroup)

    def _node_of(self, job_path: str) -> _Node | None:
        scope = job_path.rpartition("/")[0]
        return next((n for n in self._nodes.values() if n.setup and n.setup.scope == scope), None)

    def _give_orders(self) -> None:
        """Has each new job paused where our Prolog may not run for it."""
        setups = ((node, self._jobs.last_known_setup(node.name)) for node in self._nodes.values())
        scopes = [s.scope for n, s in setups if s and s.scope and (n.was_open or not s.has_prolog)]
        self._new_cgroups.follow(Orders(scopes, _LONGEST_PAUSE_SECONDS, always=True))

    async def _lease_early(self, cgroup: Cgroup) -> None:
        """The cgroup is frozen meanwhile, with a slurmstepd that has yet to start a task."""
        if (node := self._node_of(cgroup.path)) and not self._daemon.leases.has_made(cgroup.path):
            self._paused.add(cgroup)
            try:
                setup, jobs = await self._jobs_on(node)
                if record := jobs.get(cgroup.path):
                    await self._try_to_lease(node, setup, record, cgroup.path)
            except (GpufenceError, OSError):
                node.is_compared = False
                raise
            finally:
                self._paused.discard(cgroup)

    async def _read_hint(self, task: ProcessId) -> None:
        """A job can forge its variables. That only has the controller asked, once for the job."""
        path = steps.job_above(await in_thread(processes.cgroup_path, task))
        node = self._node_of(path) if path else None
        if not (path and node and node.setup):
            return
        cgroup = self._hierarchy.look_up(path)
        lease = self._ledger.on_cgroup(cgroup.id)
        if cgroup in self._settled or (lease and lease.provisional):
            return
        # Reading it waits for the task's memory, which can be slow.
        hints = await SlowCall(lambda: _hints_of(task)).result(_ENVIRONMENT_SECONDS)
        named = node.setup.gpus_at(
            (("gpu", at) for at in hints), self._inventory.last_seen
        ).values()
        if not all(lease and lease.holds(gpu) for gpu in named):
            node.doubted.add(cgroup)
            node.is_compared = False

    async def _compare(self, node: _Node) -> None:
        """Goes through the controller's jobs on a node, and leases what is missing."""
        setup, jobs = await self._jobs_on(node)
        for job_id in node.failing - {record.id for record in jobs.values()}:
            self._note_success(node, job_id)
        # A job whose lock is taken is in its hook, or paused, and that sees to its lease.
        free = {p: r for p, r in jobs.items() if not self._leases.lock(node.name, r.id).locked()}
        await asyncio.gather(*(self._try_to_lease(node, setup, r, p) for p, r in free.items()))
        node.is_compared, node.was_open = True, False

    async def _jobs_on(self, node: _Node) -> tuple[Setup, dict[str, Record]]:
        """Maps the path of each job's cgroup, which need not exist yet, to the job."""
        setup = await self._jobs.setup(node.name)
        controller = await self._jobs.controller(node.name)
        records = [r for r in await controller.jobs_on(node.name) if r.state != "CONFIGURING"]
        if not (records and setup.names_by_sluid):
            return setup, {setup.job_cgroup(each.id, ""): each for each in records}
        sluids = await controller.sluids_on(node.name)
        return setup, {setup.job_cgroup(r.id, sluids[r.id]): r for r in records if r.id in sluids}

    async def _try_to_lease(self, node: _Node, setup: Setup, record: Record, path: str) -> None:
        async with self._leases.lock(node.name, record.id):
            try:
                with contextlib.suppress(JobEndedError):
                    await self._lease(node, setup, record, path)
                self._note_success(node, record.id)
            except (GpufenceError, OSError) as error:
                node.failing.add(record.id)
                cgroup = self._cgroup_at(path)
                # Unless it is a refusal, the job may well have no GPU at all.
                if cgroup and isinstance(error, RefusedError) and await self._has_begun(cgroup):
                    self._missed.note_failure((node.name, record.id), f"job {record.id}", error)
                    if cgroup in self._paused:
                        with contextlib.suppress(SchedulerError):
                            controller = await self._jobs.controller(node.name)
                            await controller.send_back(record, f"gpufence: {error}")

    def _note_success(self, node: _Node, job_id: str) -> None:
        node.failing.discard(job_id)
        self._missed.forget_failure((node.name, job_id))

    async def _has_begun(self, cgroup: Cgroup) -> bool:
        return cgroup in self._paused or await self._jobs.has_begun(cgroup)

    async def _lease(self, node: _Node, setup: Setup, record: Record, path: str) -> None:
        cgroup = self._cgroup_at(path)
        lease = self._ledger.on_cgroup(cgroup.id) if cgroup else None
        if lease:
            is_unsure = cgroup in node.doubted and lease.state is State.LEASED
        else:
            was_released = cgroup in self._leased
            is_ending = cgroup is None and self._leases.has_met(node.name, record.id)
            is_unsure = not (was_released or is_ending or cgroup in self._settled)
        if not is_unsure:
            return

        allocation = await self._jobs.allocation(record, node.name, self._inventory.last_seen)
        by_place = await self._inventory.choose(
            lambda gpus: setup.gpus_at(allocation.places, gpus), dict.values
        )
        gpus, shared = allocation.among(by_place)
        lease = lease and self._ledger.get(lease.name)
        if lease and not all(map(lease.holds, gpus)):
            lease = self._daemon.leases.enlarge(lease, gpus, shared)
            numbering.write(lease, by_place, setup, self._daemon.state.config.visible_devices)
            cause = "Prolog was told fewer GPUs than the controller gave it"
            self._missed.report(lease, Miss.SMALL_LEASE, cause)
        elif gpus and not lease:
            async with self._daemon.leases.making(path):
                cgroup = await in_thread(self._leases.make_cgroup, path, record.uid)
                await in_thread(steps.anchor, self._hierarchy, cgroup)
                wanted = Lease(record.id, NAME, record.uid, record.user, gpus, (cgroup,))
                wanted = replace(wanted, shared=shared, slot=node.name, job_id=record.id)
                wanted = replace(wanted, known_as=record.known_as)
                # Only under ConstrainDevices are Slurm's own numbers right inside a fence.
                if setup.constrains_devices and not node.was_open:
                    lease = await self._daemon.leases.acquire(wanted, [], has_begun=True)
                else:
                    lease = await self._daemon.leases.watch(wanted)
            numbering.write(lease, by_place, setup, self._daemon.state.config.visible_devices)
            if not node.was_open:
                in_background(self._report_unless_prolog_asks(node, setup, lease))
        if cgroup:
            node.doubted.discard(cgroup)
            self._settled.add(cgroup)

    async def _report_unless_prolog_asks(self, node: _Node, setup: Setup, lease: Lease) -> None:
        assert lease.job_id
        [cgroup] = lease.cgroups
        has_begun = await self._has_begun(cgroup)
        await asyncio.sleep(_PROLOG_SECONDS)
        while setup.has_prolog and await in_thread(steps.is_in_prolog, self._hierarchy, cgroup):
            if self._leases.has_met(node.name, lease.job_id):
                return
            await asyncio.sleep(_PROLOG_SECONDS)  # the site's own can run ahead of ours
        if not has_begun or self._leases.has_met(node.name, lease.job_id):
            return
        if setup.has_prolog:
            cause = "its Prolog did not reach the daemon; run: gpufence doctor"
            self._missed.report(lease, Miss.SKIPPED_HOOK, cause)
        else:
            cause = (
                "the configuration that slurmd has loaded lacks gpufence's lines; "
                "run: gpufence integrate slurm --write; scontrol reconfigure"
            )
            self._missed.report(lease, Miss.MISSING_CONFIGURATION, cause)

    def _cgroup_at(self, path: str) -> Cgroup | None:
        with contextlib.suppress(RefusedError):
            return self._hierarchy.look_up(path)
        return None


def _hints_of(task: ProcessId) -> set[int]:
    """The positions of the GPUs that Slurm has told a task."""
    names = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
    texts = (processes.environment_variable(task, name) or "" for name in names)
    return {int(at) for text in texts if _HINT.fullmatch(text) for at in text.split(",")}
