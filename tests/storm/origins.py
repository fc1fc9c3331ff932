"""The ways in which a job gets its lease, and ends.

The hooks are the real ones. The storm itself plays both schedulers, whose own daemons could neither
start this many jobs nor fail on cue. It runs as a program named condor_startd, and never cleans up
after a job.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil

from support.node import BIN, GPUFENCE, UIDS, WRAPPER

from .jobs import MINORS, Child, entering, folder
from .service import ask, insist

HOME = Path("/dev/shm/schedulers")
STARTD = HOME / "condor_startd"
HANGS, FAILS = HOME / "hangs", HOME / "fails"
SCOPE = "/system.slice/slurmstepd.scope"

_WAIT_SECONDS = 60


def _install_tool(name, script):
    faults = f"while [ -e {HANGS} ]; do sleep 0.1; done; [ -e {FAILS} ] && exit 1"
    (HOME / name).write_text(f"#!/bin/sh\n{faults}\n{script}\n")
    (HOME / name).chmod(0o755)


def _publish(name, text):
    (HOME / "new").write_text(text)
    (HOME / "new").replace(HOME / name)


def remove_cgroup(path):
    for directory, _, _ in os.walk(folder(path), topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(directory)
    return not folder(path).exists()


class Origin:
    can_ask_for_more = False  # to share, to wait, and to preempt any job

    def __str__(self):
        return type(self).__name__.lower()

    def kill_hook(self, job):
        if hook := job.hook or job.child:
            hook.kill()


class Hookless(Origin):
    """Code that skips the hook, in a cgroup whose name a lease has just had."""

    def place(self, job, slot):
        is_taken = folder(f"/jobs/slot{slot}").exists()
        job.cgroup = f"/jobs/slot{slot}{f'-{job.name}' * is_taken}"
        folder(job.cgroup).mkdir()
        job.cgroup_id = folder(job.cgroup).stat().st_ino

    async def start(self, job):
        await job.start([*entering(job.cgroup, job.user), *job.command])

    async def end(self, job):
        job.finish()


class Grant(Hookless):
    can_ask_for_more = True

    async def start(self, job):
        reply = await ask(
            "grant",
            name=job.name,
            cgroup=job.cgroup,
            gpus=",".join(map(str, job.gpus)),
            share=job.shares,
            preempt=job.preempts,
            wait=_WAIT_SECONDS * job.waits,
        )
        if reply and reply["ok"]:
            await super().start(job)
        else:
            job.refuse(reply["error"] if reply else "no daemon")

    async def end(self, job):
        if not (job.has_children or job.is_stray) and job.random.random() < 0.3:
            job.finish()
            await job.is_gone.wait()  # and the removal of its cgroup ends the lease
        else:
            await insist("release", name=job.name)


class Run(Origin):
    can_ask_for_more = True

    def place(self, job, slot):
        job.cgroup = f"/user.slice/session.scope/gpufence-{job.name}-"

    async def start(self, job):
        options = ["--name", job.name, "--user", job.user, "--gpus", ",".join(map(str, job.gpus))]
        options += ["--share"] * job.shares + ["--preempt"] * job.preempts
        options += ["--wait", str(_WAIT_SECONDS)] * job.waits
        await job.start([GPUFENCE, "run", *options, "--", *job.command])

    async def end(self, job):
        if job.random.random() < 0.3:
            job.child.kill()
        job.finish()
        await job.child.exit


class Htcondor(Origin):
    def __init__(self):
        self._ads = {}
        shutil.copy("/dev/shm/starter", HOME / "condor_starter")
        _publish("address", "<127.0.0.1:9618>\n")
        _install_tool("condor_config_val", f"echo {HOME}/address")
        _install_tool("condor_status", f"exec cat {HOME}/ads")

    def place(self, job, slot):
        """Into the last job's cgroup, orphans and all, if that could not be removed."""
        job.slot = f"slot1_{slot}"
        job.cgroup = f"/htcondor/condor_execute_{job.slot}@node"
        folder(job.cgroup).mkdir(exist_ok=True)

    async def start(self, job):
        ids = ",".join(f"CUDA{gpu}" for gpu in job.gpus)
        self._ads[job] = {"Name": f"{job.slot}@node", "JobId": job.name, "AssignedGPUs": ids}
        self._advertise(job, State="Claimed", DynamicSlot=True)
        starter = [HOME / "condor_starter", "-a", job.slot, folder(job.cgroup), str(UIDS[job.user])]
        await job.start([*starter, WRAPPER, *job.command], env={"_CONDOR_AssignedGPUs": ids})

    def kill_hook(self, job):
        with contextlib.suppress(psutil.Error):
            for wrapper in psutil.Process(job.child.pid).children() if job.child else ():
                wrapper.send_signal(signal.SIGKILL)

    def evict(self, job):
        self._advertise(job, State="Preempting", Activity="Killing")

    async def end(self, job):
        if job.is_stray or job.random.random() < 0.3:
            job.child.kill()
        else:
            job.finish()
        await job.child.exit
        del self._ads[job]
        self._advertise(job)

    def _advertise(self, job, **attributes):
        self._ads.get(job, {}).update(attributes)
        parent = {"Name": "slot1@node", "PartitionableSlot": True}
        _publish("ads", json.dumps([parent, *self._ads.values()]))


