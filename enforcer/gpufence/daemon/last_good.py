"""The last settings that were in force, for a boot at which the file or the daemon fails."""

import asyncio
import contextlib
from pathlib import Path

from gpufence_hooks import modes

from .. import config, paths, store
from ..background import SlowCall
from ..config import Config
from ..errors import ConfigError, describe

_SAVE_SECONDS = 2


def read(file: Path) -> Config:
    """Only the usual file may be missing, and then means the defaults."""
    if file != paths.CONFIG and not file.exists():
        raise ConfigError(f"{file} is gone")
    return config.load(file)


def for_start(file: Path) -> tuple[Config, str | None]:
    """Returns the settings to start with, and the file's fault if they are not the file's."""
    try:
        return read(file), None
    except ConfigError as error:
        if (last := store.load_settings(file)) is None:
            raise
        return last, str(error)


class LastGood:
    """Saves the settings and the mode in a thread, since the disk can stall."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._wanted: tuple[Config, str] | None = None
        self._saved: tuple[Config, str] | None = None
        self._saving = SlowCall(self._save)
        self.failure: str | None = None

    async def keep(self, settings: Config) -> None:
        """Waits only a moment. Call it again to retry."""
        self._wanted = settings, modes.DISARMED if store.is_disarmed() else settings.mode
        if self._wanted != self._saved:
            with contextlib.suppress(asyncio.TimeoutError):
                await self._saving.result(_SAVE_SECONDS)

    def _save(self) -> None:
        wanted = self._wanted
        assert wanted
        try:
            if store.load_settings(self._file) != wanted[0]:
                store.save_settings(self._file, wanted[0])
            store.remember_mode(wanted[1])
            self._saved, self.failure = wanted, None
        except OSError as error:
            self.failure = f"a reboot may not keep these settings: {describe(error)}"
