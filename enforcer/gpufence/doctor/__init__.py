"""Checks the kernel, the driver and the schedulers' set-up. Each finding comes with its fix."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..errors import GpufenceError, describe
from ..verify import Finding, Outcome
from . import driver, exemptions, htcondor, service, slurm, system
from .site import Site

# The schedulers come first: they tell the later checks where jobs run.
_CHECKS: dict[str, Callable[[Site], Iterable[Finding]]] = {
    "kernel": system.check,
    "driver": driver.check,
    "HTCondor": htcondor.check,
    "Slurm": slurm.check,
    "daemon": service.check,
    "exemptions": exemptions.check,
}


@dataclass
class Diagnosis(Outcome):
    seen: dict[str, str] = field(default_factory=dict)
    mode: str | None = None

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"mode": self.mode, "seen": self.seen}


def diagnose() -> Diagnosis:
    site = Site()
    diagnosis = Diagnosis(seen=site.seen, mode=site.mode)
    if os.geteuid() != 0:
        diagnosis.unchecked.append("only root can check bpf(2), the guard and the GPUs' holders")
    for topic, check in _CHECKS.items():
        try:
            for finding in check(site):
                diagnosis.found.append(finding)
        except (GpufenceError, OSError) as error:
            diagnosis.unchecked.append(f"{topic}: {describe(error)}")
    return diagnosis
