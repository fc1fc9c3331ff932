"""Questions for the driver and the user directory, either of which can hang."""

import asyncio

from ..errors import NodeError
from ..model import Gpu
from ..node import inventory, processes
from .events import SlowCall

_DRIVER_SECONDS = 20
DIRECTORY_SECONDS = 2

_inventory = SlowCall(inventory.read_gpus)
last_seen_gpus: list[Gpu] = []  # for those who must not wait for the driver


async def gpus() -> list[Gpu]:
    try:
        last_seen_gpus[:] = found = await _inventory.result(_DRIVER_SECONDS)
        return found
    except asyncio.TimeoutError:
        raise NodeError(f"/proc/driver/nvidia gave no answer in {_DRIVER_SECONDS} s") from None


async def user_name(uid: int) -> str:
    try:
        return await SlowCall(lambda: processes.user_name(uid)).result(DIRECTORY_SECONDS)
    except asyncio.TimeoutError:
        return str(uid)
