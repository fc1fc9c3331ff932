"""What each of the command line's requests does."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ... import gpulist, protocol, store, trail
from ...background import in_thread, logging_errors
from ...errors import GpufenceError, RefusedError, describe, printable
from ...ledger.obstacles import BlockedError
from ...model import Cgroup, Gpu, Lease, ProcessId
from ...node import processes
from ...node.cgroups import Hierarchy
from ...protocol import Reply
from ...schedulers.api import Caller, Route
from ..audit.denials import DenialLog
from ..audit.log import AuditLog
from ..audit.usage import UsageRecords
from ..leases.holders import HolderScans
from ..leases.own_cgroups import OwnCgroups
from ..leases.quarantine import AdminQuarantines
from ..leases.queue import LeaseQueue
from ..leases.state import LeaseState
from ..leases.teardown import Teardowns
from ..settings import Settings
from ..watch.gpus import GpuWatch
from ..watch.users import Users
from .status import StatusReport, describe_lease


@dataclass(frozen=True)
class LeaseCommands:
    """Answers `grant`, `run` and `release`."""

    hierarchy: Hierarchy
    state: LeaseState
    queue: LeaseQueue
    teardowns: Teardowns
    scans: HolderScans
    own_cgroups: OwnCgroups
    gpus: GpuWatch
    users: Users
    audit_log: AuditLog

    def routes(self) -> list[Route]:
        return [
            Route(protocol.Grant, self._lease),
            Route(protocol.Run, self._lease),
            Route(protocol.Release, self._release),
            Route(protocol.Finish, self._finish),
        ]

    async def _lease(self, request: protocol.Grant | protocol.Run, caller: Caller) -> Reply:
        gpus: tuple[Gpu, ...] = ()
        uid = path = None
        try:
            gpus = await self.gpus.choose(
                lambda present: gpulist.resolve_list(request.gpus, present), lambda own: own
            )
            if isinstance(request, protocol.Grant):
                cgroup = self.hierarchy.look_up(request.cgroup)
                uid = self.hierarchy.owner(cgroup.path)
                return await self._acquire(request, uid, gpus, cgroup, caller.process())
            process, uid = caller.require_process(), request.uid
            # Below the caller's own cgroup, so that its limits and device rules still apply.
            parent = processes.cgroup_path(process).rstrip("/")
            path = f"{parent}/gpufence-{request.name}-{secrets.token_hex(3)}"
            async with self.own_cgroups.making(path):
                return await self._acquire(request, uid, gpus, self.hierarchy.create(path), process)
        except (GpufenceError, OSError) as error:
            user = None if uid is None else await self.users.name(uid)
            about = {"job": request.name, "user": user, "uid": uid, "gpus": trail.of_gpus(gpus)}
            # The caller is told at once, so `status` need not repeat it.
            self.audit_log.refused(describe(error), about, really=True, keep=False)
            if path:
                await self.own_cgroups.until_removed(path)
            raise

    async def _acquire(
        self,
        request: protocol.LeaseRequest,
        uid: int,
        gpus: tuple[Gpu, ...],
        cgroup: Cgroup,
        caller: ProcessId | None,
    ) -> Reply:
        shared = tuple(gpu.key for gpu in gpus) if request.share else ()
        user = await self.users.name(uid)
        wanted = Lease(request.name, "grant", uid, user, gpus, (cgroup,), shared)
        if isinstance(request, protocol.Run):
            wanted = replace(wanted, origin="run", owner=caller)
        waiter = self.queue.waiter(wanted, request.wait)
        waiter.grace = self.state.config.grace_seconds if request.preempt else None
        try:
            lease = await self.queue.acquire(waiter, [caller] if caller else [])
        except BlockedError as error:
            waited = f"; waited {request.wait:g} s" if request.wait else ""
            raise RefusedError(f"{error}{waited}") from error
        if any(map(self.state.ledger.quarantines_of, lease.gpus)):
            with logging_errors():
                await self.scans.scan()  # its own processes were the holders
        is_fenced = self.state.fences(lease)
        return {
            "lease": describe_lease(lease),
            "cgroup_id": lease.cgroups[0].id,
            "variables": gpulist.variables(
                lease.gpus, self.state.config.visible_devices, is_fenced
            ),
            "not_fenced_because": None if is_fenced else _why_hands_off(self.state),
        }

    async def _release(self, request: protocol.Release, _: Caller) -> Reply:
        name = request.name
        if lease := self.state.ledger.get(name):
            return await self._tear_down(lease)
        if any(waiter.lease.name == name for waiter in self.state.ledger.waiters):
            raise RefusedError(f"job {name} has no lease yet: to stop its wait, end its command")
        raise RefusedError(f"there is no lease named {name!r}")

    async def _finish(self, request: protocol.Finish, _: Caller) -> Reply:
        lease = self.state.ledger.on_cgroup(request.cgroup_id)
        return await self._tear_down(lease) if lease else {}

    async def _tear_down(self, lease: Lease) -> Reply:
        kills = self.state.kills(lease)
        quarantines = await self.teardowns.release(lease)
        await self.own_cgroups.until_removed(lease.cgroups[0].path)
        is_spared = not kills and any(map(self.hierarchy.is_populated, lease.cgroups))
        return {
            "quarantined": [f"{each.gpu.in_full}: {each.reason}" for each in quarantines],
            "not_killed_because": _why_hands_off(self.state) if is_spared else None,
        }


@dataclass(frozen=True)
class NodeCommands:
    """Answers `quarantine`, `resume`, `reload` and `log`."""

    state: LeaseState
    quarantines: AdminQuarantines
    scans: HolderScans
    gpus: GpuWatch
    settings: Settings
    status: StatusReport
    denials: DenialLog
    usage: UsageRecords
    audit_log: AuditLog

    def routes(self) -> list[Route]:
        return [
            Route(protocol.QuarantineGpu, self._quarantine),
            Route(protocol.ResumeGpu, self._resume),
            Route(protocol.Reload, self._reload),
            Route(protocol.FlushLog, self._flush_log),
            Route(protocol.FlushUse, self._flush_use),
        ]

    async def _quarantine(self, request: protocol.QuarantineGpu, _: Caller) -> Reply:
        gpu = await self._gpu_named(request.gpu)
        earlier = self.quarantines.reason_for(gpu)
        await asyncio.shield(self.quarantines.change(gpu, printable(request.reason.strip())))
        return {
            "gpu": str(gpu),
            "earlier_reason": earlier,
            "kept_by": [str(lease) for lease in self.state.ledger.live() if lease.holds(gpu)],
            "no_effect_because": None if self.state.enforcing else _why_hands_off(self.state),
        }

    async def _resume(self, request: protocol.ResumeGpu, _: Caller) -> Reply:
        ledger = self.state.ledger
        gpu = await self._gpu_named(request.gpu, [each.gpu for each in ledger.quarantines])
        was_quarantined = bool(ledger.quarantines_of(gpu))
        await asyncio.shield(self.quarantines.change(gpu, None))
        if ledger.quarantines_of(gpu):
            await self.scans.scan()
        return {
            "gpu": str(gpu),
            "was_quarantined": was_quarantined,
            "stays_because": next((each.reason for each in ledger.quarantines_of(gpu)), None),
        }

    async def _reload(self, _: protocol.Reload, __: Caller) -> Reply:
        changes = await asyncio.shield(self.settings.reload())  # never left half done
        found = (
            f"{q.gpu.in_full} is quarantined: {q.reason}" for q in self.state.ledger.quarantines
        )
        warnings = [*self.status.setup_warnings(), *found]
        return {"file": str(self.settings.file), "changes": changes, "warnings": warnings}

    async def _flush_log(self, _: protocol.FlushLog, __: Caller) -> Reply:
        await asyncio.shield(self.denials.report(everything=True))
        await in_thread(self.audit_log.writer.flush)
        return {}

    async def _flush_use(self, _: protocol.FlushUse, caller: Caller) -> Reply:
        self.usage.record(after_seconds=1)
        return await self._flush_log(protocol.FlushLog(), caller)

    async def _gpu_named(self, text: str, absent: Sequence[Gpu] = ()) -> Gpu:
        """Finds a GPU whether or not it can be leased, even among these, which may have left."""

        def choice(gpus: list[Gpu]) -> Gpu:
            gone = [gpu for gpu in absent if not any(map(gpu.is_same, gpus))]
            return gpulist.find(text, gpus if gpulist.matches(text, gpus) else gpus + gone)

        return await self.gpus.choose(choice, lambda gpu: [gpu])


def _why_hands_off(state: LeaseState) -> str:
    if store.is_disarmed():
        return "the node is disarmed"
    modes = {"audit": "the node is in audit mode", "off": "gpufence is off on this node"}
    return modes.get(state.config.mode, "it is only watched")
