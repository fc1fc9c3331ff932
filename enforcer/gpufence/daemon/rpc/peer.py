"""One caller's connection. The kernel says who it is."""

import asyncio
import contextlib
import errno
import os
import select
import socket
import struct
from collections.abc import Iterator

from ... import protocol
from ...errors import ProtocolError, RefusedError
from ...model import ProcessId
from ...node import processes
from ...timeouts import Backoff, wait_for
from ..watch.users import Subordinates

IO_SECONDS = 5

_FIRST_PAUSE_SECONDS = 0.001
_SO_PEERPIDFD = 77  # Linux 6.5
_CREDENTIALS = struct.Struct("=iII")


class Peer:
    """One connection, and the process and user at its other end."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        self._pid, self.uid, _ = _CREDENTIALS.unpack(raw)
        self._connection = connection
        self._is_sending = False

    def process(self) -> ProcessId | None:
        """None if it has exited, or lives outside our pid namespace."""
        process = processes.identify(self._pid)
        return process if process and self._is_still(process) else None

    def require_process(self) -> ProcessId:
        if (process := self.process()) is None:
            raise RefusedError("the caller has exited, or is outside the daemon's pid namespace")
        return process

    def user(self, subordinates: Subordinates) -> int:
        """Gives all of a user's rootless containers one uid, but not accounts in the same range."""
        if (first := subordinates.first_of(self.uid)) != self.uid:
            with contextlib.suppress(OSError):
                if os.path.samefile(f"/proc/{self._pid}/ns/user", "/proc/self/ns/user"):
                    return int(self.uid)
        return first

    async def read_line(self) -> bytes:
        received = b""
        with contextlib.suppress(BlockingIOError):
            received = self._connection.recv(protocol.MAX_REQUEST_BYTES + 1)
        try:
            if b"\n" not in received:
                received = await wait_for(self._read_on(received), IO_SECONDS)
        except asyncio.TimeoutError:
            raise ProtocolError(f"malformed request: no complete line in {IO_SECONDS} s") from None
        line = received.partition(b"\n")[0]
        if len(line) >= protocol.MAX_REQUEST_BYTES:
            raise protocol.too_long()
        return line

    def has_hung_up(self) -> bool:
        events = select.poll()
        events.register(self._connection, select.POLLHUP)
        return bool(events.poll(0))

    async def send(self, message: bytes) -> None:
        """Raises ConnectionError if the caller has hung up, or does not read."""
        if rest := message[self.offer(message) :]:
            self._is_sending = True
            try:
                sending = asyncio.get_running_loop().sock_sendall(self._connection, rest)
                await wait_for(sending, IO_SECONDS)
            except asyncio.TimeoutError:
                raise ConnectionAbortedError from None
            finally:
                self._is_sending = False

    def offer(self, message: bytes) -> int:
        """Sends what fits at once, and never into the middle of another message."""
        try:
            return 0 if self._is_sending else self._connection.send(message)
        except BlockingIOError:
            return 0

    @contextlib.contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Tells the caller that we are at work, and cancels the current task if it hangs up."""
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        timer: asyncio.TimerHandle
        assert task

        def beat() -> None:
            nonlocal timer
            try:
                self.offer(protocol.HEARTBEAT)
                timer = loop.call_later(protocol.HEARTBEAT_SECONDS, beat)
            except OSError:
                task.cancel()

        timer = loop.call_later(protocol.HEARTBEAT_SECONDS, beat)
        try:
            yield
        finally:
            timer.cancel()

    def close(self) -> None:
        self._connection.close()

    async def _read_on(self, received: bytes) -> bytes:
        loop, pauses = asyncio.get_running_loop(), Backoff(_FIRST_PAUSE_SECONDS, IO_SECONDS)
        while piece := await loop.sock_recv(self._connection, protocol.MAX_REQUEST_BYTES):
            received += piece
            if b"\n" in piece or len(received) >= protocol.MAX_REQUEST_BYTES:
                break
            await asyncio.sleep(pauses.next_seconds())  # or a byte at a time would keep us busy
        return received

    def _is_still(self, process: ProcessId) -> bool:
        """The caller may have exited since it connected, and its pid gone to another process."""
        try:
            pidfd = self._connection.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
        except OSError as error:
            if error.errno != errno.ENOPROTOOPT:
                return False
            # The best that an older kernel allows: nobody can pass for another user's process.
            try:
                return bool(processes.credentials(process).uids[1] == self.uid)
            except ProcessLookupError:
                return False
        try:
            exits = select.poll()
            exits.register(pidfd, select.POLLIN)
            return not exits.poll(0)
        finally:
            os.close(pidfd)
