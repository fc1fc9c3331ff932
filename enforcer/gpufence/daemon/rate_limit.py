"""Limits how often a user may cause something."""

import time
from collections.abc import Hashable

_RECORD_BURST, _SECONDS_FOR_A_RECORD = 20, 60
_EVERYONES_SHARE = 10


class RateLimit:
    """Allows each user a burst, and then a steady rate."""

    def __init__(self, burst: int, seconds_each: float) -> None:
        self._burst = burst
        self._seconds_each = seconds_each
        self._full_at: dict[Hashable, float] = {}

    def has_room(self, who: Hashable) -> bool:
        owed = self._full_at.get(who, 0) - time.monotonic()
        return owed <= (self._burst - 1) * self._seconds_each

    def take(self, who: Hashable) -> None:
        now = time.monotonic()
        self._full_at = {key: at for key, at in self._full_at.items() if at > now}
        self._full_at[who] = self._full_at.get(who, now) + self._seconds_each


class RecordLimit:
    """Rate-limits audit records for each user and overall."""

    def __init__(self) -> None:
        self._own = RateLimit(_RECORD_BURST, _SECONDS_FOR_A_RECORD)
        self._everyones = RateLimit(
            _RECORD_BURST * _EVERYONES_SHARE, _SECONDS_FOR_A_RECORD / _EVERYONES_SHARE
        )

    def allows(self, who: Hashable) -> bool:
        if is_allowed := self._own.has_room(who) and self._everyones.has_room(None):
            self._own.take(who)
            self._everyones.take(None)
        return is_allowed
