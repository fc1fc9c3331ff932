"""The socket's wire format: one line of JSON each way, then the connection closes.

While a reply takes time, spaces go before it, which tell a slow daemon from a hung one.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any, ClassVar

from .config import MAX_SECONDS
from .errors import ProtocolError, RefusedError

VERSION = 1
MAX_REQUEST_BYTES = 16 * 1024
MAX_REPLY_BYTES = 16 * 1024 * 1024
MAX_REASON_LENGTH = 500
HEARTBEAT = b" "
HEARTBEAT_SECONDS = 5

_LEASE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@:+-]{0,127}")


Reply = dict[str, Any]


@dataclass(frozen=True)
class Request:
    """One kind of request. A subclass names its operation, and its fields are the request's."""

    op: ClassVar[str]

    def encode_reply(self, reply: Reply) -> bytes:
        return _encode({"ok": True, **reply})

    def encode_refusal(self, reason: str) -> bytes:
        return encode_refusal(reason)


@dataclass(frozen=True)
class Status(Request):
    """Asks for the node's state, as far as the caller may see it."""

    op = "status"


@dataclass(frozen=True)
class OwnGrants(Request):
    """Asks what the kernel's maps say of the caller's own leases."""

    op = "own-grants"


@dataclass(frozen=True)
class NearMisses(Request):
    """Asks where a running job's user was denied that job's GPUs, outside the job."""

    op = "near-misses"


@dataclass(frozen=True)
class Reload(Request):
    """Has the daemon read its configuration again."""

    op = "reload"


@dataclass(frozen=True)
class FlushLog(Request):
    """Has the daemon write out the denials that it has counted, and the records that wait."""

    op = "flush-log"


@dataclass(frozen=True)
class FlushUse(Request):
    """The same, and also records how long each running job has held its GPUs."""

    op = "flush-use"


def check_uid(uid: int) -> None:
    if not 0 <= uid < 2**32 - 1:
        raise ProtocolError(f"{uid} is not a uid")


@dataclass(frozen=True, kw_only=True)
class LeaseRequest(Request):
    """What `grant` and `run` have in common."""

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
    """Asks for a lease on a cgroup that exists."""

    op = "grant"
    cgroup: str


@dataclass(frozen=True, kw_only=True)
class Run(LeaseRequest):
    """Asks for a lease on a new cgroup, which ends when the caller does."""

    op = "run"
    uid: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_uid(self.uid)


@dataclass(frozen=True)
class Release(Request):
    """Ends a lease, and waits for its teardown."""

    op = "release"
    name: str


@dataclass(frozen=True)
class Finish(Request):
    """Ends a lease from Run. It goes by cgroup, as the name may have passed to another lease."""

    op = "finish"
    cgroup_id: int


@dataclass(frozen=True)
class QuarantineGpu(Request):
    """Keeps a GPU from new jobs."""

    op = "quarantine"
    gpu: str
    reason: str

    def __post_init__(self) -> None:
        if not self.reason.strip() or len(self.reason) > MAX_REASON_LENGTH:
            raise ProtocolError(f"give a reason of 1 to {MAX_REASON_LENGTH} characters")


@dataclass(frozen=True)
class ResumeGpu(Request):
    """Lifts an admin's quarantine."""

    op = "resume"
    gpu: str


def encode_request(request: Request) -> bytes:
    line = _encode({"op": request.op, **asdict(request)})
    if len(line) > MAX_REQUEST_BYTES:
        raise too_long()
    return line


def too_long() -> ProtocolError:
    return ProtocolError(f"malformed request: longer than {MAX_REQUEST_BYTES} bytes")


def decode_request(line: bytes, kinds: Iterable[type[Request]]) -> Request:
    """Raises ProtocolError unless the line is a well-formed request of one of these kinds."""
    message = _decode(line, "request")
    operation = message.pop("op", None)
    kind = next((each for each in kinds if each.op == operation), None)
    if kind is None:
        raise ProtocolError(f"malformed request: unknown op {operation!r}")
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


def encode_refusal(reason: str) -> bytes:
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
