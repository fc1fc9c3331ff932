"""The daemon's view of the GPUs. The driver can hang, and NVML is asked only where it must be."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from ...background import in_background, in_thread
from ...coalesce import SharedCall
from ...errors import NeedsNvmlError, NvmlFailedError, UnusableGpuError
from ...gpu import EXCLUDED, Gpu, pci_address
from ...node import inventory
from ...node.nvml import Card, NvmlWorker, Survey
from ...timeouts import Backoff, now, wait_for
from . import uevents
from .driver import DriverFiles

T = TypeVar("T")

_FIRST_SURVEY_SECONDS = 3
_FIRST_RETRY_SECONDS, _RESURVEY_SECONDS = 5, 300


class GpuWatch:
    """Keeps the GPUs and the fenced devices current, and calls `on_change` when they change."""

    def __init__(self, amd_gpus: inventory.AmdChoice) -> None:
        self.last_seen: list[Gpu] = []
        self.has_been_seen = False
        self.fenced: tuple[inventory.DeviceRange, ...] = ()
        self.survey = Survey()
        self.on_change: Callable[[], None] = lambda: None
        self._amd_gpus = amd_gpus
        self._fingerprint = inventory.Fingerprint([], [], [], None)
        self._driver = DriverFiles(self._look_again)
        self._nvml = NvmlWorker()
        self._fingerprints = SharedCall(self._take_fingerprint)
        self._readings = SharedCall(self._read)
        self._surveys = SharedCall(self._take_survey)
        self._resurveys_at = 0.0
        self._retries = Backoff(_FIRST_RETRY_SECONDS, _RESURVEY_SECONDS)
        self._latest = Survey()  # without what `survey` keeps from earlier ones
        self._is_surveyed = False

    async def find_fenced_devices(self) -> None:
        """Call it first. It does not wait for the driver, so neither does arming the guard."""
        await self._fingerprints.result()

    def follow_uevents(self) -> None:
        uevents.watch(self._on_uevent)

    async def aclose(self) -> None:
        await self._nvml.stop()

    async def tick(self) -> None:
        if await self._fingerprints.result() or self._wants_survey():
            self._look_again()

    @property
    def awaits_nvml(self) -> bool:
        """Whether a name that means nothing now may soon mean a GPU."""
        return not self._is_surveyed and any(map(_needs_nvml, self.last_seen))

    async def gpus(self) -> list[Gpu]:
        """Reads them afresh. It never waits for NVML, and for the driver only over a new GPU."""
        return await self._readings.result()

    async def surveyed_gpus(self) -> list[Gpu]:
        """Reads them after a survey by NVML that begins after this call."""
        await self._surveys.result()
        found = await self.gpus()
        self._is_surveyed = True
        return found

    async def choose(
        self, choice: Callable[[list[Gpu]], T], chosen: Callable[[T], Iterable[Gpu]]
    ) -> T:
        """Resolves names. NVML confirms each MIG instance, as its UUID can move to other ids."""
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

    async def _read(self) -> list[Gpu]:
        await self._fingerprints.result()
        fingerprint = self._fingerprint
        information = await self._driver.read(fingerprint.folders)
        read = functools.partial(
            inventory.read_gpus, adapters=fingerprint.adapters, information=information
        )
        found = await in_thread(read, self._amd_gpus, self.survey)
        if found != self.last_seen or not self.has_been_seen:
            self.last_seen, self.has_been_seen = found, True
            self.on_change()
        if self._wants_survey():
            self._resurveys_at = now() + _RESURVEY_SECONDS
            in_background(self._survey_and_read())
        return found

    def _as_confirmed(self, gpu: Gpu, survey: Survey) -> Gpu:
        is_unconfirmed = gpu.mig and not survey.card(gpu.address, None, gpu.minor)
        return replace(gpu, uuid=None) if is_unconfirmed else gpu

    async def _take_fingerprint(self) -> bool:
        """Returns whether the hardware has changed."""
        before, after = self._fingerprint, await in_thread(inventory.Fingerprint.take)
        if after == before:
            return False
        self.fenced = await in_thread(inventory.fenced_ranges, self._amd_gpus)
        self._fingerprint = after
        self._forget(lambda card: after.of(card) != before.of(card))
        self.on_change()
        return True

    def _forget(self, is_outdated: Callable[[Card], bool]) -> None:
        kept = tuple(card for card in self.survey.cards if not is_outdated(card))
        self.survey, self._resurveys_at, self._is_surveyed = Survey(kept), 0, False

    def _on_uevent(self, address: str | None) -> None:
        """procfs can give a card that is bound again the very inode of the last one."""
        place = pci_address(address or "")
        self._driver.forget(address or "")
        if any(pci_address(card.address) == place for card in self.survey.cards):
            self._forget(lambda card: pci_address(card.address) == place)
        self._look_again()

    def _wants_survey(self) -> bool:
        return now() >= self._resurveys_at and any(map(_needs_nvml, self.last_seen))

    def _look_again(self) -> None:
        async def look() -> None:
            await self._fingerprints.result()  # even while a reading waits for the driver
            await self.gpus()

        in_background(look())

    async def _survey_and_read(self) -> None:
        await self.surveyed_gpus()

    async def _take_survey(self) -> None:
        began_with = self._fingerprint
        self._resurveys_at = now() + _RESURVEY_SECONDS
        survey = await self._nvml.survey()
        await self._fingerprints.result()
        cards = tuple(c for c in survey.cards if self._fingerprint.of(c) == began_with.of(c))
        self._latest = replace(survey, cards=cards)
        # One failure must not make every UUID unknown, and so take every instance offline.
        earlier = (c for c in self.survey.cards if not self._latest.card(c.address, None, None))
        is_current = self._fingerprint.folders == began_with.folders
        tally = (survey.tally if is_current else None) or self.survey.tally
        self.survey = replace(survey, cards=(*cards, *earlier), tally=tally)
        if survey.failures or (tally and tally.unnamed):
            self._resurveys_at = now() + self._retries.next_seconds()
        else:
            self._retries.reset()


def _needs_nvml(gpu: Gpu) -> bool:
    is_complete = gpu.uuid and gpu.minor is not None and gpu.index is not None
    return bool(gpu.mig) or not (gpu.amd or gpu.problem == EXCLUDED or is_complete)
