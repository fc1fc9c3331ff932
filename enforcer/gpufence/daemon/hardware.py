"""The daemon's view of the GPUs. The driver can hang, and NVML is asked only where it must be."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from ..errors import NeedsNvmlError, NodeError, UnusableGpuError
from ..model import Gpu
from ..node import inventory
from ..node.nvml import Survey, Surveyor
from . import uevents
from .events import SlowCall, in_background

T = TypeVar("T")

_DRIVER_SECONDS = 20
_RESURVEY_SECONDS = 300


class Hardware:
    def __init__(self) -> None:
        self.last_seen: list[Gpu] = []  # for those who must not wait for the driver
        self.has_been_seen = False
        self.fenced: tuple[inventory.DeviceRange, ...] = ()
        self.survey = Survey()
        self._amd_gpus: inventory.AmdChoice = "headless"
        self._listeners: list[Callable[[], None]] = []
        self._fingerprint: object = None
        self._read = SlowCall(lambda: inventory.read_gpus(self._amd_gpus, self.survey))
        self._surveyor = Surveyor()
        self._next_survey: asyncio.Task[None] | None = None
        self._one_at_a_time = asyncio.Lock()
        self._resurveys_at = 0.0
        self._is_stale = False
        self._refresh: asyncio.Task[None] | None = None

    def configure(self, amd_gpus: inventory.AmdChoice) -> None:
        self._amd_gpus = amd_gpus
        self._has_changed()

    def after_each_change(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def watch(self) -> None:
        uevents.watch(self._look_again)

    async def aclose(self) -> None:
        await self._surveyor.stop()

    async def tick(self) -> None:
        if self._has_changed() or self._wants_survey():
            self._look_again()

    async def gpus(self) -> list[Gpu]:
        """Read afresh. It never waits for NVML."""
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
        """From a survey that begins after this call. All who wait meanwhile share one."""
        if self._next_survey is None:
            self._next_survey = asyncio.create_task(self._survey_in_turn())
        await asyncio.shield(self._next_survey)
        await self._read.settled(_DRIVER_SECONDS)  # one under way has the last survey
        return await self.gpus()

    async def choose(
        self, choice: Callable[[list[Gpu]], Awaitable[T]], chosen: Callable[[T], Iterable[Gpu]]
    ) -> T:
        """Resolves names. After a reconfiguration, a MIG UUID can mean other instance ids."""
        try:
            outcome = await choice(await self.gpus())
            if not any(gpu.mig for gpu in chosen(outcome)):
                return outcome
        except NeedsNvmlError:
            pass
        try:
            return await choice(await self.surveyed_gpus())
        except NeedsNvmlError as error:
            raise UnusableGpuError("; ".join((str(error), *self.survey.failures))) from error

    def _has_changed(self) -> bool:
        if (fingerprint := inventory.fingerprint()) == self._fingerprint:
            return False
        self.fenced = inventory.fenced_ranges(self._amd_gpus)
        # Until the next survey nothing is known by NVML's word alone: a card may have been swapped.
        self._fingerprint, self.survey, self._resurveys_at = fingerprint, Survey(), 0
        self._announce()
        return True

    def _wants_survey(self) -> bool:
        return time.monotonic() >= self._resurveys_at and any(map(needs_nvml, self.last_seen))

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

    async def _survey_in_turn(self) -> None:
        async with self._one_at_a_time:
            self._next_survey = None
            began_with = self._fingerprint
            self._resurveys_at = time.monotonic() + _RESURVEY_SECONDS
            survey = await self._surveyor.survey()
            self._has_changed()
            changed = ("the hardware changed while NVML was asked",)
            self.survey = survey if self._fingerprint == began_with else Survey((), changed)


def needs_nvml(gpu: Gpu) -> bool:
    return bool(gpu.mig) or not (gpu.amd or (gpu.uuid and gpu.minor is not None))


hardware = Hardware()  # a process has one node
