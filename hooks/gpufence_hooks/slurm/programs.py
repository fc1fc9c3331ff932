"""Prolog, Epilog and the health check. Slurm drains the node if either of the first two fails."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import link
from . import NUMBERINGS, SlurmError, say, slurmd
from .chain import TAKES_PATTERNS, run_site_programs
from .drains import Drains

_JOB_PATIENCE_SECONDS = 30
_HEALTH_PATIENCE_SECONDS = 15  # Slurm gives it 60, and the site's own check is still to come


def prolog() -> int:
    return _run("Prolog", _Hook.begin_job)


def epilog() -> int:
    return _run("Epilog", _Hook.end_job)


def health_check() -> int:
    return _run("HealthCheckProgram", _Hook.check_health)


def check_now(node: str) -> None:
    """Drains or resumes it as the next health check would, without the site's own."""
    _Hook(node).check_health()


def _run(key: str, act: Callable[["_Hook"], bool]) -> int:
    needed = ["SLURMD_NODENAME", *(["SLURM_JOB_ID"] if key != "HealthCheckProgram" else [])]
    needed += ["SLURM_JOB_UID"] if key == "Prolog" and os.environ.get("SLURM_JOB_GPUS") else []
    if sys.argv[1:] or not all(map(os.environ.get, needed)):
        usage = f"this is Slurm's {key}. It takes no arguments, and needs {' and '.join(needed)}"
        print(f"gpufence: {usage}; see gpufence integrate slurm", file=sys.stderr)
        return 2
    hook = _Hook(os.environ["SLURMD_NODENAME"])
    succeeded = act(hook)
    if not succeeded and key == "Prolog":
        return 1
    status = run_site_programs(hook.slurm, key)
    if status and key in TAKES_PATTERNS:
        with _saying_errors():
            hook.drains.disown(f"{key} error")
    return status or int(not succeeded)


class _Hook:
    def __init__(self, node: str) -> None:
        self._node = node
        self._job_id = os.environ.get("SLURM_JOB_ID", "")
        self._sluid = os.environ.get("SLURM_JOB_SLUID", "")
        self._positions = os.environ.get("SLURM_JOB_GPUS", "")
        found = slurmd.find(self._node, os.getpid())
        self.slurm = found.slurm if found else slurmd.Installation()
        if conf := os.environ.get("SLURM_CONF"):
            self.slurm = self.slurm._replace(conf=Path(conf))
        self.drains = Drains(self.slurm, self._node)

    def begin_job(self) -> bool:
        if not self._concerns_the_daemon():
            return True
        try:
            uid = os.environ.get("SLURM_JOB_UID", "")
            self._ask_for_job("slurm-prolog", uid=int(uid) if uid.isdecimal() else -1)
        except link.LinkError as error:
            is_named = f"job {self._job_id}" in str(error)
            problem = str(error) if is_named else f"cannot fence job {self._job_id}: {error}"
            say(problem)
            if self._positions and link.is_enforcing():
                with _saying_errors():
                    self.drains.drain_for_job(problem)
                return False
        return True

    def end_job(self) -> bool:
        """No GPU changes hands without the daemon, so one that is down can catch up later."""
        if not self._concerns_the_daemon():
            return True
        try:
            problem = self._ask_for_job("slurm-epilog")["problem"]
        except link.LinkError as error:
            say(f"job {self._job_id} is not yet torn down: {error}")
            return True
        if problem and link.is_enforcing():
            problem = f"after job {self._job_id}, {problem}"
            say(problem)
            # Once the node is drained, a failure would only skip the site's other scripts.
            with _saying_errors():
                self.drains.drain_for_job(problem)
                return True
            return False
        return True

    def check_health(self) -> bool:
        if not _has_gpus_to_fence():
            return True
        try:
            reply = (
                {} if link.is_disarmed() else self._ask("slurm-health", _HEALTH_PATIENCE_SECONDS)
            )
            problem = reply.get("problem")
        except link.LinkError as error:
            problem = str(error)
        with _saying_errors():
            state = self.drains.state()
            if problem and state.offers_gpus and link.is_enforcing():
                say(f"{self._node} is drained: {problem}")
                self.drains.drain(problem, state)
            else:
                self.drains.resume(state)
            return True
        return False

    def _concerns_the_daemon(self) -> bool:
        """A lease can be there without GPUs in the variable: after a resize, or an earlier run."""
        folders = (f"job_{self._job_id}", self._sluid)
        has_lease = any(any(NUMBERINGS.glob(f"{folder}@*")) for folder in folders)
        return has_lease or (bool(self._positions) and _has_gpus_to_fence())

    def _ask_for_job(self, operation: str, **fields: object) -> dict[str, Any]:
        return self._ask(
            operation,
            _JOB_PATIENCE_SECONDS if self._positions else 0,
            job_id=self._job_id,
            sluid=self._sluid,
            positions=self._positions,
            **fields,
        )

    def _ask(self, operation: str, patience: float, **fields: object) -> dict[str, Any]:
        conf = str(self.slurm.conf or "")
        return link.ask(operation, patience, node=self._node, conf=conf, **fields)


def _has_gpus_to_fence() -> bool:
    """Only the daemon knows which of AMD's it fences. NVIDIA's files may precede its driver."""
    if (link.RUN / "ledger.json").exists() and Path("/sys/class/kfd/kfd").exists():
        return True
    return any(Path("/proc/driver/nvidia/gpus").glob("*")) or any(Path("/dev").glob("nvidia[0-9]*"))


@contextlib.contextmanager
def _saying_errors() -> Iterator[None]:
    try:
        yield
    except SlurmError as error:
        say(str(error))
