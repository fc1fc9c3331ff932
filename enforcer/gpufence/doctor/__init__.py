"""Checks the kernel, the driver and the schedulers' set-up. Each finding comes with its fix."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from .. import schedulers
from ..errors import GpufenceError, describe
from ..findings import Finding, Outcome
from ..site import Site
from . import driver, exemptions, service, system


@dataclass
class Diagnosis(Outcome):
    """The findings, and a line on what was seen of each topic."""

    seen: dict[str, str] = field(default_factory=dict)
    mode: str | None = None

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"mode": self.mode, "seen": self.seen}


def diagnose() -> Diagnosis:
    site = Site()
    diagnosis = Diagnosis(seen=site.seen, mode=site.mode)
    if os.geteuid() != 0:
        diagnosis.unchecked.append("only root can check bpf(2), the guard and the GPUs' holders")
    # The schedulers come before the daemon and the exemptions, which need to know where jobs run.
    checks: dict[str, Callable[[Site], Iterable[Finding]]] = {
        "kernel": system.check,
        "driver": driver.check,
        **{admin.title: admin.check for admin in schedulers.all_admins()},
        "daemon": service.check,
        "exemptions": exemptions.check,
    }
    for topic, check in checks.items():
        try:
            for finding in check(site):
                diagnosis.found.append(finding)
        except (GpufenceError, OSError) as error:
            diagnosis.unchecked.append(f"{topic}: {describe(error)}")
    return diagnosis
