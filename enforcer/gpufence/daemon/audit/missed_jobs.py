"""Tells the admin of the jobs that had GPUs from their scheduler, and no lease for all of them."""

import logging
from collections.abc import Hashable
from typing import NamedTuple

from ... import trail
from ...errors import describe
from ...model import Lease, Miss
from ...timeouts import now
from .log import AuditLog

_WARNS_FOR_SECONDS = 3600


class _Streak(NamedTuple):
    jobs: int
    message: str
    ends: float


class MissedJobs:
    """Keeps the warnings. Each scheduler's watch finds the jobs, and leases them."""

    def __init__(self, audit_log: AuditLog) -> None:
        self._audit_log = audit_log
        self._streaks: dict[Miss, _Streak] = {}
        self._failures: dict[Hashable, str] = {}

    def report(self, lease: Lease, miss: Miss, cause: str) -> None:
        """Reports a job that the daemon has given its GPUs after all."""
        what = "had too small a lease" if miss is Miss.SMALL_LEASE else "met no hook"
        message = f"{lease} {what}, and got its GPUs from the daemon: {cause}"
        self._audit_log.count(f"missed_jobs_{miss.value}")
        self._audit_log.record(
            "missed", message, logging.WARNING, **trail.of_lease(lease), cause=miss.value
        )
        last = self._streaks.get(miss)
        jobs = last.jobs if last and last.ends > now() else 0
        self._streaks[miss] = _Streak(jobs + 1, message, now() + _WARNS_FOR_SECONDS)

    def note_failure(self, key: Hashable, job: str, error: Exception) -> None:
        """Reports a job that could not be given its GPUs. It warns until `forget_failure`."""
        message = f"{job} lacks GPUs that its scheduler gave it: {describe(error)}"
        if key not in self._failures:
            self._audit_log.count(f"missed_jobs_{Miss.NOT_LEASED.value}")
            self._audit_log.record("missed", message, logging.ERROR, cause=Miss.NOT_LEASED.value)
        self._failures[key] = message

    def forget_failure(self, key: Hashable) -> None:
        self._failures.pop(key, None)

    def warnings(self) -> list[str]:
        recent = (each for each in self._streaks.values() if each.ends > now())
        found = [f"{s.message}{f' ({s.jobs} such jobs)' * (s.jobs > 1)}" for s in recent]
        return [*found, *self._failures.values()]