class Slurm(Origin):
    def __init__(self):
        devices = (f"Gres Name=gpu Type=(null) Count=1 File=/dev/nvidia{each}" for each in MINORS)
        _publish("devices", "\n".join(devices))
        _publish("slurm.conf", "PrologFlags=Contain\n")
        _install_tool("slurmd", f"[ $1 = -V ] && echo slurm 24.11.0 || cat {HOME}/devices")
        _install_tool("scontrol", "echo ' State=IDLE'; echo ' Gres=gpu:8'")
        _install_tool("squeue", f'for last; do :; done; cat {HOME}/"${{last#*=}}" 2>&- || :')
        shutil.copy("/bin/sh", HOME / "slurmd-wlm")
        self._environment = {"SLURMD_NODENAME": "node", "SLURM_CONF": f"{HOME}/slurm.conf"}
        self._slurmd = Child(
            [HOME / "slurmd-wlm", "-s", "--", "-N", "node"],
            stdin=subprocess.PIPE,
            env=self._environment,
        )

    def place(self, job, slot):
        job.cgroup = f"{SCOPE}/job_{job.name}"

    async def start(self, job):
        _publish(job.name, f"{job.name}|{job.name}|RUNNING|1|{job.user}|node|||||\n")
        if refusal := await self._hook("prolog", job):
            job.refuse(refusal)
            return
        task = f"{job.cgroup}/step_0/user/task_0"
        folder(task).mkdir(parents=True)
        await job.start([*entering(task, job.user), *job.command])

    def evict(self, job):
        """As after the death of its slurmstepd: nobody else will end it."""
        (HOME / job.name).unlink(missing_ok=True)

    async def end(self, job):
        if job.pid:
            self.evict(job)
        else:  # a failed Prolog requeues it
            _publish(job.name, f"{job.name}|{job.name}|PENDING|1|{job.user}||||||\n")
        if await self._hook("epilog", job):
            await self.check_health()

    async def check_health(self):
        await self._hook("healthcheck")

    async def _hook(self, name, job=None):
        """Returns why it failed."""
        environment = self._environment.copy()
        if job:
            environment["SLURM_JOB_GPUS"] = ",".join(map(str, job.gpus))
            environment.update(SLURM_JOB_ID=job.name, SLURM_JOB_UID=str(UIDS[job.user]))
        with open(os.memfd_create("complaints")) as complaints:
            hook = Child([BIN / f"gpufence-slurm-{name}"], env=environment, stderr=complaints)
            if job:
                job.hook = hook
            status = await hook.exit
            complaints.seek(0)
            said = complaints.read()
        assert "Traceback" not in said, said
        return status and (said or f"status {status}")
