"""Each GPU's time, in equal steps, for drawing."""

from array import array
from collections import defaultdict

from ..errors import printable

FREE, HELD, UNHELD, QUARANTINED = "free", "held", "unheld", "quarantined"
UNSAMPLED = "not sampled"

_KINDS = ("leased", "use", "quarantined", "held")


class Timelines:
    """Keeps the seconds of each kind in each step."""

    def __init__(self, since: float, until: float, steps: int) -> None:
        self.since, self.until, self._steps = since, max(until, since + 1), steps
        self._seconds = (self.until - since) / steps
        self._sums: defaultdict[str, array[float]]
        self._sums = defaultdict(lambda: array("f", bytes(4 * steps * len(_KINDS))))

    def add(self, gpu: str, kind: str, start: float, end: float, held_share: float) -> None:
        sums, first = self._sums[printable(gpu)], int((start - self.since) / self._seconds)
        for step in range(max(first, 0), self._steps):
            begins = self.since + step * self._seconds
            if (seconds := min(end, begins + self._seconds) - max(start, begins)) <= 0:
                break
            sums[step * len(_KINDS) + _KINDS.index(kind)] += seconds
            sums[step * len(_KINDS) + _KINDS.index("held")] += seconds * held_share

    def of(self, gpu: str) -> list[str]:
        """Names each step after what filled most of it."""
        sums, found = self._sums[gpu], []
        for step in range(self._steps):
            leased, sampled, quarantined, held = sums[step * len(_KINDS) : (step + 1) * len(_KINDS)]
            shares = {
                QUARANTINED: quarantined,
                UNSAMPLED if not sampled else UNHELD if held < sampled / 2 else HELD: leased,
                FREE: self._seconds - leased - quarantined,
            }
            found.append(max(shares, key=shares.__getitem__))
        return found
