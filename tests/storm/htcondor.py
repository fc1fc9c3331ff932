"""Plays HTCondor and Docker's engine, around the real wrappers.

The storm runs as a program named condor_startd, and never cleans up after a job.
"""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket

import psutil

from support.node import DOCKER_WRAPPER, UIDS, WRAPPER

from .books import until
from .jobs import GPUS, Child, entering, folder
from .origins import Origin, container_id
from .tools import HOME, install_tool, publish

BASE = "/htcondor"

_STARTER = HOME / "condor_starter"
_OUR_LINES = f"USER_JOB_WRAPPER = {WRAPPER}\n"
_CONFIG_VAL = f"""
case "$*" in
*STARTD_ADDRESS_FILE) echo {HOME}/address ;;
-config) printf '\\t%s\\n' {HOME}/condor_config ;;
*-dump*) exec cat {HOME}/condor_config ;;
*DOCKER) echo {HOME}/docker ;;
*) echo Not defined >&2; exit 1 ;;
esac
"""
_DOCKER = """[ "$1" = info ] && echo 'Cgroup Driver: cgroupfs' || printf '%s\\n' "$@" """


class Startd:
    """The slots' ads, and the configuration."""

    def __init__(self):
        self._ads = {}
        shutil.copy("/dev/shm/starter", _STARTER)
        publish("address", "<127.0.0.1:9618>\n")
        install_tool("condor_config_val", _CONFIG_VAL)
        install_tool("condor_status", f"exec cat {HOME}/ads")
        install_tool("docker", _DOCKER, can_fail=False)
        self.configure(has_our_lines=True)
        self._publish()

    def configure(self, has_our_lines):
        publish("condor_config", _OUR_LINES * has_our_lines)

    def claim(self, job):
        """Returns the ids of its GPUs. Without the wrapper, only UUIDs are right in a fence."""
        by_uuid = job.misses_hook or job.random.random() < 0.5
        ids = ",".join(GPUS[gpu].uuid[:12] if by_uuid else f"CUDA{gpu}" for gpu in job.gpus)
        self._ads[job] = {"Name": f"{job.slot}@node", "JobId": job.name, "AssignedGPUs": ids}
        self.update(job, State="Claimed", Activity="Busy", DynamicSlot=True)
        return ids

    def update(self, job, **attributes):
        self._ads.get(job, {}).update(attributes)
        self._publish()

    def release(self, job):
        del self._ads[job]
        self._publish()

    def _publish(self):
        parent = {"Name": "slot1@node", "PartitionableSlot": True}
        publish("ads", json.dumps([parent, *self._ads.values()]))


class Htcondor(Origin):
    def __init__(self, startd):
        self._startd = startd

    def place(self, job, slot):
        """Into the last job's cgroup, orphans and all, if that could not be removed."""
        job.slot = f"slot1_{slot}"
        job.cgroup = f"{BASE}/condor_execute_{job.slot}@node"
        # In a cgroup that is not new, nothing pauses a job that has no wrapper.
        job.misses_hook &= not folder(job.cgroup).exists()
        job.is_told_its_gpus = not job.misses_hook
        job.cgroup_is_reused = True

    async def start(self, job):
        variables = {"_CONDOR_AssignedGPUs": self._startd.claim(job)}
        starter = [_STARTER, "-a", job.slot, folder(job.cgroup), str(job.uid)]
        command = [*[WRAPPER] * (not job.misses_hook), *job.command]
        await job.start([*starter, *command], env=variables, cwd=_sandbox(job))

    def kill_hook(self, job):
        with contextlib.suppress(psutil.Error):
            starter = job.hook or job.child
            for wrapper in psutil.Process(starter.pid).children() if starter else ():
                wrapper.send_signal(signal.SIGKILL)

    def evict(self, job):
        self._startd.update(job, State="Preempting", Activity="Killing")

    async def end(self, job):
        if job.is_short and not job.faults():
            await until(job.child.exit.done, f"{job} to be sent back: too few GPUs", seconds=60)
        if not job.misses_hook and (job.is_stray or job.random.random() < 0.3):
            job.child.kill()
        else:
            job.finish()
        await job.child.exit
        self._startd.release(job)

    @contextlib.asynccontextmanager
    async def without_hook(self):
        self._startd.configure(has_our_lines=False)
        yield
        self._startd.configure(has_our_lines=True)


class Docker(Htcondor):
    """The starter's client only prints its options. The storm then starts the container."""

    daemon_makes_cgroup = True

    def place(self, job, slot):
        job.slot, job.cgroup = f"slot1_{slot}", f"/docker/of-job-{job.name}"
        job.is_told_its_gpus = True

    async def start(self, job):
        self._startd.claim(job)
        options = await self._create(job)
        variables = dict(each[6:].split("=", 1) for each in options if each.startswith("--env="))
        if "create" not in options or "GPUFENCE_REFUSAL" in variables:
            job.refuse(variables.get("GPUFENCE_REFUSAL") or " ".join(options))
            return
        assert f"--cgroup-parent={job.cgroup}" in options, options
        container = f"{job.cgroup}/{container_id(job)}"
        try:
            folder(container).mkdir()
        except FileNotFoundError:
            job.refuse("its lease has ended already")
            return
        job.was_ended_at_start = job.may_be_ended
        await job.start([*entering(container, job.uid), *job.command], env=variables)

    async def _create(self, job):
        starter = [_STARTER, "-a", job.slot, "-", str(UIDS["condor"])]
        command = [*starter, DOCKER_WRAPPER, "create", "--device", "/dev/nvidiactl"]
        ours, its = socket.socketpair()
        with its:
            variables = {"PATH": f"{HOME}:{os.defpath}"}
            job.hook = Child(command, stdout=its, stderr=its, env=variables, cwd=_sandbox(job))
        job.cgroup = f"/docker/gpufence_{job.slot}_PID{job.hook.pid}"
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        with contextlib.closing(writer):
            return (await reader.read()).decode().splitlines()

    async def end(self, job):
        if not job.is_stray and job.random.random() < 0.7:
            job.finish()
        job.hook.kill()
        await job.hook.exit
        self._startd.release(job)
        if job.was_ended_at_start and not job.is_stray:  # it may have begun after its teardown
            job.kill_by_hand()


def _sandbox(job):
    """A starter works in a directory of its job's user."""
    (sandbox := HOME / f"execute-{job.uid}").mkdir(exist_ok=True)
    os.chown(sandbox, job.uid, 0)
    return sandbox
