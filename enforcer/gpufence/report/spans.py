"""Turns one trail's records into amounts, each for a job or a GPU and a span of time."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..trail import Record, moment, stamp

_STEP_SECONDS = 60  # a time that is lower by more than this shows that the clock was set back
_LONG_WAIT_SECONDS = 1
_MOST_BEFORE_A_START = 1024  # records of the new daemon


class Amount(NamedTuple):
    """Something that happened from `start` to `end`, or at one moment if they are the same."""

    kind: str  # leased, use, quarantined, wait, kill, denial or refusal
    record: Record
    start: float
    end: float
    is_first: bool = False  # of a lease's spans


@dataclass
class _Open:
    record: Record
    start: float
    is_first: bool = True
    wait: Amount | None = None  # kept until the span ends, when the job's group is known
    paused_at: float | None = None  # its last sign of life, while a restart leaves it in doubt


def amounts(records: Iterable[Record], is_live: bool) -> Iterator[Amount]:
    """`is_live` is for the trail of a daemon that is running, whose last leases run on."""
    spans: dict[tuple[str, str], _Open] = {}
    recent: deque[float] = deque(maxlen=_MOST_BEFORE_A_START)
    first, last_ended = 0.0, None
    for record in records:
        at, event = moment(record["time"]).timestamp(), record["event"]
        first, last = first or at, recent[-1] if recent else at
        if at < last - _STEP_SECONDS:
            yield from _close_all(spans, last)
            first = last = at
            recent.clear()
            for span in spans.values():
                span.start, span.is_first, span.paused_at = at, False, span.paused_at and at
        if event not in ("kept", "loss"):  # a start's own follow it at once
            for key in [key for key, span in spans.items() if span.paused_at]:
                yield from _close(key, spans.pop(key), last)
        if event == "start":
            began = record.get("began") or record["time"]
            earlier = (each for each in reversed(recent) if stamp(each) <= began)
            yield from _restart(spans, record, at, next(earlier, last))
        # The first release repeats the lease whose handover begins a new part.
        elif not (event == "kept" and last_ended and record.get("since") == last_ended):
            yield from _follow(spans, record, at, first)
        last_ended = record.get("since") if event == "handover" else last_ended
        recent.append(at)
    if recent:
        yield from _close_all(spans, max(time.time(), recent[-1]) if is_live else recent[-1])


def _follow(
    spans: dict[tuple[str, str], _Open], record: Record, at: float, first: float
) -> Iterator[Amount]:
    event, since = record["event"], record.get("since")
    if event in ("lease", "kept", "use", "handover") and since and record.get("gpus"):
        key = ("leased", since)
        if span := spans.get(key):
            span.paused_at = None
            if record.get("group"):  # an adopted job's is found after its lease
                span.record = span.record | {"group": record["group"]}
            if event == "lease":  # it has been given more GPUs
                yield from _close(key, span, at)
                spans[key] = _Open(record, at, is_first=False)
        else:
            spans[key] = _Open(record, min(max(moment(since).timestamp(), first), at))
        if event == "handover":
            yield from _close(key, spans.pop(key), at)
        if record.get("sampled_seconds"):
            yield Amount("use", record, at - record["sampled_seconds"], at)
        if event == "lease" and record.get("seconds", 0) >= _LONG_WAIT_SECONDS:
            spans[key].wait = Amount("wait", record, at, at)
    elif event in ("quarantine", "resume") or (event == "kept" and "by_admin" in record):
        for gpu in record.get("gpus", ()):
            key = ("quarantined", gpu["id"])
            if event != "resume":
                spans.setdefault(key, _Open(record | {"gpus": [gpu]}, at))
            elif key in spans:
                yield from _close(key, spans.pop(key), at)
    elif _is_counted(record):
        yield Amount(event, record, at, at)


def _is_counted(record: Record) -> bool:
    """Denials in a job are routine, and what audit mode would have done has cost nobody."""
    if record["event"] == "denial":
        return not record.get("in_job")
    return record["event"] in ("kill", "refusal") and record.get("enforced") is not False


def _restart(
    spans: dict[tuple[str, str], _Open], record: Record, at: float, last: float
) -> Iterator[Amount]:
    """What the new daemon does not list has ended unseen, and counts up to the last record."""
    listed = [each for each in record.get("quarantined", ()) if isinstance(each, str)]
    for key, span in list(spans.items()):
        if key[0] == "leased":
            span.paused_at = last
        elif key[1] not in listed:
            yield from _close(key, spans.pop(key), last)
    for gpu_id in listed:
        spans.setdefault(("quarantined", gpu_id), _Open(record | {"gpus": [{"id": gpu_id}]}, at))


def _close_all(spans: dict[tuple[str, str], _Open], at: float) -> Iterator[Amount]:
    for key, span in spans.items():
        yield from _close(key, span, at)


def _close(key: tuple[str, str], span: _Open, at: float) -> Iterator[Amount]:
    end = max(span.paused_at or at, span.start)
    yield Amount(key[0], span.record, span.start, end, span.is_first)
    if wait := span.wait:
        span.wait = None
        yield wait._replace(record=wait.record | {"group": span.record.get("group")})
