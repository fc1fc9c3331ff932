"""Switches gpufence off for good, and finds the hooks that a scheduler may still run."""

import asyncio
import os

from gpufence_hooks import HTCONDOR_WRAPPER
from gpufence_hooks.slurm import HOOKS, SlurmError, slurmd
from gpufence_hooks.slurm.conf import Conf

from .. import paths
from ..disarm import disarm, put_gpus_back_online
from ..errors import NodeError, SchedulerError, warn
from ..model import Lease
from ..node import processes
from ..schedulers import tools
from ..schedulers.htcondor import starters
from ..schedulers.slurm.prompt import drain_or_resume
from . import units


def switch_off() -> None:
    # In a chroot, the guard that can be reached is the host's.
    if not (paths.RUN.exists() and _has_proc() and os.path.samefile("/", "/proc/1/root")):
        units.disable()
        return
    renumbered = _disarm()  # first, or hooks would refuse jobs for want of a daemon
    units.disable()
    _disarm()  # a restart in between has armed it again
    put_gpus_back_online()
    drain_or_resume()
    if slurmd.find(None):
        warn("if Slurm still shows a drain of gpufence's, nothing will lift it: resume the node")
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
    return [
        *([HTCONDOR_WRAPPER] * _htcondor_may_call()),
        *(list(HOOKS.values()) * _slurm_may_call()),
    ]


def _htcondor_may_call() -> bool:
    if _has_proc() and any(map(starters.is_startd, processes.everyone())):
        return True
    try:
        tool = tools.find("condor_config_val")
        return bool(tool) and HTCONDOR_WRAPPER in asyncio.run(
            tools.run(f"{tool}", ["-dump"], os.environ)
        )
    except SchedulerError:
        return True


def _slurm_may_call() -> bool:
    slurm = slurmd.Installation()
    if slurmd.find(None):
        return True
    try:
        conf = Conf(slurm.find_conf())
    except SlurmError:
        return os.path.isabs(slurm.tool("slurmd"))  # a configless node has no file until it runs
    # A directory of scripts can link to a hook under any name.
    return any("gpufence" in line or "*" in line for key in HOOKS for line in conf.all(key))
