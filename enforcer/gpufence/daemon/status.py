"""The node's state, as `gpufence status` shows it."""

from collections.abc import Callable, Sequence

from .. import store
from ..config import Config
from ..fence import Fence
from ..model import Gpu, Lease
from ..node.cgroups import Hierarchy
from ..protocol import Reply
from .exemptions import ExemptUsers, doubts
from .hardware import hardware
from .inspector import Inspector
from .keeper import Keeper


class StatusReport:
    def __init__(
        self,
        config: Config,
        hierarchy: Hierarchy,
        fence: Fence,
        keeper: Keeper,
        exempt_users: ExemptUsers,
        inspector: Inspector,
        scheduler_warnings: Sequence[Callable[[], list[str]]],
    ) -> None:
        self._config = config
        self._hierarchy = hierarchy
        self._fence = fence
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._exempt_users = exempt_users
        self._inspector = inspector
        self._scheduler_warnings = scheduler_warnings

    async def for_user(self, uid: int) -> Reply:
        gpus = await hardware.gpus()
        leases = [lease for lease in self._ledger if uid in (0, lease.uid)]
        waiting = [each.lease for each in self._ledger.waiters if uid in (0, each.lease.uid)]
        evictors = {name: w.lease.name for w in self._ledger.waiters for name in w.evictions}
        return {
            "mode": self._config.mode,
            "armed": self._fence.armed,
            "warnings": self.warnings() + (self._warnings_for_root(gpus) if uid == 0 else []),
            "gpus": [self._describe_gpu(gpu, leases, uid) for gpu in gpus],
            "leases": [describe_lease(lease, evictors.get(lease.name)) for lease in leases],
            "waiting": [describe_lease(lease) | {"state": "waiting"} for lease in waiting],
        }

    def warnings(self) -> list[str]:
        if store.is_disarmed():
            return ["disarmed: nothing is fenced until the daemon is restarted"]
        found = self._fence.warnings + doubts(self._config, self._exempt_users, self._hierarchy)
        if self._config.mode == "audit":
            found.insert(
                0, "audit mode: nothing is fenced, but for jobs that began under enforcement"
            )
        if self._keeper.failure:
            found.append(f"no lease can be granted: {self._keeper.failure}")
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
    }
