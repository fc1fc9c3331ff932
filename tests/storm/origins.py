"""The ways in which a job gets its lease and ends, apart from the schedulers'."""

import contextlib
import os

from support.node import GPUFENCE

from .jobs import entering, folder
from .service import ask, insist

_WAIT_SECONDS = 60


def remove_cgroup(path):
    for directory, _, _ in os.walk(folder(path), topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(directory)
    return not folder(path).exists()


def container_id(job):
    return f"{job.random.getrandbits(256):064x}"


class Origin:
    can_ask_for_more = False  # to share, to wait, and to preempt any job
    gives_gpus = True
    daemon_makes_cgroup = False
    has_lost_its_hook = False

    def __str__(self):
        return type(self).__name__.lower()

    def kill_hook(self, job):
        if hook := job.hook or job.child:
            hook.kill()


class Hookless(Origin):
    """Code that skips the hook, in a cgroup whose name a lease has just had."""

    gives_gpus = False

    def place(self, job, slot):
        is_taken = folder(f"/jobs/slot{slot}").exists()
        job.cgroup = f"/jobs/slot{slot}{f'-{job.name}' * is_taken}"
        folder(job.cgroup).mkdir()
        job.cgroup_id = folder(job.cgroup).stat().st_ino

    async def start(self, job):
        await job.start([*entering(job.cgroup, job.uid), *job.command])

    async def end(self, job):
        job.finish()


class RootContainer(Hookless):
    """Root's own container, outside any job."""

    def place(self, job, _slot):
        job.user, job.cgroup = "root", f"/docker/{container_id(job)}"
        folder(job.cgroup).mkdir()
        job.cgroup_id = folder(job.cgroup).stat().st_ino


class Grant(Hookless):
    can_ask_for_more = gives_gpus = True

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
            job.may_keep_its_lease = True
        else:
            await insist("release", name=job.name)


class Run(Origin):
    can_ask_for_more = daemon_makes_cgroup = True

    def place(self, job, _slot):
        job.cgroup = f"/user.slice/session.scope/gpufence-{job.name}-"
        job.user, job.is_told_its_gpus = "alice", True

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
