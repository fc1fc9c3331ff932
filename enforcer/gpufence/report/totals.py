"""The report's rows. They are kept on disk, since a cluster can have millions of jobs."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .. import names
from ..errors import printable
from ..trail import Record
from ..trail.history import name_of
from .spans import Amount
from .timelines import Timelines

KEYS = ("user", "group", "job", "gpu", "node")
NO_JOB, NO_GROUP = "(no job)", "(no group)"

_SUMS = ["jobs", "leased", "sampled", "held", "waits", "waited"]
_SUMS += ["kills", "denials", "refusals", "quarantined"]
_JOBS, _LEASED, _SAMPLED, _HELD, _WAITS, _WAITED, *_COUNTS, _QUARANTINED = range(len(_SUMS))
_COUNTED = dict(zip(("kill", "denial", "refusal"), _COUNTS, strict=True))
_MOST_IN_MEMORY = 20_000


class Row(NamedTuple):
    """The sums for one key. docs/reports.md explains each."""

    key: str
    jobs: int
    gpu_hours: float
    held_share: float | None  # None if no scan saw any of its jobs
    unheld_hours: float | None
    waits: int
    wait_seconds: float
    kills: int
    denials: int
    refusals: int
    quarantine_hours: float


class Totals:
    """Adds up the parts of amounts that lie between two times."""

    def __init__(self, by: str, since: float, until: float, timelines: Timelines | None) -> None:
        self._by, self._since, self._until, self._timelines = by, since, until, timelines
        self._all = [0.0] * len(_SUMS)
        self._recent: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * len(_SUMS))
        self._gpu_names: dict[tuple[str, str], str] = {}
        self._disk = sqlite3.connect("")  # a temporary file
        self._disk.execute(f"create table sums (key text primary key, {', '.join(_SUMS)})")

    def add(self, amount: Amount) -> None:
        start, end = max(amount.start, self._since), min(amount.end, self._until)
        if end < start or (end == start and amount.end > amount.start):
            return
        record, gpus = amount.record, amount.record.get("gpus") or [None]
        part = (end - start) / ((amount.end - amount.start) or 1)
        held = record.get("held_seconds", ())
        whole: dict[int, float] = {}  # of the job, however many GPUs it has
        if amount.kind == "leased":
            whole = {_JOBS: amount.is_first or amount.start < self._since}
        elif amount.kind == "wait":
            whole = {_WAITS: 1, _WAITED: record["seconds"]}
        elif amount.kind in _COUNTED:
            whole = {_COUNTED[amount.kind]: record.get("count", 1)}
        own = None if self._by == "gpu" else self._recent[self._key(amount)]
        for at, gpu in enumerate(gpus):
            each: dict[int, float] = {}
            if amount.kind == "use" and at < len(held):
                each = {_SAMPLED: end - start, _HELD: min(held[at] * part, end - start)}
            elif amount.kind in ("leased", "quarantined"):
                each = {_LEASED if amount.kind == "leased" else _QUARANTINED: end - start}
            _add(self._all, each)
            if own is not None:
                _add(own, each)
                continue
            key = self._gpu_key(record, gpu)
            share = len(gpus) if amount.kind == "denial" else 1  # its count is for all of them
            _add(self._recent[key], each | {place: n / share for place, n in whole.items()})
            if self._timelines and each:
                held_share = each[_HELD] / each[_SAMPLED] if each.get(_SAMPLED) else 0
                self._timelines.add(key, amount.kind, start, end, held_share)
        _add(self._all, whole)
        if own is not None:
            _add(own, whole)
        if len(self._recent) >= _MOST_IN_MEMORY:
            self._flush()

    def rows(self) -> Iterator[Row]:
        """GPUs and nodes come by name, and other keys with the most hours first."""
        self._flush()
        order = "leased desc, denials desc, key"
        if self._by in ("gpu", "node"):
            node = "substr(key, 1, instr(key || ':', ':'))"
            order = f"length({node}), {node}, length(key), key"
        query = f"select * from sums order by {order}"
        return (_row(key, sums) for key, *sums in self._disk.execute(query))

    def total(self) -> Row:
        return _row("total", self._all)

    def __len__(self) -> int:
        self._flush()
        return int(self._disk.execute("select count(*) from sums").fetchone()[0])

    def _key(self, amount: Amount) -> str:
        record = amount.record
        if self._by == "node":
            return str(record["node"])
        if amount.kind == "quarantined" or (amount.kind == "denial" and self._by != "user"):
            return NO_JOB
        if self._by == "user":
            return names.owner(record) or "(others)"
        if self._by == "group":
            return record.get("group") or NO_GROUP
        job = record.get("global_id") or record.get("job") or NO_JOB
        is_of_one_node = record.get("origin") in ("run", "grant", "recovered")
        return f"{record['node']}:{job}" if is_of_one_node else job

    def _gpu_key(self, record: Record, gpu: Record | None) -> str:
        """A start names its quarantined GPUs by id alone."""
        node = str(record["node"])
        if gpu and gpu.get("index") is not None:
            self._gpu_names[node, gpu["id"]] = name_of(gpu)
        return f"{node}:{self._gpu_names.get((node, gpu['id']), gpu['id']) if gpu else '?'}"

    def _flush(self) -> None:
        updates = ", ".join(f"{each} = {each} + excluded.{each}" for each in _SUMS)
        marks = ", ".join("?" * (1 + len(_SUMS)))
        self._disk.executemany(
            f"insert into sums values ({marks}) on conflict (key) do update set {updates}",
            ((printable(key), *sums) for key, sums in self._recent.items()),
        )
        self._recent.clear()


def _add(sums: list[float], more: dict[int, float]) -> None:
    for place, amount in more.items():
        sums[place] += amount


def _row(key: str, sums: list[float]) -> Row:
    hours = sums[_LEASED] / 3600
    share = sums[_HELD] / sums[_SAMPLED] if sums[_SAMPLED] else None
    kills, denials, refusals = (round(sums[each]) for each in _COUNTS)
    return Row(
        key,
        int(sums[_JOBS]),
        round(hours, 6),
        None if share is None else round(share, 4),
        None if share is None else round(hours * (1 - share), 6),
        int(sums[_WAITS]),
        round(sums[_WAITED], 3),
        kills,
        denials,
        refusals,
        round(sums[_QUARANTINED] / 3600, 6),
    )
