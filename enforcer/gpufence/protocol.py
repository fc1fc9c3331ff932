"""The socket's wire format: one line of JSON each way, then the connection closes.

While a reply takes time, spaces go before it, which tell a slow daemon from a hung one.
"""

import json
import re
from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any

from .config import MAX_SECONDS
from .errors import ProtocolError, RefusedError

VERSION = 1
MAX_REQUEST_BYTES = 16 * 1024
MAX_REPLY_BYTES = 16 * 1024 * 1024
MAX_REASON_LENGTH = 500
HEARTBEAT = b" "
HEARTBEAT_SECONDS = 5

_LEASE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@:+-]{0,127}")


@dataclass(frozen=True)
class Status:
    pass


@dataclass(frozen=True)
class OwnGrants:
    """What the kernel's maps say of the caller's own leases."""


@dataclass(frozen=True)
class Reload:
    pass


@dataclass(frozen=True)
class FlushLog:
    """Puts the denials that have been counted so far on record."""


@dataclass(frozen=True)
class FenceHtcondorJob:
    """It has no fields, because nothing that a job says is believed."""


@dataclass(frozen=True)
class WatchHtcondorAd:
    """From the startd's cron job. The reply never ends: it is the node's ad at each change."""


@dataclass(frozen=True, kw_only=True)
class SlurmRequest:
    """From a hook that slurmd runs as root, with what slurmd told it."""

    node: str
    conf: str = ""

    def __post_init__(self) -> None:
        _check("SLURMD_NODENAME", self.node, r"\w[\w.+-]{0,63}")
        _check("SLURM_CONF", self.conf, r"[^\0]*")


@dataclass(frozen=True, kw_only=True)
class SlurmHealth(SlurmRequest):
    pass


@dataclass(frozen=True, kw_only=True)
class SlurmJobRequest(SlurmRequest):
    job_id: str
    sluid: str = ""
    positions: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("SLURM_JOB_ID", self.job_id, r"\d{1,10}")
        _check("SLURM_JOB_SLUID", self.sluid, r"(s\w{13})?")
        _check("SLURM_JOB_GPUS", self.positions, r"(\d{1,4}(,\d{1,4})*)?")


@dataclass(frozen=True, kw_only=True)
class SlurmProlog(SlurmJobRequest):
    uid: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_uid(self.uid)


@dataclass(frozen=True, kw_only=True)
class SlurmEpilog(SlurmJobRequest):
    pass


def _check(name: str, value: str, pattern: str) -> None:
    if not re.fullmatch(pattern, value, re.ASCII):
        raise ProtocolError(f"{name} cannot be {value!r}")


def _check_uid(uid: int) -> None:
    if not 0 <= uid < 2**32 - 1:
        raise ProtocolError(f"{uid} is not a uid")


@dataclass(frozen=True, kw_only=True)
class LeaseRequest:
    name: str
    gpus: str
    share: bool = False
    wait: float = 0
    preempt: bool = False

    def __post_init__(self) -> None:
        if not _LEASE_NAME.fullmatch(self.name):
            raise ProtocolError(
                f"bad lease name {self.name!r}: use up to 128 letters, digits and _ . @ : + -, "
                "and start with a letter or digit"
            )
        if not 0 <= self.wait <= MAX_SECONDS:
            raise ProtocolError(f"wait must be from 0 to {MAX_SECONDS} seconds, not {self.wait}")


@dataclass(frozen=True, kw_only=True)
class Grant(LeaseRequest):
    cgroup: str


@dataclass(frozen=True, kw_only=True)
class Run(LeaseRequest):
    """A lease on a new cgroup, which ends when the caller does."""

    uid: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_uid(self.uid)


@dataclass(frozen=True)
class Release:
    name: str


@dataclass(frozen=True)
class Finish:
    """Ends a lease from Run. Not by name: that may have passed to another lease."""

    cgroup_id: int


