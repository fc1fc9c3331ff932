"""Slurm 26 with its own isolation on."""

import functools
import re

from support.cluster import ETC, SHARED, Cluster
from support.docker import Docker
from support.guest import eventually

from .site import OFFERED, Site

_SETTINGS = """
PrologFlags=Contain
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=spare Nodes=ALL PriorityTier=0 GraceTime=3
# Be quick: the default is a minute.
UnkillableStepTimeout=15
"""
_PARTITIONS = {None: "low", "urgent": "high", "scavenger": "spare"}


def _gres(minors):
    return "".join(f"Name=gpu File=/dev/nvidia{minor}\n" for minor in minors)


class Slurm(Site):
    name = "Slurm"

    def __init__(self, fenced, faulty):
        self.cluster = Cluster("26", emulated=False, n1=4)
        [self.node] = self.cluster.hosts
        self._faulty = faulty
        super().__init__(self.cluster, fenced)

    def start(self):
        if self.fenced:
            self.node.start_daemon()
        gres, offer = _gres(OFFERED), f"gpu:{len(OFFERED)}"
        self.cluster.set_up(_SETTINGS, gres, offer, "ConstrainDevices=yes", self.fenced).launch()
        self.version = self.cluster.output("sinfo", "--version").split()[1]

    @functools.cached_property
    def docker(self):
        return Docker(self.node, is_installed=True)

    def submit(self, script, user, gpus, role=None, stdin=None):
        options = [f"--partition={_PARTITIONS[role]}"]
        options += [f"--gres=gpu:{gpus}"] if gpus else []
        options += [f"--input={stdin}"] if stdin else []
        return self.cluster.submit(f"echo assigned=$SLURM_JOB_GPUS\n{script}", *options, user=user)

    def output(self, job):
        return job.output

    def minors(self, job):
        positions = re.search(r"^assigned=(.*)$", job.output, re.M)[1].split(",")
        return {OFFERED[int(each)] for each in positions}

    def was_denied_input(self, job):
        log = self.cluster.read(f"{SHARED}/log/{self.node.name}")
        return re.search(rf"\[{job.id}\.batch\].* stdin .*Operation not permitted", log)

    def cancel(self, job):
        self.cluster.output("scancel", job.id)

    def crash_supervisor(self, job):
        self.node.kill_slurmstepds(job)
        self.cancel(job)  # or Slurm would count it as running until its time limit

    def await_preempted(self, job):
        job.await_state("PREEMPTED")

    def occupancy(self):
        return len(self.cluster.output("squeue", "-h", "-t", "RUNNING,COMPLETING").splitlines())

    def lose_track(self):
        """Slurm books GPUs by position, so the next free one is then the GPU that is in use."""
        first, second, *others = OFFERED
        self._list([second, first, *others])

    def withholds_gpus(self):
        return self.node.drain_reason is not None

    def readmit(self, job):
        def has_started():
            self.cluster.run("scontrol", "update", f"NodeName={self.node.name}", "State=RESUME")
            self.cluster.run("scontrol", "release", job.id)
            return job.output

        if self._faulty:
            self._list(OFFERED)
        eventually(lambda: not self.fenced or set(self.node.states()) == {"free"}, "free GPUs")
        eventually(has_started, f"job {job.id} to start")

    def clear(self):
        self.cluster.cancel_all()
        self.cluster.await_idle()

    def _list(self, minors):
        self.cluster.write(f"{ETC}/gres.conf", _gres(minors))
        self.cluster.reconfigure()
