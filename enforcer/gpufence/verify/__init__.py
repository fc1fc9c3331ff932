"""Sets the scheduler, the ledger, the kernel and the holders side by side. It needs no daemon."""

import contextlib
import os
from dataclasses import asdict, dataclass, field
from typing import Any

from .. import config, paths, store
from ..errors import ConfigError, NodeError
from ..fence import kernel
from ..gpu import DeviceFile, Gpu
from ..node import inventory
from ..node.cgroups import Hierarchy
from ..node.nvml import Survey


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    fix: str | None = None
    is_note: bool = False  # it leaves the exit code alone


def note(kind: str, message: str, fix: str | None = None) -> Finding:
    return Finding(kind, message, fix, is_note=True)


@dataclass
class Outcome:
    found: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    @property
    def findings(self) -> list[Finding]:
        return [each for each in dict.fromkeys(self.found) if not each.is_note]

    @property
    def notes(self) -> list[Finding]:
        return [each for each in dict.fromkeys(self.found) if each.is_note]

    def as_json(self) -> dict[str, Any]:
        def listed(found: list[Finding]) -> list[dict[str, str]]:
            fields = (asdict(each).items() for each in found)
            return [{key: text for key, text in each if isinstance(text, str)} for each in fields]

        return {
            "ok": not self.findings and not self.unchecked,
            "findings": listed(self.findings),
            "notes": listed(self.notes),
            "unchecked": self.unchecked,
        }


def settings() -> config.Config:
    """A fault in the file must not stop a look at the kernel. `doctor` names it."""
    with contextlib.suppress(ConfigError):
        return config.load(paths.CONFIG)
    return config.Config()


def read_gpus(survey: Survey | None = None) -> list[Gpu]:
    return inventory.read_gpus(settings().amd_gpus, survey)


def files_of(gpus: list[Gpu]) -> dict[DeviceFile, Gpu]:
    """Each with the GPU or instance that it belongs to most."""
    found = {file: gpu for gpu in gpus if not gpu.mig for file in gpu.files}
    return found | {file: gpu for gpu in gpus if gpu.mig for file in gpu.capabilities or ()}


def guard_state() -> str | None:
    """None if we may not look."""
    if store.is_disarmed():
        return "disarmed"
    with contextlib.suppress(NodeError, OSError):
        if os.geteuid() == 0:
            return "armed" if kernel.guard_state(Hierarchy.find()).rules else "NOT armed"
    return None


def no_guard() -> Finding:
    if store.is_disarmed():
        return Finding("no-guard", "gpufence is disarmed until the daemon is restarted")
    return Finding("no-guard", "the guard is not armed, so gpufence fences nothing here")


def some(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
