"""What `verify` has to show."""

import errno
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import names
from ..fence.rules import Rule
from ..findings import Outcome
from ..gpu import DeviceFile, Gpu
from ..model import Holder
from ..schedulers.api import Bookings

FOREIGN_DENIAL = "another device program denies it"
_BUT_AUDIT_MODE = "no lease, but audit mode"
UNFENCED_ON_PURPOSE = (_BUT_AUDIT_MODE, Rule.WATCHED.value)


@dataclass(frozen=True)
class Cell:
    """What is true of one device file, for one job or process."""

    gpu: Gpu
    file: DeviceFile
    given: bool | None  # by the scheduler; None if none has spoken
    leased: bool
    can_open: bool
    reason: str
    holders: tuple[int, ...] = ()

    @property
    def stands_for_gpu(self) -> bool:
        return self.file.path == self.gpu.device

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.gpu.id,
            "device": self.file.path,
            "scheduler": self.given,
            "leased": self.leased,
            "can_open": self.can_open,
            "holders": self.holders,
            "reason": self.reason,
        }


@dataclass(frozen=True)
class Row:
    """A job, or one process."""

    title: str
    name: str | None
    user: str
    cgroup: str | None
    lease: str | None
    cells: list[Cell]
    not_probed_because: str | None = None
    known_as: Mapping[str, Any] = field(default_factory=dict)

    @property
    def owner(self) -> str | None:
        return names.owner(self.known_as)

    def as_json(self) -> dict[str, Any]:
        opened = [each for each in self.cells if each.can_open]
        return {
            "job": self.name,
            "user": self.user,
            **{key: self.known_as.get(key) for key in names.Names._fields},
            "cgroup": self.cgroup,
            "lease": self.lease,
            "checked_by": "maps" if self.not_probed_because else "probe",
            "not_probed_because": self.not_probed_because,
            "can_open": sorted(c.file.path for c in opened if c.stands_for_gpu and not c.gpu.mig),
            "can_open_files": sorted(each.file.path for each in opened),
            "reasons": {each.file.path: each.reason for each in self.cells},
            "gpus": [each.as_json() for each in self.cells if each.stands_for_gpu],
        }


@dataclass(frozen=True)
class Occupant:
    """A process that holds GPUs, and its right to them."""

    holder: Holder
    job: str | None
    gpus: tuple[Gpu, ...]
    right: str  # lease, scheduler, exempt, watched or none

    def as_json(self) -> dict[str, Any]:
        return {
            "pid": self.holder.process.pid,
            "command": self.holder.command,
            "user": self.holder.user,
            "cgroup": self.holder.cgroup,
            "job": self.job,
            "gpus": [gpu.id for gpu in self.gpus],
            "right": self.right,
        }


@dataclass
class Report(Outcome):
    """The findings, with the tables behind them."""

    is_of_node: bool = False
    rows: list[Row] = field(default_factory=list)
    occupants: list[Occupant] = field(default_factory=list)
    schedulers: list[str] = field(default_factory=list)  # those that answered
    bookings: list[Bookings] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        rows = [row.as_json() for row in self.rows]
        holders = {"holders": [each.as_json() for each in self.occupants]}
        return super().as_json() | ({"jobs": rows} if self.is_of_node else rows[0]) | holders


def explain(outcome: int | None, rule: Rule | None, is_audit: bool) -> tuple[bool, str]:
    """Whether it opens, and why. No outcome means no probe, and no rule no guard."""
    allowed = rule is not Rule.NOT_IN_LEASE and (not (rule and rule.is_the_last) or is_audit)
    if outcome not in (None, 0, errno.EPERM):
        return False, f"the device file gives: {os.strerror(outcome or 0)}"
    if allowed and outcome:
        return False, FOREIGN_DENIAL
    if rule is None:
        return True, "no guard"
    if outcome == 0 and not allowed:
        return True, f"the kernel allows it, against the guard's maps: {rule.value}"
    return allowed, _BUT_AUDIT_MODE if allowed and rule.is_the_last else rule.value
