"""What each request does, and who may make it."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import replace

from .. import gpulist, protocol, store, trail
from ..errors import GpufenceError, RefusedError, describe, printable
from ..model import Cgroup, Gpu, Lease, ProcessId, Quarantine
from ..node import processes
from ..node.cgroups import Hierarchy
from ..protocol import Reply
from . import users
from .chronicle import chronicle
from .denials import DenialLog
from .events import logging_errors
from .handover import BlockedError, Handovers
from .hardware import hardware
from .htcondor_jobs import HtcondorJobs
from .htcondor_liaison import Liaison
from .inspector import Inspector
from .keeper import Keeper
from .own_cgroups import OwnCgroups
from .peer import Peer
from .settings import Settings
from .slurm_jobs import SlurmJobs
from .status import StatusReport, describe_lease
from .teardown import Teardowns


class Service:
    def __init__(
        self,
        hierarchy: Hierarchy,
        keeper: Keeper,
        handovers: Handovers,
        teardowns: Teardowns,
        inspector: Inspector,
        own_cgroups: OwnCgroups,
        htcondor_jobs: HtcondorJobs,
        slurm_jobs: SlurmJobs,
        liaison: Liaison,
        status: StatusReport,
        settings: Settings,
        denials: DenialLog,
    ) -> None:
        self._hierarchy = hierarchy
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._handovers = handovers
        self._teardowns = teardowns
        self._inspector = inspector
        self._htcondor_jobs = htcondor_jobs
        self._slurm_jobs = slurm_jobs
        self._liaison = liaison
        self._status = status
        self._settings = settings
        self._denials = denials
        self._own_cgroups = own_cgroups

    async def handle(self, request: protocol.Request, peer: Peer) -> Reply:
        match request:
            case protocol.Status():
                return await self._status.for_user(peer.uid)
            case protocol.OwnGrants():
                return self._status.grants_of(
                    peer.uid, processes.cgroup_path(peer.require_process())
                )
            case protocol.FenceHtcondorJob():
                return self._granted(await self._htcondor_jobs.fence(peer.require_process()))
            case protocol.WatchHtcondorAd():
                return await self._liaison.serve(peer)
            case _ if peer.uid != 0:
                raise RefusedError("only root may grant, release or quarantine GPUs, or reload")
            case protocol.SlurmProlog():
                await self._slurm_jobs.begin(request, peer.require_process())
                return {}
            case protocol.SlurmEpilog():
                return {"problem": await self._slurm_jobs.end(request, peer.require_process())}
            case protocol.SlurmHealth():
                return {"problem": await self._slurm_jobs.check(request, peer.require_process())}
            case protocol.Grant() | protocol.Run():
                return await self._lease(request, peer)
            case protocol.Release():
                return await self._release(self._lease_named(request.name))
            case protocol.Finish():
                lease = self._ledger.on_cgroup(request.cgroup_id)
                return await self._release(lease) if lease else {}
            case protocol.QuarantineGpu():
                return await self._quarantine(request)
            case protocol.ResumeGpu():
                return await self._resume(request)
            case protocol.Reload():
                changes = await asyncio.shield(self._settings.reload())  # never left half done
                found = (f"{q.gpu} is quarantined: {q.reason}" for q in self._ledger.quarantines)
                warnings = [*self._status.warnings(), *found]
                return {"file": str(self._settings.file), "changes": changes, "warnings": warnings}
            case protocol.FlushLog():
                await asyncio.shield(self._denials.report(everything=True))
                return {}

    async def _lease(self, request: protocol.Grant | protocol.Run, peer: Peer) -> Reply:
        gpus: tuple[Gpu, ...] = ()
        uid = None
        try:
            gpus = await _named(request.gpus)
            if isinstance(request, protocol.Grant):
                cgroup = self._hierarchy.look_up(request.cgroup)
                uid = self._hierarchy.owner(cgroup.path)
                return await self._acquire(request, uid, gpus, cgroup, peer.process())
            caller, uid = peer.require_process(), request.uid
            # Below the caller's own cgroup, so that its limits and device rules still apply.
            parent = processes.cgroup_path(caller).rstrip("/")
            path = f"{parent}/gpufence-{request.name}-{secrets.token_hex(3)}"
            with self._own_cgroups.making(path):
                return await self._acquire(request, uid, gpus, self._hierarchy.create(path), caller)
        except (GpufenceError, OSError) as error:
            user = None if uid is None else await users.user_name(uid)
            about = {"job": request.name, "user": user, "uid": uid, "gpus": trail.of_gpus(gpus)}
            chronicle.refused(describe(error), about, really=True)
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
        user = await users.user_name(uid)
        wanted = Lease(request.name, "grant", uid, user, gpus, (cgroup,), shared)
        if isinstance(request, protocol.Run):
            wanted = replace(wanted, origin="run", owner=caller)
        waiter = self._handovers.waiter(wanted, request.wait)
        waiter.grace = self._keeper.config.grace_seconds if request.preempt else None
        try:
            lease = await self._handovers.acquire(waiter, [caller] if caller else [])
        except BlockedError as error:
            waited = f"; waited {request.wait:g} s" if request.wait else ""
            raise RefusedError(f"{error}{waited}") from error
        if any(map(self._ledger.quarantines_of, lease.gpus)):
            with logging_errors():
                await self._inspector.inspect()  # its own processes were the holders
        return self._granted(lease)

    def _lease_named(self, name: str) -> Lease:
        if lease := self._ledger.get(name):
            return lease
        if any(waiter.lease.name == name for waiter in self._ledger.waiters):
            raise RefusedError(f"job {name} has no lease yet: to stop its wait, end its command")
        raise RefusedError(f"there is no lease named {name!r}")

    async def _release(self, lease: Lease) -> Reply:
        kills = self._keeper.kills(lease)
        quarantines = await self._teardowns.release(lease)
        self._own_cgroups.remove_spent()
        is_spared = not kills and any(map(self._hierarchy.is_populated, lease.cgroups))
        return {
            "quarantined": [f"{each.gpu}: {each.reason}" for each in quarantines],
            "not_killed_because": self._why_hands_off() if is_spared else None,
        }

    async def _quarantine(self, request: protocol.QuarantineGpu) -> Reply:
        gpu = await _one_named(request.gpu)
        quarantine = Quarantine(gpu, printable(request.reason.strip()), by_admin=True)
        earlier = [q.reason for q in self._ledger.quarantines if q.by_admin and q.gpu.is_same(gpu)]
        store.save_admin_quarantines([*self._admin_quarantines_but(gpu), quarantine])
        self._ledger.quarantine(quarantine)
        self._keeper.reconcile()
        return {
            "gpu": str(gpu),
            "earlier_reason": earlier[0] if earlier else None,
            "kept_by": [str(lease) for lease in self._ledger.live() if lease.holds(gpu)],
            "no_effect_because": None if self._keeper.enforcing else self._why_hands_off(),
        }

    async def _resume(self, request: protocol.ResumeGpu) -> Reply:
        gpu = await _one_named(request.gpu, [each.gpu for each in self._ledger.quarantines])
        was_quarantined = bool(self._ledger.quarantines_of(gpu))
        store.save_admin_quarantines(self._admin_quarantines_but(gpu))
        self._ledger.lift(gpu, by_admin=True)
        self._keeper.reconcile()
        if self._ledger.quarantines_of(gpu):
            await self._inspector.inspect()
        reasons = (each.reason for each in self._ledger.quarantines_of(gpu))
        return {
            "gpu": str(gpu),
            "was_quarantined": was_quarantined,
            "stays_because": next(reasons, None),
        }

    def _admin_quarantines_but(self, gpu: Gpu) -> list[Quarantine]:
        return [
            each for each in self._ledger.quarantines if each.by_admin and not each.gpu.is_same(gpu)
        ]

    def _granted(self, lease: Lease) -> Reply:
        is_fenced = lease.enforced and not store.is_disarmed()
        variables = gpulist.variables(lease.gpus, self._keeper.config.visible_devices, is_fenced)
        return {
            "lease": describe_lease(lease),
            "cgroup_id": lease.cgroups[0].id,
            "variables": variables,
            "not_fenced_because": None if is_fenced else self._why_hands_off(),
        }

    def _why_hands_off(self) -> str:
        if store.is_disarmed():
            return "the node is disarmed"
        return (
            "the node is in audit mode"
            if self._keeper.config.mode == "audit"
            else "it is only watched"
        )


async def _named(text: str) -> tuple[Gpu, ...]:
    return await hardware.choose(lambda gpus: gpulist.resolve_list(text, gpus), lambda own: own)


async def _one_named(text: str, absent: Sequence[Gpu] = ()) -> Gpu:
    """Whether or not it can be leased."""

    def choice(gpus: list[Gpu]) -> Gpu:
        gone = [gpu for gpu in absent if not any(map(gpu.is_same, gpus))]
        return gpulist.find(text, gpus if gpulist.matches(text, gpus) else gpus + gone)

    return await hardware.choose(choice, lambda gpu: [gpu])
