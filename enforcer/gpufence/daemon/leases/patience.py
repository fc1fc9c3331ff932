"""How long a GPU stays `clearing` for a slow exit, before it is quarantined."""

from collections.abc import Mapping

from ...config import Config
from ...timeouts import now

USUAL_SECONDS = 120  # freeing pinned memory has been seen to take minutes

# With kill_seconds = 0, a process that dies at once must not pass for unkillable.
_LEAST_SECONDS = 0.2
_SECONDS_AFTER_PROGRESS = 30
_LEAST_PROGRESS_BYTES = 16 << 20


def least_seconds(config: Config) -> float:
    if config.kill_seconds is None:
        return USUAL_SECONDS
    return max(config.kill_seconds, _LEAST_SECONDS)


class Patience:
    """A deadline that moves while memory is being freed, unless the site has set kill_seconds."""

    def __init__(self, config: Config) -> None:
        self._deadline = now() + least_seconds(config)
        self._is_fixed = config.kill_seconds is not None
        self._lowest: dict[str, int] = {}

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - now(), 0)

    def note(self, gauges: Mapping[str, int]) -> None:
        """Takes amounts of memory, by name. Only a new low is progress, so the wait must end."""
        for name, size in gauges.items():
            if size <= self._lowest.setdefault(name, size) - _LEAST_PROGRESS_BYTES:
                self._lowest[name] = size
                if not self._is_fixed:
                    self._deadline = max(self._deadline, now() + _SECONDS_AFTER_PROGRESS)
