"""Times as an admin types them."""

import contextlib
import re
from datetime import date, datetime, time, timedelta

from ..errors import GpufenceError

_AGO = re.compile(r"-?(\d{1,7}(?:\.\d+)?) *(?!ms)([a-z]+?)s?(?: ago)?")  # ms is no plural of m
_UNITS = {
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86400),
    **dict.fromkeys(("w", "week"), 7 * 86400),
}
_DAYS_AGO = {"today": 0, "yesterday": 1}
_EXAMPLES = "03:00, 'yesterday 03:00', '2026-03-01 03:00', 2026-03-01T02:00Z or 90m"


def parse(text: str, now: float) -> float:
    """Reads a time, in the node's zone unless it names another. A bare 03:00 is the last one."""
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if 0 <= (seconds := _parse(" ".join(text.lower().split()), now)) < 2**37:
            return seconds
    raise GpufenceError(f"cannot read the time {text!r}: write it like {_EXAMPLES}")


def _parse(text: str, now: float) -> float:
    if text == "now":
        return now
    if text.startswith("@"):
        return float(text[1:])
    if (ago := _AGO.fullmatch(text)) and ago[2] in _UNITS:
        return now - float(ago[1]) * _UNITS[ago[2]]
    day, _, clock = text.partition(" ")
    if day in _DAYS_AGO:
        return _on(date.fromtimestamp(now) - timedelta(_DAYS_AGO[day]), clock or "00:00")
    if re.match(r"\d\d?:", text):
        today = date.fromtimestamp(now)
        return at if (at := _on(today, text)) <= now else _on(today - timedelta(1), text)
    return datetime.fromisoformat(re.sub(" ?(z|utc)$", "+00:00", text).upper()).timestamp()


def _on(day: date, clock: str) -> float:
    padded = re.sub(r"^(\d):", r"0\1:", clock)
    return datetime.combine(day, time.fromisoformat(padded)).timestamp()
