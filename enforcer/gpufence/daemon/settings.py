"""Puts the configuration into force: at the start, and again on a reload."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from .. import config, paths, store
from ..config import Config
from ..errors import ConfigError, GpufenceError, NodeError, describe
from ..node.cgroups import Hierarchy
from ..node.exemptions import doubts
from .chronicle import chronicle
from .denials import DenialLog
from .handover import Handovers
from .inspector import Inspector
from .keeper import Keeper
from .users import ExemptUsers

log = logging.getLogger(__name__)


class Adopts(Protocol):
    async def start(self, node_was_open: bool) -> None:
        """Finds the jobs that are already running, before enforcement begins."""


class Settings:
    def __init__(
        self,
        file: Path,
        hierarchy: Hierarchy,
        keeper: Keeper,
        handovers: Handovers,
        inspector: Inspector,
        adoptions: Sequence[Adopts],
        denials: DenialLog,
    ) -> None:
        self.file = file
        self._hierarchy = hierarchy
        self._keeper = keeper
        self._handovers = handovers
        self._inspector = inspector
        self._adoptions = adoptions
        self._denials = denials
        self._users = ExemptUsers(keeper.config.exempt_users)
        self._one_at_a_time = asyncio.Lock()

    async def start(self, node_was_open: bool) -> None:
        """Arms the guard, or raises."""
        await self.resolve_users()
        await self._adopt(node_was_open)
        self._keeper.start()
        await self._close_node()

    async def resolve_users(self) -> None:
        """While the directory service hangs, the last answer stands."""
        async with self._one_at_a_time:
            if (uids := await self._users.resolve()) is not None:
                self._keeper.exempt_uids = uids

    async def reload(self) -> list[str]:
        """Returns the settings that changed. A file with a fault changes nothing."""
        async with self._one_at_a_time:
            try:
                old, new = self._keeper.config, self._read()
                if new.amd_gpus != old.amd_gpus:
                    # Jobs on a GPU that was not fenced have no lease, and would lose it.
                    raise ConfigError("to change amd_gpus, drain the node and restart the daemon")
                users = ExemptUsers(new.exempt_users)
                if (uids := await users.resolve()) is None:
                    raise ConfigError("the user directory gives no answer about exempt_users")
            except ConfigError as error:
                log.error("not reloaded: %s", error)
                raise ConfigError(f"{error}; nothing has changed") from error
            changes = config.changes(old, new)
            await self._denials.report()  # under the mode in which they were counted
            # Whoever the old settings let in may still hold a GPU, so grants wait for the scan.
            with self._handovers.paused():
                await self._change_mode(old, new)
                self._users, self._keeper.exempt_uids, self._keeper.config = users, uids, new
                chronicle.megabytes = new.log_megabytes
                message = f"reloaded {self.file}: {', '.join(changes) or 'no change'}"
                chronicle.record("reload", message, mode=new.mode, changes=changes)
                try:
                    self._keeper.commit()
                except (GpufenceError, OSError) as error:
                    problem = "the new settings stand, and reach the kernel once this ends"
                    raise NodeError(f"{problem}: {describe(error)}") from error
                finally:
                    await self._close_node()
            return changes

    def warnings(self) -> list[str]:
        return doubts(self._keeper.config, self._users.missing, self._hierarchy)

    def unloaded(self) -> list[str]:
        """Warns of a file that no longer says what is in force."""
        try:
            changes = config.changes(self._keeper.config, self._read())
        except GpufenceError as error:
            return [f"the daemon would not start again: {describe(error)}"]
        waiting = f"{self.file} has {', '.join(changes)}, which waits for: gpufence reload"
        return [waiting] if changes else []

    def _read(self) -> Config:
        if self.file != paths.CONFIG and not self.file.exists():
            raise ConfigError(f"{self.file} is gone")
        return config.load(self.file)

    async def _change_mode(self, old: Config, new: Config) -> None:
        if new.mode == old.mode or store.is_disarmed():
            return
        store.write_mode(new.mode)  # first, so that no hook passes a job through unadopted
        if new.mode == "enforce":
            try:
                await self._adopt(node_was_open=True)
            except BaseException:
                store.write_mode(old.mode)
                raise
        else:
            # Before any exemption goes, or its owner would be denied in between.
            self._keeper.config = replace(old, mode=new.mode)
            self._keeper.commit()

    async def _adopt(self, node_was_open: bool) -> None:
        for adoption in self._adoptions:
            await adoption.start(node_was_open)

    async def _close_node(self) -> None:
        if self._keeper.enforcing:
            paths.UNFENCED.unlink(missing_ok=True)
        await self._inspector.start()