@dataclass(frozen=True)
class QuarantineGpu:
    gpu: str
    reason: str

    def __post_init__(self) -> None:
        if not self.reason.strip() or len(self.reason) > MAX_REASON_LENGTH:
            raise ProtocolError(f"give a reason of 1 to {MAX_REASON_LENGTH} characters")


@dataclass(frozen=True)
class ResumeGpu:
    gpu: str


Request = (
    Status
    | OwnGrants
    | Reload
    | FlushLog
    | FenceHtcondorJob
    | WatchHtcondorAd
    | SlurmProlog
    | SlurmEpilog
    | SlurmHealth
    | Grant
    | Run
    | Release
    | Finish
    | QuarantineGpu
    | ResumeGpu
)
Reply = dict[str, Any]

_OPERATIONS: dict[str, type[Request]] = {
    "status": Status,
    "own-grants": OwnGrants,
    "reload": Reload,
    "flush-log": FlushLog,
    "fence-htcondor-job": FenceHtcondorJob,
    "watch-htcondor-ad": WatchHtcondorAd,
    "slurm-prolog": SlurmProlog,
    "slurm-epilog": SlurmEpilog,
    "slurm-health": SlurmHealth,
    "grant": Grant,
    "run": Run,
    "release": Release,
    "finish": Finish,
    "quarantine": QuarantineGpu,
    "resume": ResumeGpu,
}


def encode_request(request: Request) -> bytes:
    operation = next(name for name, kind in _OPERATIONS.items() if kind is type(request))
    line = _encode({"op": operation, **asdict(request)})
    if len(line) > MAX_REQUEST_BYTES:
        raise too_long()
    return line


def too_long() -> ProtocolError:
    return ProtocolError(f"malformed request: longer than {MAX_REQUEST_BYTES} bytes")


def decode_request(line: bytes) -> Request:
    message = _decode(line, "request")
    operation = message.pop("op", None)
    if not isinstance(operation, str) or operation not in _OPERATIONS:
        raise ProtocolError(f"malformed request: unknown op {operation!r}")
    kind = _OPERATIONS[operation]
    types: dict[str, Any] = {field.name: field.type for field in fields(kind)}
    for name, value in message.items():
        if name not in types:
            raise ProtocolError(f"malformed request: {operation} takes no field {name!r}")
        if type(value) is not types[name] and (type(value), types[name]) != (int, float):
            raise ProtocolError(f"malformed request: {name} must be of type {types[name].__name__}")
    for field in fields(kind):
        if field.default is MISSING and field.name not in message:
            raise ProtocolError(f"malformed request: {operation} needs the field {field.name!r}")
    return kind(**message)


def encode_reply(request: Request, reply: Reply) -> bytes:
    if isinstance(request, FenceHtcondorJob):
        # Plain words spare the static wrapper a JSON parser.
        if reply["not_fenced_because"]:
            return b"pass\n"
        return f"fenced {' '.join(reply['variables'].values())}\n".encode()
    return _encode({"ok": True, **reply})


def encode_refusal(request: Request | None, reason: str) -> bytes:
    if isinstance(request, FenceHtcondorJob | WatchHtcondorAd):
        return f"refused {reason}\n".encode()
    return _encode({"ok": False, "error": reason})


def decode_reply(line: bytes) -> Reply:
    message = _decode(line, "reply")
    if not message.pop("ok", False):
        raise RefusedError(str(message.get("error")))
    return message


def _encode(message: dict[str, Any]) -> bytes:
    return json.dumps({"version": VERSION, **message}).encode() + b"\n"


def _decode(line: bytes, what: str) -> dict[str, Any]:
    try:
        message = json.loads(line.decode())
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"malformed {what}: not a line of JSON") from error
    if not isinstance(message, dict):
        raise ProtocolError(f"malformed {what}: not a JSON object")
    version = message.pop("version", None)
    if type(version) is not int or version != VERSION:
        raise ProtocolError(
            f"the {what} has protocol version {version!r}; this side speaks {VERSION}"
        )
    return message
