"""The daemon's view of the GPUs. The driver can hang, and NVML is asked only where it must be."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from ..errors import NeedsNvmlError, NodeError, NvmlFailedError, UnusableGpuError
from ..gpu import EXCLUDED, Gpu, pci_address
from ..node import inventory
from ..node.nvml import Card, Survey, Surveyor
from ..sharing import SharedCall
from ..timeouts import wait_for
from . import uevents
from .events import SlowCall, in_background

T = TypeVar("T")

_DRIVER_SECONDS = 20
_FIRST_SURVEY_SECONDS = 3
_FIRST_RETRY_SECONDS, _RESURVEY_SECONDS = 5, 300


class Hardware:
    def __init__(self) -> None:
        self.last_seen: list[Gpu] = []  # for those who must not wait for the driver
        self.has_been_seen = False
        self.fenced: tuple[inventory.DeviceRange, ...] = ()
        self.survey = Survey()
        self._amd_gpus: inventory.AmdChoice = "headless"
        self._listeners: list[Callable[[], None]] = []
        self._fingerprint = inventory.Fingerprint([], [], [], None)
        self._read = SlowCall(self._read_gpus)
        self._surveyor = Surveyor()
        self._surveys = SharedCall(self._take_survey)
        self._resurveys_at = 0.0
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._latest = Survey()  # without what `survey` keeps from earlier ones
        self._is_surveyed = False
        self._is_stale = False
        self._refresh: asyncio.Task[None] | None = None

    def configure(self, amd_gpus: inventory.AmdChoice) -> None:
        self._amd_gpus = amd_gpus
        self._has_changed()

    def after_each_change(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def watch(self) -> None:
        uevents.watch(self._on_uevent)

    async def aclose(self) -> None:
        await self._surveyor.stop()

    async def tick(self) -> None:
        if self._has_changed() or self._wants_survey():
            self._look_again()

    @property
    def awaits_nvml(self) -> bool:
        """Whether a name that means nothing now may soon mean a GPU."""
        return not self._is_surveyed and any(map(_needs_nvml, self.last_seen))

    async def gpus(self) -> list[Gpu]:
        """Read afresh. It never waits for NVML."""
        if not self._read.is_under_way:
            self._has_changed()
        try:
            found = await self._read.result(_DRIVER_SECONDS)
        except asyncio.TimeoutError:
            raise NodeError(f"/proc/driver/nvidia gave no answer in {_DRIVER_SECONDS} s") from None
        if found != self.last_seen or not self.has_been_seen:
            self.last_seen, self.has_been_seen = found, True
            self._announce()
        if self._wants_survey():
            self._resurveys_at = time.monotonic() + _RESURVEY_SECONDS
            in_background(self._survey_and_read())
        return found

    async def surveyed_gpus(self) -> list[Gpu]:
        """From a survey that begins after this call."""
        await self._surveys.result()
        await self._read.settled(_DRIVER_SECONDS)  # one under way has the last survey
        found = await self.gpus()
        self._is_surveyed = True
        return found

    async def choose(
        self, choice: Callable[[list[Gpu]], T], chosen: Callable[[T], Iterable[Gpu]]
    ) -> T:
        """Resolves names. After a reconfiguration, a MIG UUID can mean other instance ids."""
        try:
            outcome = choice(await self._checked_gpus())
            if not any(gpu.mig for gpu in chosen(outcome)):
                return outcome
        except NeedsNvmlError:
            pass
        gpus = await self.surveyed_gpus()
        latest = self._latest
        try:
            return choice([self._as_confirmed(gpu, latest) for gpu in gpus])
        except NeedsNvmlError as error:
            kind = NvmlFailedError if latest.failures else UnusableGpuError
            raise kind("; ".join((*latest.failures, str(error)))) from error

    async def _checked_gpus(self) -> list[Gpu]:
        """A GPU with no UUID is asleep or dead, and only NVML tells which. It gets a moment."""
        gpus = await self.gpus()
        has_nameless = any(_needs_nvml(gpu) and not (gpu.uuid or gpu.mig) for gpu in gpus)
        if has_nameless and not self._is_surveyed:
            with contextlib.suppress(asyncio.TimeoutError):
                return await wait_for(self.surveyed_gpus(), _FIRST_SURVEY_SECONDS)
        return gpus

    def _read_gpus(self) -> list[Gpu]:
        return inventory.read_gpus(self._amd_gpus, self.survey, adapters=self._fingerprint.adapters)

    def _as_confirmed(self, gpu: Gpu, survey: Survey) -> Gpu:
        is_unconfirmed = gpu.mig and not survey.card(gpu.address, None, gpu.minor)
        return replace(gpu, uuid=None) if is_unconfirmed else gpu

    def _has_changed(self) -> bool:
        before, now = self._fingerprint, inventory.Fingerprint.take()
        if now == before:
            return False
        self.fenced, self._fingerprint = inventory.fenced_ranges(self._amd_gpus), now
        self._forget(lambda card: now.of(card) != before.of(card))
        self._announce()
        return True

    def _forget(self, is_outdated: Callable[[Card], bool]) -> None:
        kept = tuple(card for card in self.survey.cards if not is_outdated(card))
        self.survey, self._resurveys_at, self._is_surveyed = Survey(kept), 0, False

    def _on_uevent(self, address: str | None) -> None:
        """procfs can give a card that is bound again the very inode of the last one."""
        place = pci_address(address or "")
        if any(pci_address(card.address) == place for card in self.survey.cards):
            self._forget(lambda card: pci_address(card.address) == place)
        self._look_again()

    def _wants_survey(self) -> bool:
        return time.monotonic() >= self._resurveys_at and any(map(_needs_nvml, self.last_seen))

    def _announce(self) -> None:
        for listener in self._listeners:
            listener()

    def _look_again(self) -> None:
        async def refresh() -> None:
            while self._is_stale:
                self._is_stale = False
                await self._read.settled(_DRIVER_SECONDS)
                await self.gpus()

        self._is_stale = True
        if self._refresh is None or self._refresh.done():
            self._refresh = in_background(refresh())

    async def _survey_and_read(self) -> None:
        await self.surveyed_gpus()

    async def _take_survey(self) -> None:
        began_with = self._fingerprint
        self._resurveys_at = time.monotonic() + _RESURVEY_SECONDS
        survey = await self._surveyor.survey()
        self._has_changed()
        cards = tuple(c for c in survey.cards if self._fingerprint.of(c) == began_with.of(c))
        self._latest = replace(survey, cards=cards)
        # One failure must not make every UUID unknown, and so take every instance offline.
        earlier = (c for c in self.survey.cards if not self._latest.card(c.address, None, None))
        is_current = self._fingerprint.folders == began_with.folders
        tally = (survey.tally if is_current else None) or self.survey.tally
        self.survey = replace(survey, cards=(*cards, *earlier), tally=tally)
        if survey.failures or (tally and tally.unnamed):
            self._resurveys_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, _RESURVEY_SECONDS)
        else:
            self._retry_seconds = _FIRST_RETRY_SECONDS


def _needs_nvml(gpu: Gpu) -> bool:
    is_complete = gpu.uuid and gpu.minor is not None and gpu.index is not None
    return bool(gpu.mig) or not (gpu.amd or gpu.problem == EXCLUDED or is_complete)


hardware = Hardware()  # a process has one node
