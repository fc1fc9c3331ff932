"""A hook's end of the daemon's socket, and the files that speak while the daemon cannot."""

import contextlib
import json
import math
import socket
import struct
import time
from pathlib import Path
from typing import Any

from . import modes
from .text import printable

RUN = Path("/run/gpufence")

_PROTOCOL_VERSION = 1
_LEAST_SILENCE_SECONDS = 7  # a daemon that is at work breaks it every 5
_RETRY_SECONDS = 0.2


class LinkError(Exception):
    """The daemon refused, or did not answer."""


class OutOfTimeError(LinkError):
    """The daemon has the request, and the hook can wait no longer for its answer."""


def is_enforcing() -> bool:
    """In any other mode, no job is refused and no node drained."""
    return modes.current() == modes.ENFORCE


def ask(
    operation: str,
    patience: float,
    deadline: float,
    asked_on: socket.socket | None = None,
    /,
    **fields: object,
) -> dict[str, Any]:
    """Sends a request, unless it has been sent on `asked_on`, and returns the reply.

    It waits `patience` seconds for a daemon that is silent or restarting. A daemon that is at work
    has until `deadline`, on the monotonic clock.
    """
    request = json.dumps({"version": _PROTOCOL_VERSION, "op": operation, **fields}) + "\n"
    last_try = None
    while True:
        try:
            with asked_on or socket.socket(socket.AF_UNIX) as connection:
                if not asked_on:
                    send(connection, request.encode(), 1)
                asked_on = None
                reply = _decode(_await_reply(connection, patience, deadline))
            break
        except (OSError, ValueError) as error:
            last_try = last_try or min(time.monotonic() + patience, deadline)
            is_hung = isinstance(error, TimeoutError)
            if is_hung or time.monotonic() >= last_try or not is_enforcing():
                raise LinkError(_describe_silence(error)) from error
            time.sleep(_RETRY_SECONDS)
    if reply.get("ok") is not True:
        raise LinkError(printable(str(reply.get("error") or "the daemon gives no reason")))
    return reply


def send(connection: socket.socket, request: bytes, timeout: float | None) -> None:
    """Connects a new socket, and leaves it with that timeout."""
    # Under Python's own timeout, connect fails at once while the daemon's queue is full.
    seconds = struct.pack("@ll", math.ceil(timeout or 0), 0)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, seconds)
    connection.connect(str(RUN / "socket"))
    connection.settimeout(timeout)
    with contextlib.suppress(BrokenPipeError):  # it may have refused us unheard, and said why
        connection.sendall(request)


def _decode(line: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(reply := json.loads(line), dict):
            return reply
    raise ValueError("its reply is not a JSON object")


def _await_reply(connection: socket.socket, patience: float, deadline: float) -> bytes:
    """It waits a second at a time, so that disarm frees the jobs that a hung daemon holds up."""
    reply, silent = b"", 0
    while not reply.endswith(b"\n"):
        if (remaining := deadline - time.monotonic()) <= 0:
            raise OutOfTimeError("the daemon was still at work when the hook's time ran out")
        connection.settimeout(min(remaining, 1))
        try:
            if not (piece := connection.recv(1 << 16)):
                raise ConnectionResetError(0, "it hung up")
            reply, silent = reply + piece, 0
        except TimeoutError:
            silent += 1
            if silent >= max(patience if is_enforcing() else 0, _LEAST_SILENCE_SECONDS):
                raise
    return reply


def _describe_silence(error: Exception) -> str:
    cause = getattr(error, "strerror", None) or error
    why = f"; it failed to start: {failure}" if (failure := _read("failure")) else ""
    return f"the daemon does not answer on {RUN / 'socket'} ({cause}){why}"


def _read(name: str) -> str:
    try:
        return (RUN / name).read_text(errors="replace").strip()
    except OSError:
        return ""
