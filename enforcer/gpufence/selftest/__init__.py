"""Tries what gpufence assumes of the driver, on a free GPU. It fences only its own processes."""

import asyncio
import os
import platform
from dataclasses import asdict, dataclass
from typing import Any

from ..errors import NodeError
from ..verify.facts import Facts
from . import choice, driver_files
from .results import NOT_CHECKED, REFUTED, Result
from .trial import try_gpu


@dataclass(frozen=True)
class Report:
    """What came of each assumption."""

    results: list[Result]
    has_stand_ins: bool

    @property
    def refuted(self) -> list[Result]:
        return [each for each in self.results if each.outcome == REFUTED]

    @property
    def unchecked(self) -> list[Result]:
        """Those that apply to this node, and could not be tried."""
        return [each for each in self.results if each.outcome == NOT_CHECKED and each.applies]

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": not (self.refuted or self.unchecked),
            "stand_ins": self.has_stand_ins,
            "results": list(map(asdict, self.results)),
            "kernel": f"{platform.release()} {platform.machine()}",
            "driver_files": driver_files.read(),
        }


def run(named: str | None) -> Report:
    """Tries the named GPU, or else a free one of each kind."""
    if os.geteuid() != 0:
        raise NodeError("selftest needs root, to load an eBPF program")
    facts = Facts(with_nvml=True)
    chosen, results = choice.choose(facts, named)
    for gpu in chosen:
        results[:0] = asyncio.run(try_gpu(facts, gpu, is_named=named is not None))
    return Report(results, driver_files.are_stand_ins())
