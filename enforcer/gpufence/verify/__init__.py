"""Checks the kernel against the leases. It needs no daemon."""

import contextlib
import os
from dataclasses import dataclass

from .. import config, paths, store
from ..errors import NodeError
from ..fence import rules_in_force
from ..gpu import Gpu
from ..node import inventory
from ..node.cgroups import Hierarchy
from ..node.nvml import Survey


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str


def read_gpus(survey: Survey | None = None) -> list[Gpu]:
    return inventory.read_gpus(config.load(paths.CONFIG).amd_gpus, survey)


def guard_state() -> str | None:
    """None if we may not look."""
    if store.is_disarmed():
        return "disarmed"
    with contextlib.suppress(NodeError, OSError):
        if os.geteuid() == 0:
            return "armed" if rules_in_force(Hierarchy.find()) else "NOT armed"
    return None


def no_guard() -> Finding:
    cause = "gpufence is disarmed" if store.is_disarmed() else "the guard is not armed"
    return Finding("no-guard", f"{cause}, so it fences nothing; start gpufence daemon")
