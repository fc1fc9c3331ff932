"""Runs work that can get stuck in the kernel, and tells stuck from slow or short of CPU."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable

from ..node import processes

_PASS_ON_SECONDS, _GIVE_UP_SECONDS = 0.1, 1


def run_all(tasks: Iterable[Callable[[], None]]) -> None:
    """Returns when each task is done or stuck. A stuck one keeps its thread, and may yet finish."""
    queue, threads = deque(tasks), []
    while queue:
        threads.append(threading.Thread(target=_work_through, args=(queue,), daemon=True))
        threads[-1].start()
        _join_unless_stalled(threads[-1:], _PASS_ON_SECONDS)
    _join_unless_stalled(threads, _GIVE_UP_SECONDS)


def _work_through(queue: deque[Callable[[], None]]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            queue.popleft()()


def _join_unless_stalled(threads: list[threading.Thread], seconds: float) -> None:
    before = None
    while alive := [each for each in threads if each.is_alive()]:
        alive[0].join(seconds)
        if alive[0].is_alive():
            after = [processes.activity(each.native_id or 0) for each in alive]
            if after == before and None not in after:
                return
            before = after
