"""The Unix socket. Everyone may connect, and no user can keep another waiting."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field

from ... import paths, protocol
from ...background import in_background
from ...errors import GpufenceError, RefusedError, describe
from ...schedulers.api import Route
from ..rate_limit import RateLimit
from ..watch.users import Users
from .peer import Peer

# For each user but root. It is room for as many jobs to start at once.
MAX_CONNECTIONS_PER_USER = 512
CONNECTIONS_PER_SECOND = 50

_BACKLOG = 128  # callers wait for a place, and a flood would only fill a longer queue
_ACCEPTS_PER_TURN = 16
_OUT_OF_FILES_SECONDS = 0.1
_SECONDS_BETWEEN_WARNINGS = 60
_ONLY_ROOT = "only root may grant, release or quarantine GPUs, or reload"
_TOO_MANY = f"busy: a user may have {MAX_CONNECTIONS_PER_USER} connections to the daemon"
_TOO_OFTEN = f"busy: a user may make {CONNECTIONS_PER_SECOND} connections to the daemon a second"

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def listening(routes: Iterable[Route], users: Users) -> AsyncIterator[None]:
    # Made under another name, so that whoever sees the socket can use it.
    draft = paths.SOCKET.with_name(".socket")
    draft.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as listener:
        listener.bind(str(draft))
        listener.listen(_BACKLOG)
        with contextlib.closing(_Server(listener, routes, users)):
            try:
                draft.chmod(0o666)
                draft.replace(paths.SOCKET)
                yield
            finally:
                paths.SOCKET.unlink(missing_ok=True)


@dataclass
class _User:
    connections: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class _Server:
    """Accepts connections. asyncio's server would make a task before it can turn a caller away."""

    def __init__(self, listener: socket.socket, routes: Iterable[Route], users: Users) -> None:
        self._listener = listener
        self._routes = {route.request: route for route in routes}
        self._accounts = users
        self._users: dict[int, _User] = {}
        self._rate_limit = RateLimit(MAX_CONNECTIONS_PER_USER, 1 / CONNECTIONS_PER_SECOND)
        self._warnings = RateLimit(1, _SECONDS_BETWEEN_WARNINGS)
        self._loop = asyncio.get_running_loop()
        self._resumption = self._loop.call_soon(self._loop.add_reader, listener, self._accept)

    def close(self) -> None:
        self._resumption.cancel()
        self._loop.remove_reader(self._listener)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                self._admit(Peer(self._listener.accept()[0]))
            except BlockingIOError:
                return
            except OSError as error:
                log.error("cannot take a request: %s", describe(error))
                self._loop.remove_reader(self._listener)
                self._resumption = self._loop.call_later(
                    _OUT_OF_FILES_SECONDS, self._loop.add_reader, self._listener, self._accept
                )
                return

    def _admit(self, peer: Peer) -> None:
        who = peer.user(self._accounts.subordinates)
        if refusal := who and self._over_limit(who):
            with contextlib.suppress(OSError), contextlib.closing(peer):
                peer.offer(protocol.encode_refusal(refusal))
            if self._warnings.has_room(who):
                self._warnings.take(who)
                log.warning("turning uid %d away: %s", peer.uid, refusal)
            return
        if who:
            self._rate_limit.take(who)
        self._users.setdefault(who, _User()).connections += 1
        in_background(self._serve(peer, who))

    def _over_limit(self, who: int) -> str | None:
        if who in self._users and self._users[who].connections >= MAX_CONNECTIONS_PER_USER:
            return _TOO_MANY
        return None if self._rate_limit.has_room(who) else _TOO_OFTEN

    async def _serve(self, peer: Peer, who: int) -> None:
        """Cancelled at shutdown: the caller sees a hang-up, and a hook asks the next daemon."""
        user = self._users[who]
        try:
            with contextlib.suppress(ConnectionError), contextlib.closing(peer):
                with peer.heartbeat():
                    answer = await self._answer(peer, user)
                await peer.send(answer)
        finally:
            user.connections -= 1
            if not user.connections:
                del self._users[who]

    async def _answer(self, peer: Peer, user: _User) -> bytes:
        request = None
        try:
            line = await peer.read_line()
            async with contextlib.AsyncExitStack() as turn:
                # Each turn of the loop does the work of at most one request of each user.
                if peer.uid != 0:
                    await turn.enter_async_context(user.turn)
                    await asyncio.sleep(0)
                request = protocol.decode_request(line, self._routes)
                route = self._routes[type(request)]
                if peer.uid != 0 and not route.is_for_everyone:
                    raise RefusedError(_ONLY_ROOT)
                if peer.has_hung_up():
                    return b""  # it gave up while we were stopped, and has reported a failure
                if route.waits:
                    await turn.aclose()
                return request.encode_reply(await route.handler(request, peer))
        except (GpufenceError, OSError) as error:
            reason = describe(error)
        except Exception:
            log.exception("bug while handling %r", request)
            reason = "internal error; see the daemon's log"
        return request.encode_refusal(reason) if request else protocol.encode_refusal(reason)
