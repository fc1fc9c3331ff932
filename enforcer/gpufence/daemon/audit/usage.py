"""Records how long each job really holds its GPUs, and which exempt processes hold them too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ... import trail
from ...background import in_background, in_thread
from ...model import Gpu, Holder, Identity, Lease, ProcessId
from ...node import processes
from ...scan.child import ScannerChild
from ...schedulers.services import State
from ...timeouts import now
from ...trail import Record
from ..rate_limit import RecordLimit
from .log import AuditLog

_RECORD_SECONDS = 3600
_REST_FACTOR = 50  # as for the scans of an enforcing node
_MOST_OTHERS = 8


@dataclass
class _Use:
    """One lease's samples since its last record."""

    sampled_at: float
    seconds: float = 0
    held: dict[str, float] = field(default_factory=dict)  # by the GPU's key
    others: dict[str, None] = field(default_factory=dict)


@dataclass
class _Sample:
    held: dict[Identity, set[str]]
    exempt: list[tuple[Holder, Lease, Gpu]]


class UsageRecords:
    """What a scan shows counts for the time since the scan before it."""

    def __init__(
        self, state: State, is_bystander: Callable[[Holder], bool], audit_log: AuditLog
    ) -> None:
        """`is_bystander` may block. It picks the exempt holders that are not a scheduler's."""
        self._state = state
        self._is_bystander = is_bystander
        self._audit_log = audit_log
        self._uses: dict[Identity, _Use] = {}
        self._reported: set[tuple[ProcessId, str]] = set()
        self._limit = RecordLimit()
        self._scanner = ScannerChild()  # its own, so that no teardown waits for it
        self._rests_until = 0.0
        self._is_measuring = False

    def follow(self) -> None:
        known = (each.identity for each in self._state.ledger)
        self._uses = {job: self._uses.get(job) or _Use(now()) for job in known}

    def note_scan(self, holders: Sequence[Holder]) -> None:
        if not self._is_measuring and self._state.ledger.live():
            self._is_measuring = True
            in_background(self._measure(holders))

    async def tick(self) -> None:
        """A node that does not enforce has no other scans."""
        gpus = [gpu for lease in self._state.ledger.live() for gpu in lease.gpus]
        if self._state.enforcing:
            await self._scanner.stop()
        elif gpus and now() >= self._rests_until:
            self.note_scan(await self._scanner.scan(gpus))
            self._rests_until = now() + _REST_FACTOR * self._scanner.cpu_seconds
        self.record(after_seconds=_RECORD_SECONDS)

    async def stop(self) -> None:
        self.record(after_seconds=0)
        await self._scanner.aclose()

    def record(self, after_seconds: float) -> None:
        for lease in self._state.ledger:
            use = self._uses.get(lease.identity)
            is_due = use and use.seconds > after_seconds and lease.gpus and not lease.provisional
            if is_due and (fields := self.take(lease)):
                share = sum(fields["held_seconds"]) / (len(lease.gpus) * fields["sampled_seconds"])
                message = (
                    f"{lease} held its GPUs for {share:.0%} of {fields['sampled_seconds']:.0f} s"
                )
                self._audit_log.writer.add(
                    trail.new("use", message, trail.of_lease(lease) | fields)
                )

    def take(self, lease: Lease) -> Record:
        """Returns the fields for a record, and begins the count again."""
        use = self._uses.get(lease.identity)
        if not (use and use.seconds >= 0.001):
            return {}
        self._uses[lease.identity] = _Use(use.sampled_at)
        return {
            "sampled_seconds": round(use.seconds, 3),
            "held_seconds": [round(use.held.get(gpu.key, 0.0), 3) for gpu in lease.gpus],
        } | ({"also_held_by": list(use.others)} if use.others else {})

    async def _measure(self, holders: Sequence[Holder]) -> None:
        try:
            at, leases = now(), [each for each in self._state.ledger.live() if not each.provisional]
            sample = await in_thread(self._sample, holders, leases)
        finally:
            self._is_measuring = False
        for job, held in sample.held.items():
            if use := self._uses.get(job):
                seconds, use.sampled_at = max(at - use.sampled_at, 0), at
                use.seconds += seconds
                use.held |= {key: use.held.get(key, 0) + seconds for key in held}
        self._record_exempt(sample.exempt)

    def _sample(self, holders: Sequence[Holder], leases: Sequence[Lease]) -> _Sample:
        sample = _Sample({lease.identity: set() for lease in leases}, [])
        alike = {(each.cgroup, each.uids, each.devices): each for each in reversed(holders)}
        for holder in alike.values():
            own = next((each for each in leases if each.covers(holder.cgroup)), None)
            if own:
                sample.held[own.identity].update(gpu.key for gpu in own.gpus if holder.holds(gpu))
            elif self._is_bystander(holder) and processes.is_alive(holder.process):
                pairs = ((lease, gpu) for lease in leases for gpu in lease.gpus)
                sample.exempt += [(holder, lease, gpu) for lease, gpu in pairs if holder.holds(gpu)]
        return sample

    def _record_exempt(self, found: Sequence[tuple[Holder, Lease, Gpu]]) -> None:
        """One that stays, as a monitor does, gets one record, and a mention with each job."""
        self._reported = {each for each in self._reported if processes.is_alive(each[0])}
        for holder, lease, gpu in found:
            who = f"pid {holder.process.pid} ({holder.command})"
            if (use := self._uses.get(lease.identity)) and len(use.others) < _MOST_OTHERS:
                use.others[who] = None
            key = (holder.process, gpu.key)
            if key not in self._reported and self._limit.allows(holder.command):
                self._reported.add(key)
                message = (
                    f"{who}, which is exempt, in cgroup {holder.cgroup}, holds {gpu} of {lease}"
                )
                fields = trail.of_lease(lease) | {"gpus": trail.of_gpus([gpu])}
                fields |= {"holder_pid": holder.process.pid, "holder_uid": holder.uids[0]}
                self._audit_log.record("exempt", message, **fields, holder_cgroup=holder.cgroup)
