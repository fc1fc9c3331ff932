"""Sets the scheduler, the ledger, the kernel and the holders side by side. It needs no daemon."""

import contextlib
import os

from gpufence_hooks import modes

from .. import config, paths, schedulers, store
from ..errors import ConfigError, NodeError
from ..fence import kernel
from ..findings import Finding
from ..gpu import DeviceFile, Gpu
from ..node import inventory
from ..node.cgroups import Hierarchy
from ..node.nvml import Survey


def settings() -> config.Config:
    """A fault in the file must not stop a look at the kernel. `doctor` names it."""
    with contextlib.suppress(ConfigError):
        return config.load(paths.CONFIG)
    return store.load_settings(paths.CONFIG) or config.Config()


def read_gpus(survey: Survey | None = None) -> list[Gpu]:
    return inventory.read_gpus(settings().amd_gpus, survey)


def files_of(gpus: list[Gpu]) -> dict[DeviceFile, Gpu]:
    """Maps each device file to the GPU or instance that it belongs to most."""
    found = {file: gpu for gpu in gpus if not gpu.mig for file in gpu.files}
    return found | {file: gpu for gpu in gpus if gpu.mig for file in gpu.capabilities or ()}


def guard_state() -> str | None:
    """None if we may not look."""
    if modes.current() == modes.DISARMED:
        return "disarmed"
    with contextlib.suppress(NodeError, OSError):
        if os.geteuid() == 0:
            return "armed" if kernel.guard_state(Hierarchy.find()).rules else "NOT armed"
    return None


def no_guard() -> Finding:
    if modes.current() == modes.DISARMED:
        return Finding("no-guard", "gpufence is disarmed until the daemon is restarted")
    if modes.current() == modes.OFF:
        return Finding("no-guard", "the mode is off, so gpufence fences nothing here")
    return Finding("no-guard", "the guard is not armed, so gpufence fences nothing here")


def may_be_narrowed(cgroup_path: str) -> bool:
    """Whether a scheduler may rightly keep this part of a job from some of the job's GPUs."""
    return any(admin.may_narrow(cgroup_path) for admin in schedulers.all_admins())
