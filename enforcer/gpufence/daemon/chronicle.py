"""Words each event once, for the audit trail, the journal and the totals."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from .. import paths, trail
from ..config import Config
from ..errors import describe
from ..model import Gpu, Lease, ProcessId, Quarantine
from ..node import processes
from ..trail import Record, writer
from .ration import RecordRation

_MOST_NAMED = 8
_SHARES = {paths.AUDIT_LOG: 3 / 4, paths.DENIAL_LOG: 1 / 4}  # of log_megabytes

log = logging.getLogger(__name__)


class Chronicle:
    def __init__(self) -> None:
        self.megabytes = Config.log_megabytes
        self.leases: Iterable[Lease] = ()
        self.failure: str | None = None  # of the last write
        self.totals: dict[str, float] = {}
        self._refusals = RecordRation()
        self._unsaid_refusals: Counter[int | None] = Counter()

    def record(self, event: str, message: str, level: int = logging.INFO, **fields: object) -> None:
        record = trail.new(event, message, fields)
        log.log(level, "%s", message, extra={"event": record})
        path = paths.DENIAL_LOG if event == "denial" else paths.AUDIT_LOG
        is_new_part = self._write(path, record, int(self.megabytes * _SHARES[path] * 2**20))
        if is_new_part and path == paths.AUDIT_LOG:
            self._repeat_leases()

    def count(self, name: str, amount: float = 1) -> None:
        self.totals[name] = self.totals.get(name, 0) + amount

    def started(self, message: str, mode: str, quarantines: Iterable[Quarantine]) -> None:
        self.record("start", message, mode=mode, quarantined=[each.gpu.id for each in quarantines])
        self._repeat_leases()

    def leased(self, lease: Lease, waited: float) -> None:
        self.count("leases")
        self.count("wait_seconds", waited)
        after = f", after {waited:.1f} s" if waited >= 0.1 else ""
        self.record(
            "lease",
            f"leased {_gpus(lease)} to {lease}{_if_watched(lease)}{after}",
            **trail.of_lease(lease),
            seconds=round(waited, 3),
            renumbered=any(gpu.index != at and not gpu.mig for at, gpu in enumerate(lease.gpus)),
        )

    def adopted(self, lease: Lease) -> None:
        message = f"adopted {lease} on {_gpus(lease)}{_if_watched(lease)}"
        self.record("lease", message, **trail.of_lease(lease))

    def evicting(self, victim: Lease, newcomer: Lease) -> None:
        self.record("evict", f"evicting {victim} for {newcomer}", **trail.of_lease(victim))

    def ended(self, lease: Lease, why: str) -> None:
        self.record("end", f"ending the lease of {lease}: {why}", **trail.of_lease(lease))

    def killed(self, lease: Lease, victims: Sequence[ProcessId], names: str, really: bool) -> None:
        self.count("kills", len(victims) * really)
        fields = trail.of_lease(lease) | {"enforced": really, "count": len(victims)}
        message = f"{'killed' if really else 'would have killed'} {names} of {lease}"
        self.record("kill", message, **fields, pids=[each.pid for each in victims])

    def handed_over(self, lease: Lease, seconds: float) -> None:
        self.count("handovers")
        self.count("handover_seconds", seconds)
        message = f"tore down {lease} in {seconds:.3f} s"
        self.record("handover", message, **trail.of_lease(lease), seconds=round(seconds, 3))

    def refused(self, message: str, about: Record, really: bool, asker: int | None = None) -> None:
        """`asker` is the uid of a user who can ask again at will."""
        self.count("refusals", really)
        self._unsaid_refusals[asker] += 1
        if asker is None or self._refusals.allows(asker):
            fields = about | {"enforced": really, "count": self._unsaid_refusals.pop(asker)}
            message = message if really else f"if enforced: {message}"
            self.record("refusal", message, logging.WARNING, **fields)

    def quarantined(self, quarantine: Quarantine) -> None:
        self.count("quarantines")
        self.record(
            "quarantine",
            f"quarantined {quarantine.gpu}: {quarantine.reason}",
            logging.WARNING,
            gpus=trail.of_gpus([quarantine.gpu]),
            by_admin=quarantine.by_admin,
        )

    def resumed(self, gpu: Gpu) -> None:
        self.record("resume", f"{gpu} is back from quarantine", gpus=trail.of_gpus([gpu]))

    def _repeat_leases(self) -> None:
        """So that a lease is on record however long ago it began."""
        for lease in self.leases:
            if lease.gpus and not lease.provisional:
                message = f"{lease} still has {_gpus(lease)}{_if_watched(lease)}"
                self._write(paths.AUDIT_LOG, trail.new("kept", message, trail.of_lease(lease)))

    def _write(self, path: Path, record: Record, most_bytes: int | None = None) -> bool:
        """A full disk must stop no job."""
        try:
            is_new_part = writer.append(path, trail.encode(record), most_bytes)
        except OSError as error:
            self.count("lost_records")
            if not self.failure:
                log.error("cannot write to %s: %s", path, describe(error))
            self.failure = describe(error)
            return False
        self.failure = None
        return is_new_part


def name_some(victims: Sequence[ProcessId]) -> str:
    """While they still have names."""
    more = f" and {len(victims) - _MOST_NAMED} more" if len(victims) > _MOST_NAMED else ""
    return ", ".join(map(processes.describe, victims[:_MOST_NAMED])) + more


def _gpus(lease: Lease) -> str:
    return ", ".join(map(str, lease.gpus)) or "no GPU"


def _if_watched(lease: Lease) -> str:
    return "" if lease.enforced else ", only watched"


chronicle = Chronicle()  # a process has one audit trail
