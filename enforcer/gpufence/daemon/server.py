"""The Unix socket. Everyone may connect; the kernel says who they are."""

import asyncio
import contextlib
import errno
import logging
import os
import select
import socket
import struct
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from .. import paths, protocol
from ..errors import GpufenceError, ProtocolError, RefusedError, describe
from ..model import ProcessId
from ..node import processes

IO_SECONDS = 5
MAX_CONNECTIONS_PER_USER = 256
_BACKLOG = 1024
_SO_PEERPIDFD = 77  # Linux 6.5
_CREDENTIALS = struct.Struct("=iII")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Peer:
    uid: int
    process: ProcessId | None  # None if it has exited, or lives outside our pid namespace
    send: Callable[[bytes], None]  # ahead of the reply

    def require_process(self) -> ProcessId:
        if self.process is None:
            raise RefusedError("the caller has exited, or is outside the daemon's pid namespace")
        return self.process


Handler = Callable[[protocol.Request, Peer], Awaitable[protocol.Reply]]


@contextlib.asynccontextmanager
async def listening(handler: Handler) -> AsyncIterator[None]:
    # Made under another name, so that whoever sees the socket can use it.
    draft = paths.SOCKET.with_name(".socket")
    server = await asyncio.start_unix_server(
        _Connections(handler).serve, draft, limit=protocol.MAX_REQUEST_BYTES, backlog=_BACKLOG
    )
    try:
        draft.chmod(0o666)
        draft.replace(paths.SOCKET)
        yield
    finally:
        paths.SOCKET.unlink(missing_ok=True)
        server.close()


class _Connections:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._open: Counter[int] = Counter()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Cancelled at shutdown: the client sees a hang-up, and the wrapper asks the next daemon.
        ordinary_ends = (ConnectionError, asyncio.TimeoutError, asyncio.CancelledError)
        with contextlib.suppress(*ordinary_ends), contextlib.closing(writer):
            peer = _identify(writer)
            self._open[peer.uid] += 1
            try:
                writer.write(await self._answer_with_heartbeat(reader, writer, peer))
                await asyncio.wait_for(writer.drain(), IO_SECONDS)
            finally:
                self._open -= Counter([peer.uid])

    async def _answer_with_heartbeat(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: Peer
    ) -> bytes:
        """A request is dropped once its caller has hung up or stopped reading."""
        answer = asyncio.ensure_future(self._answer(reader, peer))
        try:
            while not (await asyncio.wait([answer], timeout=protocol.HEARTBEAT_SECONDS))[0]:
                writer.write(protocol.HEARTBEAT)
                await asyncio.wait_for(writer.drain(), IO_SECONDS)
            return answer.result()
        finally:
            answer.cancel()

    async def _answer(self, reader: asyncio.StreamReader, peer: Peer) -> bytes:
        request = None
        try:
            if peer.uid != 0 and self._open[peer.uid] > MAX_CONNECTIONS_PER_USER:
                raise RefusedError(
                    f"uid {peer.uid} has over {MAX_CONNECTIONS_PER_USER} connections"
                )
            request = protocol.decode_request(await _read_line(reader))
            return protocol.encode_reply(request, await self._handler(request, peer))
        except (GpufenceError, OSError) as error:
            return protocol.encode_refusal(request, describe(error))
        except Exception:
            log.exception("bug while handling %r", request)
            return protocol.encode_refusal(request, "internal error; see the daemon's log")


async def _read_line(reader: asyncio.StreamReader) -> bytes:
    try:
        return await asyncio.wait_for(reader.readline(), IO_SECONDS)
    except asyncio.TimeoutError:
        raise ProtocolError(f"malformed request: no complete line in {IO_SECONDS} s") from None
    except ValueError:
        raise protocol.too_long() from None


def _identify(writer: asyncio.StreamWriter) -> Peer:
    connection = writer.get_extra_info("socket")
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    process = processes.identify(pid)
    is_caller = process and _made_the_connection(process, uid, connection)
    return Peer(uid, process if is_caller else None, writer.write)


def _made_the_connection(process: ProcessId, uid: int, connection: socket.socket) -> bool:
    """The caller may have exited since it connected, and its pid gone to another process."""
    try:
        pidfd = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
    except OSError as error:
        if error.errno != errno.ENOPROTOOPT:
            return False
        # The best that an older kernel allows: nobody can pass for another user's process.
        try:
            return processes.credentials(process).uids[1] == uid
        except ProcessLookupError:
            return False
    try:
        exits = select.poll()
        exits.register(pidfd, select.POLLIN)
        return not exits.poll(0)
    finally:
        os.close(pidfd)
