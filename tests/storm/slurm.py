"""Plays slurmd and the controller, around the real hooks."""

import os
import shutil
import subprocess

from support.node import BIN

from .jobs import MINORS, Child, entering, folder
from .origins import Origin
from .tools import HOME, install_tool, publish

SCOPE = "/system.slice/slurmstepd.scope"

# A drain goes into a file that is named after the process that asked for it.
_SCONTROL = f"""
case "$*" in *State=DRAIN*) echo "$*" >>{HOME}/drains-$PPID ;; esac
[ "$1" != requeue ] || {{ echo 'Only batch jobs are accepted' >&2; exit 1; }}
[ "$4" != job ] || {{ echo "StartTime=$SLURM_TIME_FORMAT"; exec cat {HOME}/jobs/$5.gres; }}
echo ' State=IDLE'; echo ' Gres=gpu:8'
"""
_SQUEUE = f"""
case "$*" in *Account*) exit ;; esac
for last; do :; done; cat {HOME}/jobs/"${{last#*=}}" 2>&- || :
"""


class Slurm(Origin):
    daemon_makes_cgroup = True

    def __init__(self, harm):
        self._harm = harm
        devices = (f"Gres Name=gpu Type=(null) Count=1 File=/dev/nvidia{each}" for each in MINORS)
        publish("devices", "\n".join(devices))
        publish("slurm.conf", "PrologFlags=Contain\n")
        install_tool("slurmd", f"[ $1 = -V ] && echo slurm 24.11.0 || cat {HOME}/devices")
        install_tool("scontrol", _SCONTROL)
        install_tool("squeue", _SQUEUE)
        shutil.rmtree(HOME / "jobs", ignore_errors=True)
        (HOME / "jobs").mkdir()
        shutil.copy("/bin/sh", HOME / "slurmd-wlm")
        self._environment = {"SLURMD_NODENAME": "node", "SLURM_CONF": f"{HOME}/slurm.conf"}
        self._slurmd = Child(
            [HOME / "slurmd-wlm", "-s", "--", "-N", "node"],
            stdin=subprocess.PIPE,
            env=self._environment,
        )

    def place(self, job, _slot):
        job.cgroup = f"{SCOPE}/job_{job.name}"

    async def start(self, job):
        given = f"gpu:{len(job.gpus)}(IDX:{','.join(map(str, job.gpus))})"
        publish(f"jobs/{job.name}.gres", f"   Nodes=node CPU_IDs=0 Mem=1 GRES={given}\n")
        self._list(job, "RUNNING", "node")
        if refusal := await self._hook("prolog", job):
            job.refuse(refusal)
            return
        task = f"{job.cgroup}/step_0/user/task_0"
        folder(task).mkdir(parents=True)
        await job.start([*entering(task, job.uid), *job.command])

    def evict(self, job):
        """As after the death of its slurmstepd: nobody else will end it."""
        (HOME / "jobs" / job.name).unlink(missing_ok=True)

    async def end(self, job):
        if job.pid:
            self.evict(job)
        else:  # a failed Prolog requeues it
            self._list(job, "PENDING", "")
        if await self._hook("epilog", job):
            await self.check_health()

    async def check_health(self):
        await self._hook("healthcheck")

    def _list(self, job, state, nodes):
        line = f"{job.name}|{job.name}|{state}|{job.uid}|{job.user}|{nodes}|||||\n"
        publish(f"jobs/{job.name}", line)

    async def _hook(self, name, job=None):
        """Returns why it failed."""
        environment = self._environment.copy()
        if job:
            environment["SLURM_JOB_GPUS"] = ",".join(map(str, job.gpus))
            environment.update(SLURM_JOB_ID=job.name, SLURM_JOB_UID=str(job.uid))
        with open(os.memfd_create("complaints")) as complaints:
            hook = Child([BIN / f"gpufence-slurm-{name}"], env=environment, stderr=complaints)
            if job:
                job.hook = hook
            status = await hook.exit
            complaints.seek(0)
            said = complaints.read()
        assert "Traceback" not in said, said
        if (drains := HOME / f"drains-{hook.pid}").exists():
            self._harm.judge_drain(
                drains.read_text(), hook.began, job if name == "prolog" else None
            )
            drains.unlink()
        return status and (said or f"status {status}")
