"""Has jobs that may meet no hook paused before their first instruction, until they have a lease."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any

from ..model import Cgroup
from ..node import workers
from ..node.pauser import Orders
from .events import in_background

_LONGEST_LINE = 1 << 16


class NewCgroups:
    """The daemon's end of the child in node.pauser, which runs only while it has orders."""

    def __init__(self, on_frozen: Callable[[Cgroup], Coroutine[Any, Any, None]]) -> None:
        """A cgroup is thawed when `on_frozen` has ended."""
        self._on_frozen = on_frozen
        self._orders = Orders()
        self._child: asyncio.subprocess.Process | None = None
        self._serving: asyncio.Task[None] | None = None

    def follow(self, orders: Orders) -> None:
        """Call it often: it also replaces a child that has died."""
        is_new, self._orders = orders != self._orders, orders
        if not orders.parents:
            self._dismiss()
        elif self._serving is None or self._serving.done():
            self._serving = in_background(self._serve())
        elif is_new:
            self._send(orders)

    async def _serve(self) -> None:
        self._child = child = await workers.start(
            "gpufence.node.pauser", longest_line=_LONGEST_LINE
        )
        assert child.stdout
        try:
            self._send(self._orders)
            async for line in child.stdout:
                in_background(self._handle(Cgroup(*json.loads(line))))
        finally:
            self._dismiss()
            await workers.await_exit(child)

    async def _handle(self, cgroup: Cgroup) -> None:
        try:
            await self._on_frozen(cgroup)
        finally:
            self._send(cgroup.id)

    def _send(self, message: Orders | int) -> None:
        if self._child and self._child.stdin:
            self._child.stdin.write(f"{json.dumps(message)}\n".encode())

    def _dismiss(self) -> None:
        """At the end of its input the child thaws every cgroup, which a kill would not."""
        child, self._child = self._child, None
        if child and child.stdin:
            child.stdin.close()
