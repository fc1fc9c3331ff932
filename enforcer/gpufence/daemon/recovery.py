"""Finds the leases again at start-up. A lost ledger must take no GPU from a running job."""

import logging
import time
from dataclasses import replace

from .. import store
from ..fence import MAX_LEASE_DEPTH, Fence
from ..ledger import Ledger
from ..model import Lease
from ..node.cgroups import Hierarchy
from . import users
from .hardware import hardware

log = logging.getLogger(__name__)


async def recover_ledger(hierarchy: Hierarchy, fence: Fence) -> Ledger:
    by_admins = store.load_admin_quarantines()
    ledger = await _load_or_rebuild(hierarchy, fence)
    for quarantine in by_admins:
        ledger.quarantine(quarantine)
    return ledger


async def _load_or_rebuild(hierarchy: Hierarchy, fence: Fence) -> Ledger:
    try:
        if (ledger := store.load_ledger(to_act_on=True)) is not None:
            _drop_what_the_kernel_denies(ledger, fence)
            for lease in ledger:
                ledger.put(replace(lease, began=lease.began or time.time()))
            return ledger
    except store.DamagedLedgerError as error:
        log.warning("%s; it is now %s", error, store.set_ledger_aside())

    rules = fence.rules()
    marked = rules.leased | rules.watched
    if not marked:
        return Ledger()
    gpus = await hardware.gpus()
    if {key[1:] for key in rules.grants} - {device for gpu in gpus for device in gpu.devices}:
        gpus = await hardware.surveyed_gpus()
    leases = []
    for cgroup in hierarchy.descendants("/", MAX_LEASE_DEPTH):
        if cgroup.id in marked:
            uid = hierarchy.owner(cgroup.path)
            lease = Lease(
                name=f"recovered-{cgroup.id}",
                origin="recovered",
                uid=uid,
                user=await users.user_name(uid),
                gpus=rules.granted_to(cgroup.id, gpus),
                cgroups=(cgroup,),
                enforced=cgroup.id in rules.leased,
                began=time.time(),
            )
            log.warning("rebuilt %s on %s from the kernel's maps", lease, cgroup.path)
            leases.append(lease)
    return Ledger(leases)


def _drop_what_the_kernel_denies(ledger: Ledger, fence: Fence) -> None:
    """The maps are the truth about access.

    Such a lease was revoked while the file could not be saved, or saved just before a crash and
    never granted. We cannot tell which, so nothing is killed.
    """
    if not fence.has_grants_in_force:
        return
    granted = {cgroup_id for cgroup_id, _, _ in fence.rules().grants}
    for lease in ledger.live():
        if lease.devices and granted.isdisjoint(cgroup.id for cgroup in lease.cgroups):
            log.warning("dropping the lease of %s, which has no grant in the kernel", lease)
            ledger.forget(lease.name)
