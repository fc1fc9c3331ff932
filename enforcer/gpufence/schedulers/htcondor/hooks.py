"""HTCondor's part of the daemon."""

from collections.abc import Sequence

from ... import gpulist
from ...node.arrivals import Arrival
from ...protocol import Reply
from ..api import Caller, Hooks, Route
from ..services import Daemon
from .advertiser import StartdAdvertiser
from .jobs import HtcondorJobs
from .leases import HtcondorLeases
from .requests import FenceJob, WatchAd
from .watch import HtcondorWatch


class HtcondorHooks(Hooks):
    """Answers the wrapper and the cron job, and looks for jobs that ran no wrapper."""

    def __init__(self, jobs: HtcondorJobs, daemon: Daemon) -> None:
        self._state = daemon.state
        self._advertiser = StartdAdvertiser(jobs, daemon)
        self._leases = HtcondorLeases(jobs, daemon, self._advertiser)
        self._watch = HtcondorWatch(jobs, daemon, self._leases, self._advertiser)

    def routes(self) -> list[Route]:
        return [
            Route(FenceJob, self._fence_job, is_for_everyone=True, waits=True),
            Route(WatchAd, self._watch_ad, is_for_everyone=True, waits=True),
        ]

    async def start(self, node_was_open: bool) -> None:
        await self._watch.start(node_was_open)

    async def look(self, arrivals: Sequence[Arrival]) -> None:
        await self._watch.look(arrivals)

    def on_change(self) -> None:
        self._watch.note_leases()
        self._advertiser.wake()

    def warnings(self) -> list[str]:
        return self._advertiser.warnings()

    async def _fence_job(self, _: FenceJob, caller: Caller) -> Reply:
        lease = await self._leases.fence(caller.require_process())
        variables = gpulist.variables(lease.gpus, self._state.config.visible_devices)
        return {"variables": variables if self._state.fences(lease) else None}

    async def _watch_ad(self, _: WatchAd, caller: Caller) -> Reply:
        return await self._advertiser.serve(caller)
