"""The node's state, as `gpufence status` shows it."""

from collections.abc import Callable, Sequence

from .. import store, trail
from ..fence import Fence
from ..model import Gpu, Lease
from ..protocol import Reply
from .chronicle import chronicle
from .hardware import hardware
from .inspector import Inspector
from .keeper import Keeper
from .settings import Settings


class StatusReport:
    def __init__(
        self,
        fence: Fence,
        keeper: Keeper,
        settings: Settings,
        inspector: Inspector,
        scheduler_warnings: Sequence[Callable[[], list[str]]],
    ) -> None:
        self._fence = fence
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._settings = settings
        self._inspector = inspector
        self._scheduler_warnings = scheduler_warnings

    async def for_user(self, uid: int) -> Reply:
        gpus = await hardware.gpus()
        leases = [lease for lease in self._ledger if uid in (0, lease.uid)]
        waiting = [each.lease for each in self._ledger.waiters if uid in (0, each.lease.uid)]
        evictors = {name: w.lease.name for w in self._ledger.waiters for name in w.evictions}
        failure = self._keeper.failure and f"no lease can be granted: {self._keeper.failure}"
        troubles = [*filter(None, [failure]), *(self._warnings_for_root(gpus) if uid == 0 else [])]
        return {
            "mode": self._keeper.config.mode,
            "armed": self._fence.armed,
            "disarmed": store.is_disarmed(),
            "warnings": self.warnings() + troubles,
            "troubles": troubles,
            "gpus": [self._describe_gpu(gpu, leases, uid) for gpu in gpus],
            "leases": [describe_lease(lease, evictors.get(lease.name)) for lease in leases],
            "waiting": [describe_lease(lease) | {"state": "waiting"} for lease in waiting],
            "totals": chronicle.totals,
            "config_file": str(self._settings.file),
        }

    def grants_of(self, uid: int, cgroup_path: str) -> Reply:
        """What the kernel's maps hold for a user's leases, and for the one that they ask from."""
        rules = self._fence.rules() if self._fence.armed else None
        leases = []
        for lease in (
            each for each in self._ledger.live() if uid == each.uid or each.covers(cgroup_path)
        ):
            files = (file for gpu in hardware.last_seen for file in gpu.files)
            ids = [cgroup.id for cgroup in lease.cgroups]
            decided = {f.path: rules.rule(f.device, ids, [uid]).name for f in files if rules}
            leased = [file.path for gpu in lease.gpus for file in gpu.files]
            taken = [str(gpu) for gpu in lease.gpus if self._has_trespasser(gpu)]
            details = {"files": leased, "rules": decided, "held_by_others": taken}
            leases.append(describe_lease(lease) | details)
        return {"armed": rules is not None, "mode": self._keeper.config.mode, "leases": leases}

    def _has_trespasser(self, gpu: Gpu) -> bool:
        return any(each.holders for each in self._ledger.quarantines_of(gpu))

    def warnings(self) -> list[str]:
        """About the set-up."""
        if store.is_disarmed():
            return ["disarmed: nothing is fenced until the daemon is restarted"]
        found = self._fence.warnings + self._settings.warnings()
        if self._keeper.config.mode == "audit":
            found.insert(
                0, "audit mode: nothing is fenced, but for jobs that began under enforcement"
            )
        return found

    def _warnings_for_root(self, gpus: list[Gpu]) -> list[str]:
        found = [warning for warnings in self._scheduler_warnings for warning in warnings()]
        for lease in self._ledger.live():
            found += (f"{lease} has lost {gpu}: {gpu.problem}" for gpu in lease.gpus if gpu.problem)
        for each in self._ledger.quarantines:
            if each.by_admin and not any(map(each.covers, gpus)):
                found.append(f"{each.gpu.id} is quarantined, and not on this node: {each.reason}")
        for holder, file in self._inspector.displays:
            found.append(
                f"pid {holder.process.pid} ({holder.command}) holds {file.path} without a lease"
            )
        found += hardware.survey.failures
        found += self._settings.unloaded()
        if chronicle.failure:
            found.append(f"the audit trail cannot be written: {chronicle.failure}")
        if unreadable := self._inspector.unreadable:
            first = f"pid {unreadable[0].process.pid} ({unreadable[0].command})"
            more = f" and {len(unreadable) - 1} more" if len(unreadable) > 1 else ""
            found.append(f"the last scan for holders could not see all of {first}{more}")
        return found

    def _describe_gpu(self, gpu: Gpu, shown: list[Lease], uid: int) -> Reply:
        quarantines = self._ledger.quarantines_of(gpu) if uid == 0 else []
        return {
            "uuid": gpu.uuid,
            "index": gpu.index,
            "device": gpu.device,
            "pci_address": gpu.address,
            "vendor": "amd" if gpu.amd else "nvidia",
            "id": gpu.id,
            "mig": gpu.mig and {"gi": gpu.mig.gi, "ci": gpu.mig.ci},
            "state": self._ledger.state_of(gpu).value,
            "leases": [lease.name for lease in shown if lease.holds(gpu)],
            "problem": gpu.problem,
            "quarantines": [
                {
                    "reason": each.reason,
                    "by_admin": each.by_admin,
                    "pids": [holder.process.pid for holder in each.holders],
                }
                for each in quarantines
            ],
        }


def describe_lease(lease: Lease, evicted_for: str | None = None) -> Reply:
    return {
        "name": lease.name,
        "user": lease.user,
        "gpus": [gpu.id for gpu in lease.gpus],
        "cgroups": [cgroup.path for cgroup in lease.cgroups],
        "state": lease.state.value,
        "origin": lease.origin,
        "slot": lease.slot,
        "shared": bool(lease.shared),
        "enforced": lease.enforced,
        "provisional": lease.provisional,
        "evicted_for": evicted_for,
        "since": trail.stamp(lease.began) if lease.began else None,
    }
