"""A whole scheduler. Its queue is a folder: /run/toy/JOB lists the GPUs of the job in /toy/JOB."""

from dataclasses import dataclass
from pathlib import Path

from gpufence import gpulist
from gpufence.findings import Finding
from gpufence.model import Lease
from gpufence.protocol import Request
from gpufence.schedulers import api
from gpufence.schedulers.integration import Integration

QUEUE = Path("/run/toy")
CONFIGURATION = Path("/etc/toy.conf")
LINE = "hook = gpufence\n"


def assignment(job_id, gpus, **more):
    return api.Assignment(job_id, gpulist.resolve_list((QUEUE / job_id).read_text(), gpus), **more)


class ToyJobs(api.Jobs):
    name = "toy"

    def __init__(self, hierarchy):
        self.hierarchy = hierarchy

    def running(self):
        cgroups = self.hierarchy.descendants("/toy", 1)
        return [api.Job(None, "node", each, Path(each.path).name) for each in cgroups]

    async def states(self, leases, gpus):
        return {
            lease.identity: api.JobState(api.Verdict.RUNS, assignment(lease.job_id, gpus))
            if (QUEUE / lease.job_id).exists()
            else api.JobState(api.Verdict.HAS_ENDED)
            for lease in leases
        }


@dataclass(frozen=True)
class Begin(Request):
    op = "toy-begin"
    job_id: str


class ToyHooks(api.Hooks):
    def __init__(self, jobs, daemon):
        self._daemon = daemon

    def routes(self):
        return [api.Route(Begin, self._begin)]

    async def _begin(self, request, caller):
        daemon, job_id = self._daemon, request.job_id
        gpus = assignment(job_id, await daemon.inventory.gpus()).gpus
        cgroup = daemon.hierarchy.look_up(f"/toy/{job_id}")
        wanted = Lease(job_id, "toy", 0, "root", gpus, (cgroup,), slot="node", job_id=job_id)
        return {"lease": (await daemon.leases.acquire(wanted, [])).name}


class ToyAdmin(api.Admin):
    name = "toy"
    title = "Toy"

    async def read_records(self, hierarchy, gpus):
        jobs = (job for job in ToyJobs(hierarchy).running() if (QUEUE / job.id).exists())
        return api.Records([assignment(job.id, gpus, cgroups=(job.cgroup,)) for job in jobs])

    def check(self, site):
        site.seen["Toy"] = "running"
        if self.update_lines(None, writes=False).changed:
            yield Finding("no-hook", "Toy does not call gpufence", "gpufence integrate toy --write")

    def lines(self):
        return Integration(LINE, [], CONFIGURATION)

    def update_lines(self, file, writes):
        found = self.lines()
        found.changed = [] if CONFIGURATION.exists() else [CONFIGURATION]
        if writes:
            CONFIGURATION.write_text(LINE)
        return found


make_jobs, make_hooks, make_admin = ToyJobs, ToyHooks, ToyAdmin
