"""Puts the configuration into force: at the start, and again on a reload."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path

from gpufence_hooks import modes

from .. import config, paths, store
from ..background import SlowCall, in_thread
from ..config import Config
from ..errors import ConfigError, GpufenceError, NodeError, describe
from ..fence.loaded import Loaded
from ..findings import some
from ..node.cgroups import Hierarchy
from ..node.exemptions import doubts
from . import last_good
from .audit.denials import DenialLog
from .audit.log import AuditLog
from .leases.holders import HolderScans
from .leases.state import LeaseState
from .watch.containers import ExemptContainers, SparedContainers
from .watch.exempt_users import ExemptUsers

_FIRST_LOOKUP_SECONDS = 1
_LOOKUP_SECONDS = 5
_FILE_SECONDS = 2

log = logging.getLogger(__name__)


class Settings:
    """Changes the mode and the exemptions so that no GPU opens, or closes, by mistake."""

    def __init__(
        self,
        file: Path,
        hierarchy: Hierarchy,
        state: LeaseState,
        scans: HolderScans,
        exempt_users: ExemptUsers,
        exempt_containers: ExemptContainers,
        spared_containers: SparedContainers,
        adopters: Sequence[Callable[[bool], Awaitable[None]]],
        denials: DenialLog,
        audit_log: AuditLog,
    ) -> None:
        """Each adopter finds jobs that already run. It is told whether the node was open."""
        self.file = file
        self._hierarchy = hierarchy
        self._state = state
        self._scans = scans
        self._exempt_users = exempt_users
        self._exempt_containers = exempt_containers
        self._spared_containers = spared_containers
        self._adopters = adopters
        self._denials = denials
        self._audit_log = audit_log
        self._reading = SlowCall(self._read)
        self._one_at_a_time = asyncio.Lock()
        self._last_good = last_good.LastGood(file)
        self.fault: str | None = None  # of the file, at its last reading

    async def start(
        self, before: str, node_was_open: bool, after_change: Callable[[], None]
    ) -> None:
        """Arms the guard, or raises. `before` is the mode that the hooks have gone by."""
        await self.follow_users(_FIRST_LOOKUP_SECONDS)
        mode = self._state.config.mode
        # Hooks stop passing jobs through before the adoption, and begin only after the guard does.
        if before == modes.DISARMED or not store.is_disarmed():
            store.write_mode(before if before == modes.ENFORCE else _for_hooks(mode))
        await self._adopt(node_was_open and mode != modes.OFF)
        await self.follow_containers(_FIRST_LOOKUP_SECONDS)
        is_unproven = node_was_open or not paths.LEDGER.exists()  # it had the quarantines
        with self._state.paused():
            async with self._sparing_containers(self._state.config):
                self._state.start(after_change)
            if before == modes.ENFORCE != mode:
                self._write_mode(mode)
            await self._close_node(is_unproven)
        await self.remember()

    async def remember(self) -> None:
        await self._last_good.keep(self._state.config)

    async def follow_containers(self, seconds: float = _LOOKUP_SECONDS) -> None:
        async with self._one_at_a_time:
            await self._exempt_containers.refresh(self._state.config.exempt_containers, seconds)
        self.note_containers()

    def note_containers(self) -> None:
        self._state.note_containers(self._exempt_containers.ids, self._spared_containers.cgroups)

    @contextlib.asynccontextmanager
    async def _sparing_containers(self, new: Config) -> AsyncIterator[None]:
        """Spares the running containers, if this block takes users' exemptions from them."""
        last = Loaded.read()
        is_loss = last and not (last.policy.stops_at_containers or new.exempt_users_in_containers)
        if is_loss:
            await self._spared_containers.add_running()
            self.note_containers()
        yield
        if is_loss:  # for one that started meanwhile
            await self._spared_containers.add_running()
            self.note_containers()

    async def follow_users(self, seconds: float = _LOOKUP_SECONDS) -> None:
        """Asks the directory about the exempt users, and puts its answers so far into force."""
        await self._exempt_users.refresh(self._state.config.exempt_users, seconds)
        self._state.exempt(self._exempt_users.uids(self._state.config.exempt_users))

    async def reload(self) -> list[str]:
        """Returns the settings that changed. Settings that cannot be applied change nothing."""
        async with self._one_at_a_time:
            old = self._state.config
            try:
                new = await in_thread(self._read)
                await self._check(old, new)
                await self._denials.report()  # under the mode in which they were counted
                # Whoever the old settings let in may still hold a GPU, so grants wait for the scan.
                with self._state.paused():
                    try:
                        # Both lists count for now, so that an exemption can move between keys.
                        both = (*old.exempt_containers, *new.exempt_containers)
                        await self._exempt_containers.refresh(both, _LOOKUP_SECONDS)
                        async with self._sparing_containers(new):
                            await self._switch(old, new)
                    finally:
                        in_force = self._state.config.exempt_containers
                        await self._exempt_containers.refresh(in_force, _LOOKUP_SECONDS)
                        await self._close_node(is_unproven=old.mode != "enforce")
            except ConfigError as error:
                log.error("not reloaded: %s", error)
                raise ConfigError(f"{error}; nothing has changed") from error
            await self.remember()
            return config.changes(old, new)

    def warnings(self) -> list[str]:
        users = self._exempt_users
        found = doubts(self._state.config, users.missing, self._hierarchy)
        found += filter(None, [self._last_good.failure])
        if users.unanswered:
            found.append(f"the user directory gives no answer about {some(users.unanswered)}")
        for name in users.vanished:
            found.append(f"the user directory no longer lists {name}, whose uid stays exempt")
        return found

    async def unloaded(self) -> list[str]:
        """Warns of a file that no longer says what is in force."""
        try:
            on_file, self.fault = await self._reading.result(_FILE_SECONDS), None
        except asyncio.TimeoutError:
            return [f"{self.file} cannot be read just now"]
        except GpufenceError as error:
            self.fault = describe(error)
            return [f"{self.fault}; the last good settings are in force instead"]
        changes = config.changes(self._state.config, on_file)
        waiting = f"{self.file} has {', '.join(changes)}, which waits for: gpufence reload"
        return [waiting] if changes else []

    def _read(self) -> Config:
        return last_good.read(self.file)

    async def _check(self, old: Config, new: Config) -> None:
        if new.amd_gpus != old.amd_gpus:
            # Jobs on a GPU that was not fenced have no lease, and would lose it.
            raise ConfigError("to change amd_gpus, drain the node and restart the daemon")
        # Only a reload that would newly rely on a name waits for it. A switch to audit never does.
        relied_on = old.exempt_users if old.mode == "enforce" else ()
        names = [name for name in new.exempt_users if name not in relied_on]
        if new.mode == "enforce" and (unanswered := await self._exempt_users.ask_about(names)):
            raise ConfigError(f"the user directory gives no answer about {some(unanswered)}")

    async def _switch(self, old: Config, new: Config) -> None:
        try:
            await self._change_mode(old, new)
            self._configure(new)
        except (GpufenceError, OSError) as error:
            if self._go_back_to(old):
                raise ConfigError(
                    f"the new settings cannot be applied: {describe(error)}"
                ) from error
            # The old settings fail too, so the new ones are not the cause.
            with contextlib.suppress(GpufenceError, OSError):
                self._write_mode(new.mode)
                self._configure(new)
            self._record(old, new)
            problem = "the new settings stand, and reach the kernel once this ends"
            raise NodeError(f"{problem}: {describe(error)}") from error
        self._record(old, new)

    async def _change_mode(self, old: Config, new: Config) -> None:
        if new.mode == old.mode or store.is_disarmed():
            return
        self._write_mode(new.mode)  # first, so that no hook passes a job through unadopted
        if modes.milder(old.mode, new.mode) == old.mode:
            await self._adopt(node_was_open=True)
            both = (*old.exempt_containers, *new.exempt_containers)
            await self._exempt_containers.refresh(both, _LOOKUP_SECONDS)  # and the jobs' own
        else:
            # Before any exemption goes, or its owner would be denied in between.
            self._configure(replace(old, mode=new.mode))

    def _go_back_to(self, old: Config) -> bool:
        """Returns whether the old settings reach the kernel."""
        try:
            self._write_mode(old.mode)
            self._configure(old)
        except (GpufenceError, OSError):
            return False
        return True

    def _write_mode(self, mode: str) -> None:
        if not store.is_disarmed():
            store.write_mode(_for_hooks(mode))

    def _configure(self, new: Config) -> None:
        self._audit_log.writer.megabytes = new.log_megabytes
        self._state.configure(new, self._exempt_users.uids(new.exempt_users))

    def _record(self, old: Config, new: Config) -> None:
        changes = config.changes(old, new)
        message = f"reloaded {self.file}: {', '.join(changes) or 'no change'}"
        self._audit_log.record("reload", message, mode=new.mode, changes=changes)

    async def _adopt(self, node_was_open: bool) -> None:
        for adopt in self._adopters:
            await adopt(node_was_open)

    async def _close_node(self, is_unproven: bool) -> None:
        if self._state.enforcing:
            paths.UNFENCED.unlink(missing_ok=True)
        await self._scans.first_scan(is_unproven)


def _for_hooks(mode: str) -> str:
    """Fenced jobs need their hooks, so the lease state writes "off", once the last has ended."""
    return modes.AUDIT if mode == modes.OFF else mode
