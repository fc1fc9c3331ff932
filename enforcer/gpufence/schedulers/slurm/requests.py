"""What Prolog, Epilog and the health check ask. slurmd runs them as root."""

import re
from dataclasses import dataclass

from ...errors import ProtocolError
from ...protocol import Request, check_uid


@dataclass(frozen=True, kw_only=True)
class HookRequest(Request):
    """What slurmd tells every hook."""

    node: str
    conf: str = ""

    def __post_init__(self) -> None:
        _check("SLURMD_NODENAME", self.node, r"\w[\w.+-]{0,63}")
        _check("SLURM_CONF", self.conf, r"[^\0]*")


@dataclass(frozen=True, kw_only=True)
class HealthCheck(HookRequest):
    """Asks whether the node should be drained."""

    op = "slurm-health"


@dataclass(frozen=True, kw_only=True)
class JobRequest(HookRequest):
    """What slurmd tells Prolog and Epilog of their job."""

    job_id: str
    sluid: str = ""
    positions: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("SLURM_JOB_ID", self.job_id, r"\d{1,10}")
        _check("SLURM_JOB_SLUID", self.sluid, r"(s\w{13})?")
        _check("SLURM_JOB_GPUS", self.positions, r"(\d{1,4}(,\d{1,4})*)?")


@dataclass(frozen=True, kw_only=True)
class Prolog(JobRequest):
    """Asks for a job's lease."""

    op = "slurm-prolog"
    uid: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_uid(self.uid)


@dataclass(frozen=True, kw_only=True)
class Epilog(JobRequest):
    """Ends a job's lease, and waits for its teardown."""

    op = "slurm-epilog"


def _check(name: str, value: str, pattern: str) -> None:
    if not re.fullmatch(pattern, value, re.ASCII):
        raise ProtocolError(f"{name} cannot be {value!r}")
