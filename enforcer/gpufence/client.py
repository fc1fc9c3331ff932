"""The CLI's end of the socket."""

import socket

from gpufence_hooks import link

from . import paths, protocol, store
from .errors import DaemonDownError

CHECK_SECONDS = 10  # for those who carry on without the daemon


def ask(request: protocol.Request, timeout: float | None = None) -> protocol.Reply:
    """The timeout is for silence. A daemon that is at work sends heartbeats."""
    message = protocol.encode_request(request)
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            link.send(connection, message, timeout)
            with connection.makefile("rb") as stream:
                line = stream.readline(protocol.MAX_REPLY_BYTES)
        except OSError as error:
            raise _down(error.strerror or "timed out") from error
    if not line.strip():
        raise _down("it hung up")
    return protocol.decode_reply(line)


def _down(cause: str) -> DaemonDownError:
    failure = store.read_failure()
    advice = f"it failed to start: {failure}" if failure else "is gpufence daemon running?"
    return DaemonDownError(f"the daemon does not answer on {paths.SOCKET} ({cause}); {advice}")
