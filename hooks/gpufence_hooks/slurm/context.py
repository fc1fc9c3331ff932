"""What a hook knows of its node, and how much time Slurm gives it."""

import contextlib
import math
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import link
from . import SlurmError, say, slurmd
from .chain import site_programs
from .conf import Conf
from .drains import Drains
from .refusals import Refusals

# The settings that limit each hook, of which the first that is set counts.
_LIMITS = {
    "Prolog": ("PrologTimeout", "PrologEpilogTimeout"),
    "Epilog": ("EpilogTimeout", "PrologEpilogTimeout"),
    "HealthCheckProgram": ("HealthCheckTimeout",),
}
_HEALTH_CHECK_SECONDS = 60
_MOST_RESERVED_SECONDS = 30  # of a limit, for telling the controller what came of the wait


class Context:
    """One run of one hook."""

    def __init__(self, key: str, node: str) -> None:
        began = time.monotonic()
        self.key, self.node = key, node
        found = slurmd.find(node, os.getpid())
        self.slurm = found.slurm if found else slurmd.Installation()
        if named := os.environ.get("SLURM_CONF"):
            self.slurm = self.slurm._replace(conf=Path(named))
        self.conf = Conf()
        try:
            self.conf = Conf(self.slurm.find_conf())
        except SlurmError as error:
            say(f"the site's {key}, if there is one, is skipped: {error}")

        # Slurm kills a hook that is late, and then drains the node with a reason of its own.
        usual = _HEALTH_CHECK_SECONDS if key == "HealthCheckProgram" else math.inf
        self.seconds: float = self.conf.seconds(*_LIMITS[key]) or usual
        reserved = min(self.seconds / 2, _MOST_RESERVED_SECONDS)
        self.waits_until = began + self.seconds - reserved
        self.slurm = self.slurm._replace(deadline=began + self.seconds - reserved / 4)
        self.drains = Drains(self.slurm, node)
        self.refusals = Refusals(self.slurm, node)

    def ask(
        self,
        operation: str,
        patience: float,
        asked_on: socket.socket | None = None,
        /,
        **fields: object,
    ) -> dict[str, Any]:
        fields.update(node=self.node, conf=str(self.slurm.conf or ""))
        return link.ask(operation, patience, self.waits_until, asked_on, **fields)

    def site_programs(self) -> list[str]:
        with saying_errors():
            return site_programs(self.slurm, self.conf, self.key)
        return []


def has_gpus_to_fence() -> bool:
    """Whether the node has NVIDIA's files, or a daemon that may fence AMD's GPUs."""
    if (link.RUN / "ledger.json").exists() and Path("/sys/class/kfd/kfd").exists():
        return True
    return any(Path("/proc/driver/nvidia/gpus").glob("*")) or any(Path("/dev").glob("nvidia[0-9]*"))


@contextlib.contextmanager
def saying_errors() -> Iterator[None]:
    try:
        yield
    except SlurmError as error:
        say(str(error))
