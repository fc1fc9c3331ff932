"""Keeps the guard true to the admin's last word while no daemon runs. It changes no lease."""

import asyncio
import contextlib
import logging
from pathlib import Path

from gpufence_hooks import modes

from .. import client, paths, protocol, schedulers, store
from ..config import Config
from ..errors import DaemonDownError, GpufenceError, describe
from ..fence import remove_guard
from ..fence.loaded import Loaded
from ..fence.rules import Exemptions
from ..fence.writer import FenceWriter
from ..model import Lease
from ..node import inventory
from ..node.cgroups import Hierarchy
from ..node.containers import around_us
from ..node.engines import Engines
from ..node.exemptions import existing_cgroups
from . import last_good
from .lock import AnotherDaemonError, only_daemon
from .watch.exempt_users import ExemptUsers
from .watch.users import Users

_LOOKUP_SECONDS = 1
_LOCK_SECONDS = 10

log = logging.getLogger(__name__)


def after_failed_start(before: str, file: Path, config: Config | None) -> None:
    """Makes nothing stricter than the hooks' mode before the start: no job has been adopted."""
    # A file with a fault changes nothing, but can tell the mode of a node that has had none.
    named = None if paths.MODE.exists() else modes.named_in(file)
    wanted = config.mode if config else named or before
    mode = modes.DISARMED if store.is_disarmed() else modes.milder(before, wanted)
    try:
        if mode == modes.DISARMED:
            store.write_mode(mode)
            remove_guard()
        elif mode != modes.ENFORCE:
            _stop_enforcing(mode)
            store.remember_mode(mode)
        elif modes.remembered() == modes.ENFORCE and not paths.UNFENCED.exists():
            _close(config or store.load_settings() or Config())
    except (GpufenceError, OSError) as error:
        if describe(error) != store.read_failure():
            log.error("the guard stays as it is: %s", describe(error))
        with contextlib.suppress(OSError):
            store.write_mode(modes.DISARMED if mode == modes.DISARMED else before)


def reload() -> tuple[Path, Config, bool] | None:
    """Turns enforcement off if the file says so. None means that it takes the daemon.

    Returns the file, its settings, and whether a guard stays.
    """
    config = last_good.read(file := store.settings_file())
    with contextlib.suppress(AnotherDaemonError):
        if config.mode == modes.OFF or (config.mode == modes.AUDIT and not store.is_disarmed()):
            store.make_run_directory()
            with only_daemon():
                is_armed = _stop_enforcing(config.mode)
                store.save_settings(file, config)
                store.remember_mode(config.mode)
            return file, config, is_armed
    return None


def refence() -> None:
    """Has the guard fence the devices that have appeared."""
    with contextlib.suppress(DaemonDownError):
        client.ask(protocol.Status(), client.CHECK_SECONDS)  # which reads the hardware afresh
        return
    with only_daemon(_LOCK_SECONDS):  # udev runs several of us at once
        fence = FenceWriter(Hierarchy.find())
        if fence.armed and (loaded := Loaded.read()):
            _arm(fence, store.load_settings() or Config(), loaded.policy.audit)


def _arm(fence: FenceWriter, config: Config, audit: bool) -> None:
    """Whether exemptions stop at containers changes only under a daemon, which can spare some."""
    loaded = Loaded.read() if fence.armed else None
    stops = loaded.policy.stops_at_containers if loaded else not config.exempt_users_in_containers
    fence.arm(inventory.fenced_ranges(config.amd_gpus), audit, stops)


def _stop_enforcing(mode: str) -> bool:
    """Returns whether a guard stays. Fenced jobs need one, or their GPUs' numbers would change."""
    stays = False
    if paths.PINS.exists():
        fence = FenceWriter(hierarchy := Hierarchy.find())
        fenced = filter(None, map(hierarchy.path_of, fence.rules().leased))
        has_job = any(map(hierarchy.is_populated, existing_cgroups(hierarchy, fenced)))
        if stays := fence.armed and (has_job or mode == modes.AUDIT):
            _arm(fence, store.load_settings() or Config(), audit=True)
        else:
            fence.disarm()
    store.write_mode(mode)  # last, or a hook would pass a job into a guard that still denies
    return stays


def _close(config: Config) -> None:
    """Arms the guard with the exemptions and no grant, unless a daemon has left it more."""
    fence, ledger = FenceWriter(hierarchy := Hierarchy.find()), store.load_ledger(to_act_on=True)
    if fence.armed and (ledger is not None or fence.rules().leased):
        _arm(fence, config, audit=False)
    elif not list(ledger or ()):
        store.write_mode(modes.ENFORCE)
        fence.apply(_watched(fence, hierarchy), _exemptions(hierarchy, config), only_revoke=False)
        _arm(fence, config, audit=False)
        log.error("the GPUs are closed to all but the exempt, until the daemon starts")


def _watched(fence: FenceWriter, hierarchy: Hierarchy) -> list[Lease]:
    """The jobs that began before the guard keep their GPUs. A daemon then finds them in the map."""
    if fence.armed:
        cgroups = existing_cgroups(
            hierarchy, filter(None, map(hierarchy.path_of, fence.rules().watched))
        )
    else:
        cgroups = [
            job.cgroup for each in schedulers.all_jobs(hierarchy).values() for job in each.running()
        ]
    return [Lease("", "recovered", 0, "", (), (each,), enforced=False) for each in cgroups]


def _exemptions(hierarchy: Hierarchy, config: Config) -> Exemptions:
    async def uids() -> frozenset[int]:
        users = ExemptUsers(Users(), ())
        await users.refresh(config.exempt_users, _LOOKUP_SECONDS)
        return users.uids(config.exempt_users)

    jobs = schedulers.all_jobs(hierarchy).values()
    known = Engines().containers() if config.exempt_containers else []
    of_admins = (each for each in known if not any(j.runs_container(each.name) for j in jobs))
    return Exemptions(
        asyncio.run(uids()),
        frozenset(each.id for each in existing_cgroups(hierarchy, config.exempt_cgroups)),
        frozenset(each.id for each in of_admins if each.is_among(config.exempt_containers)),
        frozenset(each.id for each in around_us(hierarchy)),
    )
