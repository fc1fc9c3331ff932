"""Switches gpufence off for good, and finds the hooks that a scheduler may still run."""

import os

from .. import paths, schedulers
from ..disarm import disarm
from ..errors import NodeError, warn
from ..model import Lease
from . import units


def switch_off() -> None:
    # In a chroot, the guard that can be reached is the host's.
    if not (paths.RUN.exists() and _has_proc() and os.path.samefile("/", "/proc/1/root")):
        units.disable()
        return
    renumbered = _disarm()  # first, or hooks would refuse jobs for want of a daemon
    units.disable()
    _disarm()  # a restart in between has armed it again
    for admin in schedulers.all_admins():
        admin.after_removal()
    for lease in renumbered:
        warn(f"{lease} numbers its GPUs from 0, so a new process of it may pick the wrong one")


def _disarm() -> list[Lease]:
    try:
        return disarm()[1]
    except NodeError as error:
        if paths.PINS.exists():
            raise
        warn(str(error))  # it is only about a ledger that cannot be read
        return []


def _has_proc() -> bool:
    return os.path.exists("/proc/self")


def hooks_in_use() -> list[str]:
    """A scheduler that runs may have loaded lines that its files have lost."""
    admins = (admin for admin in schedulers.all_admins() if admin.may_call_hooks())
    return [name for admin in admins for name in admin.hook_files]
