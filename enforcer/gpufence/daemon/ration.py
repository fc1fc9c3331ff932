"""How many records a user can cause."""

import time
from collections.abc import Hashable

_BURST, _SECONDS_EACH = 20, 60
_EVERYONES_SHARE = 10  # a user with subordinate uids counts as many users


class _Bucket:
    def __init__(self, scale: int) -> None:
        self._step = _SECONDS_EACH / scale
        self.full_at = 0.0

    def has_room(self, now: float) -> bool:
        return self.full_at + self._step <= now + _BURST * _SECONDS_EACH

    def take(self, now: float) -> None:
        self.full_at = max(self.full_at, now) + self._step


class Ration:
    def __init__(self) -> None:
        self._own: dict[Hashable, _Bucket] = {}
        self._everyones = _Bucket(_EVERYONES_SHARE)

    def allows(self, who: Hashable) -> bool:
        now = time.monotonic()
        buckets = (self._own.get(who) or _Bucket(1), self._everyones)
        if not all(each.has_room(now) for each in buckets):
            return False
        for each in buckets:
            each.take(now)
        self._own = {key: each for key, each in self._own.items() if each.full_at > now}
        self._own[who] = buckets[0]
        return True
