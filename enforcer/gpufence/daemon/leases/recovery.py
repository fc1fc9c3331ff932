"""Finds the leases again at start-up. A lost ledger must take no GPU from a running job."""

import logging
import time

from ... import store
from ...fence import MAX_LEASE_DEPTH, Fence
from ...ledger import Ledger
from ...model import Lease, State
from ...node.cgroups import Hierarchy
from ..watch.gpus import GpuWatch
from ..watch.users import Users

log = logging.getLogger(__name__)


async def recover_ledger(
    hierarchy: Hierarchy, fence: Fence, inventory: GpuWatch, users: Users
) -> Ledger:
    by_admins = store.load_admin_quarantines()
    try:
        if (stored := store.load_ledger(to_act_on=True)) is not None:
            return Ledger(_that_the_kernel_grants(stored, fence), (*stored.quarantines, *by_admins))
    except store.DamagedLedgerError as error:
        log.warning("%s; it is now %s", error, store.set_ledger_aside())
    return Ledger(await _rebuild(hierarchy, fence, inventory, users), by_admins)


async def _rebuild(
    hierarchy: Hierarchy, fence: Fence, inventory: GpuWatch, users: Users
) -> list[Lease]:
    rules = fence.rules()
    marked = rules.leased | rules.watched
    if not marked:
        return []
    gpus = await inventory.gpus()
    if {key[1:] for key in rules.grants} - {device for gpu in gpus for device in gpu.devices}:
        gpus = await inventory.surveyed_gpus()
    leases = []
    for cgroup in hierarchy.descendants("/", MAX_LEASE_DEPTH):
        if cgroup.id in marked:
            uid = hierarchy.owner(cgroup.path)
            lease = Lease(
                name=f"recovered-{cgroup.id}",
                origin="recovered",
                uid=uid,
                user=await users.name(uid),
                gpus=rules.granted_to(cgroup.id, gpus),
                cgroups=(cgroup,),
                enforced=cgroup.id in rules.leased,
                began=time.time(),
            )
            log.warning("rebuilt %s on %s from the kernel's maps", lease, cgroup.path)
            leases.append(lease)
    return leases


def _that_the_kernel_grants(stored: Ledger, fence: Fence) -> list[Lease]:
    """Drops each live lease that has no grant, since the maps are the truth about access.

    Such a lease was revoked while the file could not be saved, or saved just before a crash and
    never granted. We cannot tell which, so nothing is killed.
    """
    if not fence.has_grants_in_force:
        return list(stored)
    granted, kept = {cgroup_id for cgroup_id, _, _ in fence.rules().grants}, []
    for lease in stored:
        needs_grant = lease.state is State.LEASED and lease.devices
        if needs_grant and granted.isdisjoint(cgroup.id for cgroup in lease.cgroups):
            log.warning("dropping the lease of %s, which has no grant in the kernel", lease)
        else:
            kept.append(lease)
    return kept
