"""Puts each new cause of a quarantine on record, and each GPU's return."""

import re

from ...ledger import Ledger
from ...model import Gpu, Quarantine
from .log import AuditLog

_COUNTS = re.compile(r"^pid \d+|, and (at least )?\d+ more hold it$")


class QuarantineRecords:
    """Compares the ledger's quarantines with those that are already on record."""

    def __init__(self, ledger: Ledger, audit_log: AuditLog) -> None:
        self._ledger = ledger
        self._audit_log = audit_log
        self._recorded = self._by_cause()

    def follow(self) -> None:
        current = self._by_cause()
        for cause in current.keys() - self._recorded.keys():
            self._audit_log.quarantined(current[cause])
        for gpu in {gpu for gpu, _ in self._recorded.keys() - current.keys()}:
            if not self._ledger.quarantines_of(gpu):
                self._audit_log.resumed(gpu)
        self._recorded = current

    def _by_cause(self) -> dict[tuple[Gpu, str], Quarantine]:
        """The cause leaves out pids and counts, which a holder that forks keeps changing."""
        return {
            (each.gpu, _COUNTS.sub("", each.reason) if each.holders else each.reason): each
            for each in self._ledger.quarantines
        }
