"""Tells the startd what it must not offer, so that a refused job does not come straight back."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass, field

from gpufence_hooks import modes

from ... import store
from ...errors import (
    GpufenceError,
    NvmlFailedError,
    RefusedError,
    SchedulerError,
    UnusableGpuError,
    describe,
)
from ...ledger.obstacles import BlockedError
from ...model import Gpu, Identity, Lease, ProcessId
from ...protocol import Reply
from ...timeouts import Backoff, is_set_within, now
from ..api import Caller
from ..services import Daemon
from . import ads, advert, offline
from .jobs import HtcondorJobs
from .startd import Startd

_RETRY_SECONDS = 5
_TELL_SECONDS = 20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 60, 3600

log = logging.getLogger(__name__)


@dataclass
class _Pause:
    """How long one user's GPU jobs are kept away."""

    lengths: Backoff = field(
        default_factory=lambda: Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
    )
    ends: float = 0


@dataclass(eq=False)
class _Watcher:
    """One startd's cron job."""

    startd: Startd
    news: asyncio.Event = field(default_factory=asyncio.Event)
    told: asyncio.Event = field(default_factory=asyncio.Event)
    acted_on: object = None  # what its offline list was last made from
    problem: str | None = None
    retries_at: float = 0


class StartdAdvertiser:
    """Keeps each startd's ad and its list of offline GPUs true to the ledger."""

    def __init__(self, jobs: HtcondorJobs, daemon: Daemon) -> None:
        self._jobs = jobs
        self._state = daemon.state
        self._ledger = daemon.state.ledger
        self._inventory = daemon.inventory
        self._watchers: list[_Watcher] = []
        self._contested: set[tuple[Gpu, Identity]] = set()  # each with the job that is in the way
        self._has_met_unusable_id = False
        self._has_lost_contact = False
        self._pauses: dict[str, _Pause] = {}
        self._paused_as: dict[int, str] = {}  # by uid

    @property
    def has_listener(self) -> bool:
        return bool(self._watchers)

    def warnings(self) -> list[str]:
        problems = [
            f"the startd starts no GPU job: {w.problem}" for w in self._watchers if w.problem
        ]
        paused = (f"GPU jobs of {user} are kept away, after a refusal" for user in self._paused())
        return [*problems, *paused]

    async def serve(self, caller: Caller) -> Reply:
        """Sends the ad at each change, for as long as the cron job listens."""
        startd = self._jobs.startd_of(caller.require_process())
        if startd is None:
            raise RefusedError("only the startd's cron job may watch its ad")
        watcher = _Watcher(startd)
        self._watchers.append(watcher)
        sent = None
        try:
            while True:
                watcher.news.clear()
                await self._update_offline_list(watcher)
                if sent != (sent := self._ad(watcher)):
                    await caller.send(sent)
                if not watcher.news.is_set():
                    watcher.told.set()
                await is_set_within(watcher.news, _RETRY_SECONDS)
        finally:
            watcher.told.set()
            self._watchers.remove(watcher)

    def note_success(self, lease: Lease) -> None:
        if lease.gpus and lease.uid in self._paused_as:
            self._pauses.pop(self._paused_as.pop(lease.uid), None)
            self.wake()

    async def note_refusal(self, starter: ProcessId, uid: int, error: Exception) -> None:
        """Returns once the startd knows. The remedy is as narrow as the cause allows."""
        if not self._watchers or not self._state.enforcing:
            return
        if isinstance(error, BlockedError) and any(each.gpu for each in error.obstacles):
            for each in error.obstacles:
                if each.gpu and (other := each.holder or each.waiter):
                    # HTCondor would go on to offer the other GPUs of a lease that is not its own.
                    gpus = other.gpus if not other.is_scheduled else (each.gpu,)
                    self._contested.update((gpu, other.identity) for gpu in gpus)
        elif isinstance(error, UnusableGpuError):
            self._has_met_unusable_id = True
            if isinstance(error, NvmlFailedError):  # its id may well stay online
                await self._pause_user(starter, uid)
        elif isinstance(error, SchedulerError):
            self._has_lost_contact = True
        elif not self._state.failure:
            await self._pause_user(starter, uid)
        self.wake()
        await asyncio.gather(*(is_set_within(w.told, _TELL_SECONDS) for w in self._watchers))

    async def _pause_user(self, starter: ProcessId, uid: int) -> None:
        """Keeps only this user's jobs away, because a user can bring such a refusal about."""
        user = None
        with contextlib.suppress(GpufenceError, OSError):
            user = await self._jobs.gpu_user(starter)
        if user and user not in self._paused() and not self._ledger.owned_by(starter):
            pause = self._pauses.setdefault(user, _Pause())
            seconds = pause.lengths.next_seconds()
            pause.ends = now() + seconds
            self._paused_as[uid] = user
            log.warning("keeping GPU jobs of %s away for %d s", user, seconds)

    def _paused(self) -> list[str]:
        return [user for user, pause in self._pauses.items() if pause.ends > now()]

    def wake(self) -> None:
        for watcher in self._watchers:
            watcher.told.clear()
            watcher.news.set()

    def _ad(self, watcher: _Watcher) -> bytes:
        ids = watcher.startd.offline_since
        if not self._state.enforcing:
            mode = modes.DISARMED if store.is_disarmed() else self._state.config.mode
            return advert.cron_output(mode, None, (), ids, ())
        problem = self._state.failure or watcher.problem
        return advert.cron_output("enforce", problem, self._ledger.quarantines, ids, self._paused())

    async def _update_offline_list(self, watcher: _Watcher) -> None:
        if now() < watcher.retries_at:
            return
        try:
            await self._take_offline(watcher)
            watcher.problem = None
        except (GpufenceError, OSError) as error:
            if watcher.problem != describe(error):
                log.error("%s", describe(error))
            watcher.problem, watcher.retries_at = describe(error), now() + _RETRY_SECONDS

    async def _take_offline(self, watcher: _Watcher) -> None:
        startd = watcher.startd
        if self._has_lost_contact:
            await startd.slot_ads()
            self._has_lost_contact = False
        enforcing = self._state.enforcing
        checks_ids = enforcing and self._has_met_unusable_id
        gpus = await self._inventory.gpus() if checks_ids else list(self._inventory.last_seen)
        out_of_use = list(filter(self._is_out_of_use, gpus)) if enforcing else []
        basis = (out_of_use, gpus if checks_ids else None)
        if basis == watcher.acted_on:
            return

        ids = set()
        if out_of_use or checks_ids:
            by_id = ads.gpus_by_id(await startd.slot_ads(), gpus)
            ids = {name for name, gpu in by_id.items() if gpu in out_of_use or gpu is None}
        is_unsure = watcher.acted_on is None and offline.is_on_file(startd)
        if ids != startd.offline_since.keys() or is_unsure:
            watcher.acted_on = None
            await offline.set_ids(startd, ids)
            log.info("offline in HTCondor: %s", ", ".join(sorted(ids)) or "no GPU")
        watcher.acted_on = basis

    def _is_out_of_use(self, gpu: Gpu) -> bool:
        own = {each for each in self._contested if each[0].overlaps(gpu)}
        claims = {
            lease.identity for lease in self._ledger.held_or_wanted() if own and lease.holds(gpu)
        }
        self._contested -= {each for each in own if each[1] not in claims}
        return bool(self._ledger.quarantines_of(gpu) or own & self._contested)
