"""What the startd says of the jobs that run here."""

import contextlib
from collections.abc import Sequence

from ..errors import RefusedError
from ..model import Cgroup, Gpu, Lease, ProcessId
from ..node import processes
from ..schedulers import Verdict
from ..schedulers.htcondor import Htcondor, starters
from .jobs import Claim


async def read_claims(htcondor: Htcondor, gpus: Sequence[Gpu]) -> list[Claim]:
    found: dict[Lease, list[ProcessId]] = {}
    for starter, children in starters.running_starters().items():
        with contextlib.suppress(RefusedError, ProcessLookupError):
            if children and htcondor.startd_of(starter):
                slot = starters.slot_name(processes.command_line(starter))
                uid = processes.credentials(children[0]).uids[0]
                homes = {child: _cgroup_of(htcondor, child) for child in children}
                cgroups = tuple(dict.fromkeys(filter(None, homes.values())))
                job = Lease(slot, htcondor.name, uid, "", (), cgroups, owner=starter, slot=slot)
                found[job] = [child for child, cgroup in homes.items() if not cgroup]
    standings = await htcondor.standings(list(found), gpus)
    claims = []
    for job, strays in found.items():
        standing = standings.get(job.identity)
        given = standing and standing.assignment
        claim = Claim(
            "HTCondor",
            given.job_id if given else job.name,
            processes.user_name(job.uid),
            job.cgroups,
            given.gpus if given else None,
            given.shared if given else (),
            is_leaving=standing is None or standing.verdict not in (Verdict.RUNS, Verdict.YIELDS),
            owner=job.owner,
            strays=tuple(strays),
        )
        claims.append(claim)
    return claims


def _cgroup_of(htcondor: Htcondor, process: ProcessId) -> Cgroup | None:
    with contextlib.suppress(RefusedError, OSError):
        return htcondor.job_of(process).cgroup
    return None
