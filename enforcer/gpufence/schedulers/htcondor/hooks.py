"""HTCondor's part of the daemon."""

from collections.abc import Sequence

from ... import gpulist
from ...background import in_thread
from ...model import Lease
from ...node.arrivals import Arrival
from ...protocol import Reply
from ..api import Caller, Hooks, Route
from ..services import Daemon
from . import docker
from .advertiser import StartdAdvertiser
from .jobs import HtcondorJobs
from .leases import HtcondorLeases
from .requests import FenceContainer, FenceJob, WatchAd
from .watch import HtcondorWatch


class HtcondorHooks(Hooks):
    """Answers the wrappers and the cron job, and looks for jobs that ran no wrapper."""

    def __init__(self, jobs: HtcondorJobs, daemon: Daemon) -> None:
        self._state = daemon.state
        self._hierarchy = daemon.hierarchy
        self._advertiser = StartdAdvertiser(jobs, daemon)
        self._leases = HtcondorLeases(jobs, daemon, self._advertiser)
        self._watch = HtcondorWatch(jobs, daemon, self._leases, self._advertiser)

    def routes(self) -> list[Route]:
        return [
            Route(FenceJob, self._fence_job, is_for_everyone=True, waits=True),
            Route(FenceContainer, self._fence_container, is_for_everyone=True, waits=True),
            Route(WatchAd, self._watch_ad, is_for_everyone=True, waits=True),
        ]

    async def start(self, node_was_open: bool) -> None:
        await self._watch.start(node_was_open)

    async def look(self, arrivals: Sequence[Arrival]) -> None:
        await self._watch.look(arrivals)
        for cgroup in (each for lease in self._state.ledger.live() for each in lease.cgroups):
            if docker.is_ours(cgroup.path):
                await in_thread(docker.pass_weight_up, self._hierarchy, cgroup)

    def on_change(self) -> None:
        self._watch.note_leases()
        self._advertiser.wake()

    def warnings(self) -> list[str]:
        return self._advertiser.warnings()

    async def _fence_job(self, _: FenceJob, caller: Caller) -> Reply:
        lease = await self._leases.fence(caller.require_process())
        return {"variables": self._variables(lease)}

    async def _fence_container(self, request: FenceContainer, caller: Caller) -> Reply:
        lease, parent = await self._leases.fence_container(caller.require_process(), request)
        return {"options": await in_thread(docker.options, lease, parent, self._variables(lease))}

    def _variables(self, lease: Lease) -> dict[str, str] | None:
        variables = gpulist.variables(lease.gpus, self._state.config.visible_devices)
        return variables if self._state.fences(lease) else None

    async def _watch_ad(self, _: WatchAd, caller: Caller) -> Reply:
        return await self._advertiser.serve(caller)
