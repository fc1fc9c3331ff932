"""Words each event once, for the audit trail, the journal and the totals."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence

from ... import trail
from ...model import Gpu, Lease, ProcessId, Quarantine
from ...trail import Record
from ..rate_limit import RecordLimit
from .writer import TrailWriter, if_watched, list_gpus

_REFUSALS_KEPT = 64

log = logging.getLogger(__name__)


class AuditLog:
    """Has a method for each kind of event. None of them waits for the disk."""

    def __init__(self, writer: TrailWriter) -> None:
        self.writer = writer
        self._began = trail.stamp(time.time())
        self._totals: dict[str, float] = {}
        self._refusal_limit = RecordLimit()
        self._unsaid_refusals: Counter[int | None] = Counter()
        self.refusals: deque[Record] = deque(maxlen=_REFUSALS_KEPT)  # for their jobs' owners
        self.use_of: Callable[[Lease], Record] = lambda _: {}

    @property
    def totals(self) -> dict[str, float]:
        return self._totals | ({"lost_records": self.writer.lost} if self.writer.lost else {})

    def record(
        self, event: str, message: str, level: int = logging.INFO, /, **fields: object
    ) -> None:
        record = trail.new(event, message, fields)
        self.writer.add(record)
        log.log(level, "%s", message, extra={"event": record})

    def count(self, name: str, amount: float = 1) -> None:
        self._totals[name] = self._totals.get(name, 0) + amount

    def started(self, message: str, mode: str, quarantines: Iterable[Quarantine]) -> None:
        """An adoption or a quarantine can be on record before this, and after `began`."""
        ids = [each.gpu.id for each in quarantines]
        self.record("start", message, mode=mode, quarantined=ids, began=self._began)

    def leased(self, lease: Lease, waited: float) -> None:
        self.count("leases")
        self.count("wait_seconds", waited)
        after = f", after {waited:.1f} s" if waited >= 0.1 else ""
        self.record(
            "lease",
            f"leased {list_gpus(lease)} to {lease}{if_watched(lease)}{after}",
            **trail.of_lease(lease),
            seconds=round(waited, 3),
            renumbered=any(gpu.index != at and not gpu.mig for at, gpu in enumerate(lease.gpus)),
        )

    def adopted(self, lease: Lease) -> None:
        message = f"adopted {lease} on {list_gpus(lease)}{if_watched(lease)}"
        self.record("lease", message, **trail.of_lease(lease))

    def named(self, lease: Lease) -> None:
        message = f"{lease} has {list_gpus(lease)}{if_watched(lease)}"
        self.writer.add(trail.new("kept", message, trail.of_lease(lease)))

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
        fields = trail.of_lease(lease) | self.use_of(lease)
        self.record("handover", message, **fields, seconds=round(seconds, 3))

    def refused(
        self, message: str, about: Record, really: bool, asker: int | None = None, keep: bool = True
    ) -> None:
        """Records a refusal, and with `keep` remembers it for the job's owner to ask about.

        `asker` is the uid of a user who can ask again at will, and so is rate-limited.
        """
        self.count("refusals", really)
        self._unsaid_refusals[asker] += 1
        if asker is None or self._refusal_limit.allows(asker):
            fields = about | {"enforced": really, "count": self._unsaid_refusals.pop(asker)}
            message = message if really else f"if enforced: {message}"
            self.record("refusal", message, logging.WARNING, **fields)
            if really and keep:
                self.refusals.append(trail.new("refusal", message, fields))

    def quarantined(self, quarantine: Quarantine) -> None:
        self.count("quarantines")
        self.record(
            "quarantine",
            f"quarantined {quarantine.gpu.in_full}: {quarantine.reason}",
            logging.WARNING,
            **trail.of_quarantine(quarantine),
        )

    def resumed(self, gpu: Gpu) -> None:
        self.record("resume", f"{gpu} is back from quarantine", gpus=trail.of_gpus([gpu]))
