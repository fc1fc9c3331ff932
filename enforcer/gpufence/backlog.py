"""Hands output to a thread, so that a stalled disk or pipe holds up only that output."""

import collections
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Backlog(Generic[T]):
    """A bounded queue, and the thread that writes its items in order."""

    def __init__(self, write: Callable[[T], None], most_items: int) -> None:
        self._write = write
        self._most_items = most_items
        self._items: collections.deque[T] = collections.deque()  # the first is being written
        self._change = threading.Condition()
        self._written = 0
        threading.Thread(target=self._work, daemon=True).start()

    def __len__(self) -> int:
        return len(self._items)

    @property
    def oldest(self) -> T | None:
        with self._change:
            return self._items[0] if self._items else None

    def offer(self, item: T) -> bool:
        """Never waits. Returns False, and drops the item, if the queue is full."""
        with self._change:
            if has_room := len(self._items) < self._most_items:
                self._items.append(item)
                self._change.notify_all()
        return has_room

    def flush(self, seconds: float) -> None:
        """Blocks until the items offered so far are written, or the writer stalls that long."""
        with self._change:
            goal = self._written + len(self._items)
            while self._written < goal:
                if not self._change.wait_for(self._has_moved_on(), seconds):
                    return

    def _has_moved_on(self) -> Callable[[], bool]:
        before = self._written
        return lambda: self._written > before

    def _work(self) -> None:
        while True:
            with self._change:
                self._change.wait_for(self.__len__)
            self._write(self._items[0])
            with self._change:
                self._items.popleft()
                self._written += 1
                self._change.notify_all()
