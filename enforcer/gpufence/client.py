"""The CLI's end of the socket."""

import socket

from gpufence_hooks import link

from . import paths, protocol, store
from .errors import DaemonDownError, describe

CHECK_SECONDS = 10  # for commands that can carry on without the daemon
SILENCE_SECONDS = 3 * protocol.HEARTBEAT_SECONDS


def ask(request: protocol.Request, timeout: float = SILENCE_SECONDS) -> protocol.Reply:
    """Gives up after that many seconds of silence. A daemon that is at work sends heartbeats."""
    message = protocol.encode_request(request)
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            link.send(connection, message, timeout)
            with connection.makefile("rb") as stream:
                line = stream.readline(protocol.MAX_REPLY_BYTES)
        except (TimeoutError, BlockingIOError) as error:
            raise DaemonDownError(
                f"the daemon does not answer on {paths.SOCKET} (timed out); it is stopped or hung"
            ) from error
        except OSError as error:
            raise _down(error.strerror or describe(error)) from error
    if not line.strip():
        raise _down("it hung up")
    return protocol.decode_reply(line)


def _down(cause: str) -> DaemonDownError:
    failure = store.read_failure()
    advice = f"it failed to start: {failure}" if failure else "is gpufence daemon running?"
    return DaemonDownError(f"the daemon does not answer on {paths.SOCKET} ({cause}); {advice}")
