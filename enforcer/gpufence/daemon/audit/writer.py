"""Writes audit records from a thread, so that a stalled log disk holds up nothing else."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ... import paths, trail
from ...backlog import Backlog
from ...errors import describe
from ...ledger import Ledger
from ...model import Lease, Quarantine
from ...trail import Record, writer

MOST_WAITING_RECORDS = 4096

_STALLED_SECONDS = 5
_FLUSH_SECONDS = 2
_AUDIT_SHARE, _DENIAL_SHARE = 3 / 4, 1 / 4  # of log_megabytes

log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    path: Path
    line: bytes
    stamp: str
    made_at: float
    leases: tuple[Lease, ...]  # as they were then
    quarantines: tuple[Quarantine, ...]
    repeats_leases: bool


class TrailWriter:
    """Keeps a bounded queue of records, and counts each record that is lost."""

    def __init__(self, megabytes: int) -> None:
        self.megabytes = megabytes
        self.ledger = Ledger()  # the daemon's, once there is one
        self._backlog = Backlog(self._write, MOST_WAITING_RECORDS)
        self._dropped = self._dropped_on_record = 0
        # Only the thread changes these two.
        self._failed = 0
        self._failure: str | None = None

    @property
    def lost(self) -> int:
        return self._dropped + self._failed

    def add(self, record: Record) -> None:
        self.record_loss()
        if not self._offer(record):
            if self._dropped == self._dropped_on_record:
                log.error("the audit trail is stalled, and records are being lost")
            self._dropped += 1

    def record_loss(self) -> None:
        """Says in the trail how many records a stall has cost, once there is room again."""
        count = self._dropped - self._dropped_on_record
        if count and len(self._backlog) < MOST_WAITING_RECORDS // 2:
            message = f"{count} records were lost while the audit trail was stalled"
            self._offer(trail.new("loss", message, {"count": count}))
            self._dropped_on_record = self._dropped
            log.warning("%s", message)

    def flush(self) -> None:
        """Blocks until the records so far are written, unless the disk stalls."""
        self._backlog.flush(_FLUSH_SECONDS)

    def warnings(self) -> list[str]:
        oldest = self._backlog.oldest
        if oldest and (age := time.monotonic() - oldest.made_at) >= _STALLED_SECONDS:
            waiting = f"{len(self._backlog)} records wait, and {self.lost} have been lost"
            return [f"the audit trail in {paths.LOGS} has been stalled for {age:.0f} s: {waiting}"]
        return [f"the audit trail cannot be written: {self._failure}"] if self._failure else []

    def _offer(self, record: Record) -> bool:
        entry = _Entry(
            paths.DENIAL_LOG if record["event"] == "denial" else paths.AUDIT_LOG,
            trail.encode(record),
            record["time"],
            time.monotonic(),
            tuple(each for each in self.ledger if not _is_handover_of(each, record)),
            self.ledger.quarantines,
            repeats_leases=record["event"] in ("start", "loss"),
        )
        return self._backlog.offer(entry)

    def _write(self, entry: _Entry) -> None:
        is_audit = entry.path == paths.AUDIT_LOG
        most_bytes = int(self.megabytes * 2**20 * (_AUDIT_SHARE if is_audit else _DENIAL_SHARE))
        is_new_part = self._append(entry.path, entry.line, most_bytes)
        # Each part repeats the leases and quarantines, so that they stay on record however old.
        if is_audit and (is_new_part or entry.repeats_leases):
            for message, fields in _still_in_force(entry):
                record = trail.new("kept", message, fields) | {"time": entry.stamp}
                self._append(entry.path, trail.encode(record))

    def _append(self, path: Path, line: bytes, most_bytes: int | None = None) -> bool:
        """Returns whether the line began a new part."""
        try:
            is_new_part = writer.append(path, line, most_bytes)
        except OSError as error:
            self._failed += 1
            if not self._failure:
                log.error("cannot write to %s: %s", path, describe(error))
            self._failure = describe(error)
            return False
        self._failure = None
        return is_new_part


def _still_in_force(entry: _Entry) -> Iterator[tuple[str, Record]]:
    """Yields the message and the fields for each lease and each quarantine."""
    for lease in (each for each in entry.leases if each.gpus and not each.provisional):
        yield f"{lease} still has {list_gpus(lease)}{if_watched(lease)}", trail.of_lease(lease)
    for each in entry.quarantines:
        yield f"{each.gpu.in_full} is still quarantined: {each.reason}", trail.of_quarantine(each)


def _is_handover_of(lease: Lease, record: Record) -> bool:
    """The record comes a moment before the lease leaves the ledger."""
    return bool(record["event"] == "handover" and record["job"] == lease.name)


def list_gpus(lease: Lease) -> str:
    return ", ".join(map(str, lease.gpus)) or "no GPU"


def if_watched(lease: Lease) -> str:
    return "" if lease.enforced else ", only watched"
