"""Finds the leases again at start-up. A lost ledger must take no GPU from a running job."""

import logging

from .. import store
from ..fence import MAX_LEASE_DEPTH, Fence
from ..ledger import Ledger
from ..model import Lease
from ..node.cgroups import Hierarchy
from . import lookups

log = logging.getLogger(__name__)


async def load_or_rebuild_ledger(hierarchy: Hierarchy, fence: Fence) -> Ledger:
    try:
        if (ledger := store.load_ledger()) is not None:
            return ledger
    except store.DamagedLedgerError as error:
        log.warning("%s; it is now %s", error, store.set_ledger_aside())

    rules = fence.rules()
    marked = rules.leased | rules.watched
    if not marked:
        return Ledger()
    gpus = await lookups.gpus()
    leases = []
    for cgroup in hierarchy.descendants("/", MAX_LEASE_DEPTH):
        if cgroup.id in marked:
            uid = hierarchy.owner(cgroup.path)
            lease = Lease(
                name=f"recovered-{cgroup.id}",
                origin="recovered",
                uid=uid,
                user=await lookups.user_name(uid),
                gpus=tuple(
                    gpu for gpu in gpus if (cgroup.id, gpu.major, gpu.minor) in rules.grants
                ),
                cgroups=(cgroup,),
                enforced=cgroup.id in rules.leased,
            )
            log.warning("rebuilt %s on %s from the kernel's maps", lease, cgroup.path)
            leases.append(lease)
    return Ledger(leases)
