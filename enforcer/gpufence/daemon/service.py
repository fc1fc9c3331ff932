"""What each request does, and who may make it."""

import asyncio
import logging
import secrets
import weakref

from .. import gpulist, protocol, store
from ..config import Config
from ..errors import GpufenceError, RefusedError
from ..fence import MAX_LEASE_DEPTH, Fence
from ..model import Cgroup, Gpu, Lease, ProcessId
from ..node import processes
from ..node.cgroups import Hierarchy
from ..node.members import find_daemon, members
from ..protocol import Reply
from ..schedulers import Job, Scheduler
from . import lookups
from .exemptions import ExemptUsers, doubts
from .keeper import RUN_CGROUP_PREFIX, Keeper
from .server import Peer

log = logging.getLogger(__name__)


class Service:
    def __init__(
        self,
        config: Config,
        hierarchy: Hierarchy,
        fence: Fence,
        keeper: Keeper,
        htcondor: Scheduler,
        exempt_users: ExemptUsers,
    ) -> None:
        self._config = config
        self._hierarchy = hierarchy
        self._fence = fence
        self._keeper = keeper
        self._ledger = keeper.ledger
        self._htcondor = htcondor
        self._exempt_users = exempt_users
        self._job_locks: weakref.WeakValueDictionary[ProcessId, asyncio.Lock]
        self._job_locks = weakref.WeakValueDictionary()

    async def handle(self, request: protocol.Request, peer: Peer) -> Reply:
        match request:
            case protocol.Status():
                return await self._status(peer)
            case protocol.FenceHtcondorJob():
                return await self._fence_job(self._htcondor, peer.require_process())
            case _ if peer.uid != 0:
                raise RefusedError("only root may grant or release GPUs")
            case protocol.Grant():
                return await self._grant(request, peer)
            case protocol.Run():
                return await self._run(request, peer.require_process())
            case protocol.Release():
                lease = self._ledger.get(request.name)
                if lease is None:
                    raise RefusedError(f"there is no lease named {request.name!r}")
                return await self._release(lease)
            case protocol.Finish():
                lease = self._ledger.on_cgroup(request.cgroup_id)
                return await self._release(lease) if lease else {}

    def warnings(self) -> list[str]:
        if store.is_disarmed():
            return ["disarmed: nothing is fenced until the daemon is restarted"]
        found = self._fence.warnings + doubts(self._config, self._exempt_users, self._hierarchy)
        if self._config.mode == "audit":
            found.insert(
                0, "audit mode: nothing is fenced, but for jobs that began under enforcement"
            )
        return found

    async def _status(self, peer: Peer) -> Reply:
        gpus = await lookups.gpus()
        shown = [lease for lease in self._ledger if peer.uid in (0, lease.uid)]
        return {
            "mode": self._config.mode,
            "armed": self._fence.armed,
            "warnings": self.warnings(),
            "gpus": [self._describe_gpu(gpu, shown) for gpu in gpus],
            "leases": [_describe_lease(lease) for lease in shown],
        }

    def _describe_gpu(self, gpu: Gpu, shown: list[Lease]) -> Reply:
        return {
            "uuid": gpu.uuid,
            "index": gpu.index,
            "device": gpu.device,
            "pci_address": gpu.address,
            "state": self._ledger.state_of(gpu).value,
            "leases": [lease.name for lease in shown if lease.holds(gpu)],
            "problem": gpu.problem,
        }

    async def _grant(self, request: protocol.Grant, peer: Peer) -> Reply:
        gpus = gpulist.resolve_list(request.gpus, await lookups.gpus())
        cgroup = self._hierarchy.look_up(request.cgroup)
        self._check_leasable(cgroup)
        uid = self._hierarchy.owner(cgroup.path)
        wanted = await _lease_for(request, "grant", uid, gpus, cgroup, owner=None)
        return self._granted(await self._keeper.acquire(wanted, request.wait, peer.is_alive))

    async def _run(self, request: protocol.Run, caller: ProcessId) -> Reply:
        gpus = gpulist.resolve_list(request.gpus, await lookups.gpus())
        # Below the caller's own cgroup, so that its limits and device rules still apply.
        parent = processes.cgroup_path(caller).rstrip("/")
        cgroup = self._hierarchy.create(
            f"{parent}/{RUN_CGROUP_PREFIX}{request.name}-{secrets.token_hex(3)}"
        )
        try:
            self._check_leasable(cgroup)
            wanted = await _lease_for(request, "run", request.uid, gpus, cgroup, caller)
            lease = await self._keeper.acquire(
                wanted, request.wait, lambda: processes.is_alive(caller)
            )
        except BaseException:
            self._hierarchy.remove(cgroup)
            raise
        return self._granted(lease)

    async def _release(self, lease: Lease) -> Reply:
        kills = self._keeper.kills(lease)
        stuck = await self._keeper.release(lease)
        is_spared = not kills and any(map(self._hierarchy.is_populated, lease.cgroups))
        return {
            "quarantined": [str(gpu) for gpu in stuck.gpus] if stuck else [],
            "reason": stuck.reason if stuck else None,
            "not_killed_because": self._why_hands_off() if is_spared else None,
        }

    async def _fence_job(self, scheduler: Scheduler, caller: ProcessId) -> Reply:
        job = scheduler.job_of(caller)
        # However often a job asks, it has one scheduler query under way, and gets one lease.
        async with self._job_locks.setdefault(job.owner, asyncio.Lock()):
            try:
                return self._granted(await self._lease_job(scheduler, job, caller))
            except GpufenceError as error:
                log.warning("cannot fence the job in %s: %s", job.slot, error)
                raise

    async def _lease_job(self, scheduler: Scheduler, job: Job, caller: ProcessId) -> Lease:
        self._check_leasable(job.cgroup)
        if lease := self._ledger.owned_by(job.owner):
            return self._keeper.extend(lease, job.cgroup)
        uid = processes.credentials(caller).uids[0]
        assignment = await scheduler.assignment(job, await lookups.gpus())
        wanted = Lease(
            name=assignment.job_id,
            origin=scheduler.name,
            uid=uid,
            user=await lookups.user_name(uid),
            gpus=assignment.gpus,
            cgroups=(job.cgroup,),
            shared=assignment.shared,
            owner=job.owner,
            slot=job.slot,
        )
        # The scheduler hands out a GPU before its last job is gone. Job ids repeat between
        # schedds, and between the nodes of a parallel job.
        return await self._keeper.acquire(
            wanted,
            wait=self._config.grace_seconds + self._config.kill_seconds,
            is_wanted=lambda: processes.is_alive(caller) and processes.is_alive(job.owner),
            alias=f"{wanted.name}@{job.slot}",
        )

    def _check_leasable(self, cgroup: Cgroup) -> None:
        """Whatever is in a leased cgroup is killed when the lease ends."""
        if cgroup.path == "/":
            problem = "it is the root, and holds the daemons"
        elif cgroup.path.count("/") > MAX_LEASE_DEPTH:
            problem = f"it lies more than {MAX_LEASE_DEPTH} levels deep"
        elif self._hierarchy.read(cgroup, "cgroup.type").strip() == "threaded":
            problem = "it is threaded, so it holds only parts of processes"
        elif daemon := find_daemon(members(self._hierarchy, cgroup)):
            problem = f"it holds a daemon, {daemon}"
        else:
            return
        raise RefusedError(f"cannot lease cgroup {cgroup.path}: {problem}")

    def _granted(self, lease: Lease) -> Reply:
        if lease.enforced and not store.is_disarmed():
            why_not = None
            devices = gpulist.visible_devices(lease.gpus, self._config.visible_devices)
        else:
            why_not = self._why_hands_off()
            devices = gpulist.unfenced_devices(lease.gpus)
        return {
            "lease": _describe_lease(lease),
            "cgroup_id": lease.cgroups[0].id,
            "kill_seconds": self._config.kill_seconds,
            "visible_devices": devices,
            "not_fenced_because": why_not,
        }

    def _why_hands_off(self) -> str:
        if store.is_disarmed():
            return "the node is disarmed"
        return "the node is in audit mode" if self._config.mode == "audit" else "it is only watched"


async def _lease_for(
    request: protocol.LeaseRequest,
    origin: str,
    uid: int,
    gpus: tuple[Gpu, ...],
    cgroup: Cgroup,
    owner: ProcessId | None,
) -> Lease:
    shared = tuple(gpu.address for gpu in gpus) if request.share else ()
    user = await lookups.user_name(uid)
    return Lease(request.name, origin, uid, user, gpus, (cgroup,), shared, owner=owner)


def _describe_lease(lease: Lease) -> Reply:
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
        "reason": lease.reason,
    }
