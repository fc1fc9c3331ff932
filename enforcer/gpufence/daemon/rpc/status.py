"""The node's state, as `gpufence status` shows it."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Collection, Sequence

from ... import names, protocol, store, trail
from ...background import in_thread
from ...coalesce import SharedCall
from ...fence import Fence
from ...fence.rules import Opener
from ...findings import some
from ...ledger.waiters import Waiter
from ...model import Gpu, Lease
from ...node import processes
from ...protocol import Reply
from ...scan.child import ScannerChild
from ...schedulers.api import Caller, Jobs, Route
from ...timeouts import wait_for
from ...version import VERSION
from ..audit import waits
from ..audit.denials import DenialLog
from ..audit.log import AuditLog
from ..leases.state import LeaseState
from ..settings import Settings
from ..watch.gpus import GpuWatch
from ..watch.users import Users

_DRIVER_SECONDS = 3
_NAME_SECONDS = 1


class StatusReport:
    """Answers `status`, and a user's own `verify`. A user sees only their own leases."""

    def __init__(
        self,
        fence: Fence,
        state: LeaseState,
        gpus: GpuWatch,
        scanner: ScannerChild,
        settings: Settings,
        denials: DenialLog,
        users: Users,
        audit_log: AuditLog,
        schedulers: Collection[Jobs],
        other_warnings: Sequence[Callable[[], list[str]]],
    ) -> None:
        self._fence = fence
        self._state = state
        self._ledger = state.ledger
        self._gpus = gpus
        self._scanner = scanner
        self._settings = settings
        self._denials = denials
        self._users = users
        self._audit_log = audit_log
        self._other_warnings = other_warnings
        self._running_jobs = SharedCall(
            lambda: in_thread(lambda: [job for each in schedulers for job in each.running()])
        )

    def routes(self) -> list[Route]:
        return [
            Route(protocol.Status, self._status, is_for_everyone=True),
            Route(protocol.OwnGrants, self._own_grants, is_for_everyone=True),
            Route(protocol.NearMisses, self._near_misses, is_for_everyone=True),
        ]

    async def _status(self, _: protocol.Status, caller: Caller) -> Reply:
        with contextlib.suppress(asyncio.TimeoutError):
            await wait_for(self._gpus.gpus(), _DRIVER_SECONDS)
        unloaded = await self._settings.unloaded() if caller.uid == 0 else []
        uid, gpus = caller.uid, self._gpus.last_seen
        is_own = await self._ownership(uid)
        leases = [lease for lease in self._ledger if is_own(lease.uid, lease.known_as.submitter)]
        waiting = [
            w for w in self._ledger.waiters if is_own(w.lease.uid, w.lease.known_as.submitter)
        ]
        refused = [r for r in self._audit_log.refusals if is_own(r.get("uid"), r.get("submitter"))]
        evictors = {name: w.lease.name for w in self._ledger.waiters for name in w.evictions}
        failure = self._state.failure and f"no lease can be granted: {self._state.failure}"
        for_root = self._warnings_for_root(gpus) if uid == 0 else []
        troubles = [*filter(None, [failure]), *for_root, *unloaded]
        return {
            "mode": self._state.config.mode,
            "armed": self._fence.armed,
            "disarmed": store.is_disarmed(),
            "warnings": self.setup_warnings() + troubles,
            "troubles": troubles,
            "gpus": [self._describe_gpu(gpu, leases, uid) for gpu in gpus],
            "leases": [describe_lease(lease, evictors.get(lease.name)) for lease in leases],
            "waiting": list(map(self._describe_waiter, waiting)),
            "refused": list(map(_describe_refusal, refused)),
            "node": socket.gethostname(),
            "totals": self._audit_log.totals,
            "scan": self._scanner.method,
            "config_file": str(self._settings.file),
            "bad_configuration": self._settings.fault is not None,
            "ready": not (failure and self._state.enforcing),
            "daemon_version": VERSION,
        }

    async def _ownership(self, uid: int) -> Callable[[int | None, str | None], bool]:
        """Returns a test for a caller's jobs, by the uid that they run as and their submitter."""
        name = await self._users.name(uid, _NAME_SECONDS) if uid else None

        def is_own(runs_as: int | None, submitter: str | None) -> bool:
            return uid in (0, runs_as) or names.owner({"submitter": submitter}) == name

        return is_own

    def _describe_waiter(self, waiter: Waiter) -> Reply:
        found = self._ledger.obstacles_to(waiter)
        others = filter(None, (each.holder or each.waiter for each in found))
        return describe_lease(waiter.lease) | {
            "state": "waiting",
            "waits_for": list(dict.fromkeys(each.name for each in others)),
            "waits_because": waits.cause(found[0]) if found else None,
        }

    async def _own_grants(self, _: protocol.OwnGrants, caller: Caller) -> Reply:
        """What the kernel's maps hold for a user's leases, and for the one that they ask from."""
        uid, cgroup_path = caller.uid, processes.cgroup_path(caller.require_process())
        rules = self._fence.rules() if self._fence.armed else None
        leases, is_own = [], await self._ownership(uid)
        for lease in self._ledger.live():
            if not (is_own(lease.uid, lease.known_as.submitter) or lease.covers(cgroup_path)):
                continue
            files = (file for gpu in self._gpus.last_seen for file in gpu.files)
            opener = Opener([cgroup.id for cgroup in lease.cgroups], [lease.uid])
            decided = {f.path: rules.rule(f.device, opener).name for f in files if rules}
            leased = [file.path for gpu in lease.gpus for file in gpu.files]
            taken = [str(gpu) for gpu in lease.gpus if self._has_trespasser(gpu)]
            details = {"files": leased, "rules": decided, "held_by_others": taken}
            leases.append(describe_lease(lease) | details)
        return {"armed": rules is not None, "mode": self._state.config.mode, "leases": leases}

    async def _near_misses(self, _: protocol.NearMisses, caller: Caller) -> Reply:
        await self._denials.report()
        if any(map(self._denials.near_misses.of, self._ledger.live())):
            running = await self._running_jobs.result()
            self._denials.near_misses.forget_those_in([job.cgroup for job in running])
        found = [
            {"job": lease.name, "user": lease.user, "gpu": str(gpu), "cgroup": path}
            for lease in self._ledger.live()
            if caller.uid in (0, lease.uid)
            for gpu, path in self._denials.near_misses.of(lease)
        ]
        return {"near_misses": found}

    def _has_trespasser(self, gpu: Gpu) -> bool:
        return any(each.holders for each in self._ledger.quarantines_of(gpu))

    def setup_warnings(self) -> list[str]:
        if store.is_disarmed():
            return ["disarmed: nothing is fenced until the daemon is restarted"]
        if self._state.config.mode == "off":
            fenced = some([lease.name for lease in self._ledger if lease.enforced])
            return [f"off: the guard stays only until these jobs end: {fenced}"] if fenced else []
        found = self._fence.warnings + self._settings.warnings()
        if self._state.config.mode == "audit":
            found.insert(
                0, "audit mode: nothing is fenced, but for jobs that began under enforcement"
            )
        return found

    def _warnings_for_root(self, gpus: list[Gpu]) -> list[str]:
        found = [warning for warnings in self._other_warnings for warning in warnings()]
        for lease in self._ledger.live():
            found += (
                f"{lease} has lost {gpu.in_full}: {gpu.problem}"
                for gpu in lease.gpus
                if gpu.problem
            )
        for each in self._ledger.quarantines:
            if each.by_admin and not any(map(each.covers, gpus)):
                found.append(f"{each.gpu.id} is quarantined, and not on this node: {each.reason}")
        return [*found, *self._gpus.survey.failures]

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
    } | lease.known_as._asdict()


def _describe_refusal(record: trail.Record) -> Reply:
    fields = ("time", "user", "slot", "message", *names.Names._fields)
    return {"name": record.get("job")} | {key: record.get(key) for key in fields}
