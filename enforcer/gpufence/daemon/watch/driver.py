"""Reads the driver's `information` files, and remembers them for when the driver is busy.

Reading one takes a lock of the whole driver, which an exiting job holds while its memory is freed.
What a file says of a GPU holds for as long as that GPU's folder does.
"""

import asyncio
import contextlib
import json
import logging
from collections.abc import Callable, Sequence

from ... import files, paths
from ...background import SlowCall
from ...gpu import pci_address
from ...node import inventory
from ...node.inventory.nvidia import Information

_PATIENCE_SECONDS = 0.5  # once for each stall
_QUIET_SECONDS = 10

log = logging.getLogger(__name__)

Folder = tuple[str, int]  # a GPU's address, and its folder's inode


class DriverFiles:
    """The text of each GPU's file: fresh if the driver answers at once, and else as last read."""

    def __init__(self, on_late_news: Callable[[], None]) -> None:
        self._on_late_news = on_late_news
        self._texts: dict[Folder, str | OSError] = _load()
        self._read = SlowCall(_read)
        self._is_late = False

    async def read(self, folders: Sequence[Folder]) -> Information:
        """Waits for a busy driver only if there is a GPU whose file has never been read."""
        if any(each not in self._texts for each in folders):
            if self._read.is_under_way:  # it may have begun before that GPU came
                await asyncio.wait([self._read.start()])
            reading = self._read.start()
            if not (await asyncio.wait([reading], timeout=_QUIET_SECONDS))[0]:
                log.warning("waiting for the driver to describe its GPUs; its lock may be held")
            self._keep(await asyncio.shield(reading))
        else:
            try:
                self._keep(await self._read.result(_PATIENCE_SECONDS))
            except asyncio.TimeoutError:
                if not self._is_late:
                    self._is_late = True
                    self._read.start().add_done_callback(self._take_late_answer)
                if any(each not in self._texts for each in folders):
                    return await self.read(folders)
                return {folder[0]: self._texts[folder] for folder in folders}
        return {address: text for (address, _), text in self._texts.items()}

    def forget(self, address: str) -> None:
        place = pci_address(address)
        self._texts = {f: text for f, text in self._texts.items() if pci_address(f[0]) != place}

    def _take_late_answer(self, answer: "asyncio.Future[dict[Folder, str | OSError]]") -> None:
        self._is_late = False
        if not answer.exception() and self._keep(answer.result()):
            self._on_late_news()

    def _keep(self, texts: dict[Folder, str | OSError]) -> bool:
        """Returns whether they are new. They are saved, as the next daemon may meet a stall."""
        before, self._texts = _readable(self._texts), texts
        if is_new := _readable(texts) != before:
            with contextlib.suppress(OSError):
                files.replace(paths.DRIVER_FILES, json.dumps(_readable(texts)) + "\n", 0o600)
        return is_new


def _read() -> dict[Folder, str | OSError]:
    inodes = dict(inventory.gpu_folders())
    found = inventory.read_information()
    return {(address, inodes.get(address, 0)): text for address, text in found.items()}


def _readable(texts: dict[Folder, str | OSError]) -> list[tuple[str, int, str]]:
    return [(*folder, text) for folder, text in texts.items() if isinstance(text, str)]


def _load() -> dict[Folder, str | OSError]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        saved = json.loads(paths.DRIVER_FILES.read_bytes())
        return {(str(address), int(inode)): str(text) for address, inode, text in saved}
    return {}
