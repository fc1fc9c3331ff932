"""HTCondor 25 with its own isolation on."""

from support.docker import IN_DOCKER, ON_HTCONDOR, Docker
from support.guest import eventually
from support.node import UUIDS
from support.pool import DISCOVERY, POOL, ROOT, Pool

from .site import OFFERED, Site

_SETTINGS = f"""
    STARTER_HIDE_GPU_DEVICES = true
    {DISCOVERY.replace(":2,4", f":2,{len(OFFERED)}")} -properties -extra
    POLLING_INTERVAL = 1

    ALLOW_PSLOT_PREEMPTION = true
    RANK = TARGET.Importance ?: 0

    SLOT_TYPE_1_START = TARGET.BackfillJob =!= true
    NUM_SLOTS_TYPE_2 = 1
    SLOT_TYPE_2 = 100%
    SLOT_TYPE_2_PARTITIONABLE = true
    SLOT_TYPE_2_BACKFILL = true
    SLOT_TYPE_2_START = TARGET.BackfillJob
    SLOT_TYPE_2_PREEMPT = size(ResourceConflict ?: "") > 0
    MachineMaxVacateTime = 10 * $(MINUTE)
"""
# Not a bare list of ids: without the GPU's properties, HTCondor would hide it from both jobs.
_TWO_NAMES = f"""#!/bin/sh
discover() {{ {ROOT}/usr/libexec/condor/condor_gpu_discovery -simulate:2,1 -properties "$@"; }}
(discover; discover -by-index) | grep -v ^DetectedGPUs
echo 'DetectedGPUs="{UUIDS[0][:12]}, CUDA0"'
"""
_ROLES = {
    None: "",
    "urgent": "+Importance = 1",
    "scavenger": "+BackfillJob = true",
    "docker": IN_DOCKER,
}


class HTCondor(Site):
    name = "HTCondor"
    runs_docker_jobs = True

    def __init__(self, fenced, faulty):
        more = f"MACHINE_RESOURCE_INVENTORY_GPUs = {POOL}/two-names" if faulty else ON_HTCONDOR
        self.node = self.pool = Pool("25", _SETTINGS + more)
        self._faulty = faulty
        super().__init__(self.pool, fenced)

    def start(self):
        self.pool.write(f"{POOL}/two-names", _TWO_NAMES, 0o755)
        self.docker = None if self._faulty else Docker(self.pool)
        if self.fenced:
            self.pool.start_fenced()
        else:
            self.pool.start_condor()
        self.version = self.pool.tool("condor_version").split()[1]

    def submit(self, script, user, gpus, role=None, stdin=None):
        as_input = f"input = {stdin}\nskip_filechecks = true" if stdin else ""
        return self.pool.submit(script, user, gpus, f"{_ROLES[role]}\n{as_input}")

    def output(self, job):
        return job.file("out")

    def minors(self, job):
        return job.minors

    def was_denied_input(self, job):
        return "Job was held" in (log := job.file("log")) and "Operation not permitted" in log

    def never_again(self, job):
        job.never_again()

    def cancel(self, job):
        self.pool.tool("condor_rm", job.id)

    def crash_supervisor(self, job):
        self.pool.output("kill", "-KILL", self.docker.starter_of(job) or job.starter)

    def await_preempted(self, job):
        job.await_text("log", "Job was evicted")

    def occupancy(self):
        # Not from the collector, which lags.
        startd = self.pool.read(f"{POOL}/log/.startd_address").split()[0]
        slots = self.pool.tool("condor_status", "-direct", startd, "-af", "DynamicSlot")
        return slots.split().count("true")

    def withholds_gpus(self):
        return self.pool.ad("GpufenceOfflineGPUs") not in ("", "undefined")

    def clear(self):
        self.pool.drain()
        eventually(lambda: not self.occupancy(), "the last slot to go")
        eventually(lambda: not self.withholds_gpus(), "every GPU to be offered")
