"""Who had each GPU at one moment.

It goes by the order of the lines, since the clock can step back. It decodes few of them.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..names import Names
from . import Record
from .reader import Line

# Each tells of a whole lease. `kept` repeats it after a restart, and in each new part of the log.
_LEASE_EVENTS = (b"lease", b"kept", b"handover")
_SINCE = re.compile(rb'"since": ?"([^"]{27})"')  # in a job's text, the quotes would be escaped


@dataclass
class Tenure:
    """The time from a lease's start to the end of its teardown."""

    lease: Record
    until: str | None = None
    is_exact: bool = True  # or else it ended unseen before then, as in a reboot

    def as_json(self) -> Record:
        fields = ("job", "user", "gpus", "cgroup", "slot", "enforced", "since", *Names._fields)
        ends = {"until": self.until, "until_is_exact": self.is_exact}
        return {key: self.lease.get(key) for key in fields} | ends


@dataclass
class Moment:
    """The leases and the quarantines of one time. The clock can have shown it twice."""

    tenures: dict[bytes, Tenure] = field(default_factory=dict)
    quarantines: dict[object, Record] = field(default_factory=dict)
    latest: str = ""  # the highest time in the trail


def at(lines: Iterable[Line], time: str, now: str) -> Moment:
    wanted, found, node = time.encode(), Moment(), _Node()
    last = latest = b""
    has_passed = False
    before_step: _Node | None = None
    for line in lines:
        if last <= wanted < line.time:
            has_passed |= bool(last)
            node.add_to(found)
        elif wanted < line.time < last:  # the clock has stepped back, and nothing says how far
            before_step = before_step or node.copy()
        last, latest = line.time, max(latest, line.time)
        node.follow(line, wanted, found)
    if last <= wanted:
        node.add_to(found)
    elif not has_passed and (stepped := before_step or (now.encode() < last and node)):
        stepped.add_to(found)
    found.latest = latest.decode()
    return found


@dataclass
class _Node:
    """What is in force after the lines so far."""

    leases: dict[bytes, Line] = field(default_factory=dict)  # by their start
    quarantines: dict[tuple[str, object], Record] = field(default_factory=dict)
    last_ended: bytes = b""

    def copy(self) -> "_Node":
        return _Node(dict(self.leases), dict(self.quarantines))

    def add_to(self, found: Moment) -> None:
        for since, line in self.leases.items():
            _add(found, since, line)
        found.quarantines |= {(key, each["time"]): each for key, each in self.quarantines.items()}

    def follow(self, line: Line, wanted: bytes, found: Moment) -> None:
        if line.event in _LEASE_EVENTS and (start := _SINCE.search(line.text)):
            since, is_over = start[1], line.event == b"handover"
            if line.event == b"kept" and since == self.last_ended:
                return  # the first release repeats the lease whose handover begins a new part
            self.last_ended = since if is_over else self.last_ended
            if since <= wanted < line.time and since not in self.leases:
                _add(found, since, line)  # its earlier records are gone
            if is_over:
                self.leases.pop(since, None)
            else:
                self.leases[since] = line
            if tenure := found.tenures.get(since):
                if b'"alias"' in line.text:  # it can come after the lease's first record
                    tenure.lease["alias"] = (line.record() or {}).get("alias")
                tenure.until, tenure.is_exact = line.time.decode() if is_over else None, True
        elif line.event in (b"start", b"quarantine", b"kept", b"resume") and (
            record := line.record()
        ):
            self._follow_node(record, found)

    def _follow_node(self, record: Record, found: Moment) -> None:
        ids, known = [gpu["id"] for gpu in record.get("gpus", ())], self.quarantines.items()
        if record["event"] == "quarantine" and ids:
            self.quarantines[ids[0], record.get("by_admin")] = record
        elif record["event"] == "kept" and ids and "by_admin" in record:
            self.quarantines.setdefault((ids[0], record["by_admin"]), record)
        elif record["event"] == "resume":
            self.quarantines = {key: each for key, each in known if key[0] not in ids}
        elif record["event"] == "start":
            self.leases = {}
            self.quarantines = {k: q for k, q in known if k[0] in record.get("quarantined", ())}
            for tenure in (each for each in found.tenures.values() if each.until is None):
                tenure.until, tenure.is_exact = record["time"], False


def _add(found: Moment, since: bytes, line: Line) -> None:
    if since not in found.tenures and (record := line.record()) and record.get("gpus"):
        found.tenures |= {since: Tenure(record)} if record.get("since") else {}
