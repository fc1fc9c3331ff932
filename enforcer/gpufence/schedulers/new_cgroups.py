"""Has jobs that may meet no hook paused before their first instruction, until they have a lease."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any

from ..background import in_background, in_thread
from ..model import Cgroup
from ..node import freezer, workers
from ..node.cgroups import Hierarchy
from ..node.pauser import Orders

_LONGEST_LINE = 1 << 16


class NewCgroups:
    """The daemon's end of the child in node.pauser, which runs only while it has orders."""

    def __init__(
        self, hierarchy: Hierarchy, on_frozen: Callable[[Cgroup], Coroutine[Any, Any, None]]
    ) -> None:
        """A cgroup is thawed when `on_frozen` has ended."""
        self._hierarchy = hierarchy
        self._on_frozen = on_frozen
        self._frozen: set[Cgroup] = set()
        self._orders = Orders()
        self._child: asyncio.subprocess.Process | None = None
        self._serving: asyncio.Task[None] | None = None

    def follow(self, orders: Orders) -> None:
        """Call it every few seconds: it also shows the child that we live, or replaces it."""
        is_new, self._orders = orders != self._orders, orders
        if not orders.parents:
            self._dismiss()
        elif self._serving is None or self._serving.done():
            self._serving = in_background(self._serve())
        elif is_new or self._frozen:
            self._send(orders)

    async def _serve(self) -> None:
        self._child = child = await workers.start(
            "gpufence.node.pauser", longest_line=_LONGEST_LINE
        )
        assert child.stdout
        try:
            self._send(self._orders)
            async for line in child.stdout:
                self._frozen.add(cgroup := Cgroup(*json.loads(line)))
                in_background(self._handle(cgroup))
        finally:
            self._dismiss()
            await workers.await_exit(child)
            while self._frozen and child.returncode:  # it was killed, and so has thawed nothing
                await in_thread(freezer.thaw, self._hierarchy, self._frozen.pop())

    async def _handle(self, cgroup: Cgroup) -> None:
        try:
            await self._on_frozen(cgroup)
        finally:
            self._frozen.discard(cgroup)
            self._send(cgroup.id)

    def _send(self, message: Orders | int) -> None:
        if self._child and self._child.stdin:
            self._child.stdin.write(f"{json.dumps(message)}\n".encode())

    def _dismiss(self) -> None:
        """Ends the child's input, so that it thaws every cgroup and exits."""
        child, self._child = self._child, None
        if child and child.stdin:
            child.stdin.close()
