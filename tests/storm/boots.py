"""Takes the simulated node down as a power cut would, and makes it ready for a daemon."""

import asyncio
import contextlib
import shutil
import subprocess
from pathlib import Path

import psutil

from gpufence import paths
from gpufence.fence import remove_guard
from support.programs import make_maps_small

from .books import until
from .htcondor import BASE
from .jobs import folder
from .lives import STRAYS
from .origins import remove_cgroup
from .slurm import SCOPE

DISKS = {"full /run": Path("/run"), "full log disk": paths.LOGS}
_OWN = "/user.slice/session.scope"  # the storm itself runs there
# Beside the leases, above them, and with a name that theirs begin with.
BYSTANDERS = ["/jobs", "/jobs/slot", BASE, SCOPE, _OWN, STRAYS, "/docker"]


def make_disks_small():
    for disk in DISKS.values():
        subprocess.run(["mount", "-o", "remount,size=4m", disk], check=True)


def boot():
    make_maps_small(leases=64, grants=120)
    for cgroup in BYSTANDERS:
        folder(cgroup).mkdir(parents=True, exist_ok=True)


async def cut_power():
    """What is left is what a disk keeps: /etc, /var/lib and /var/log."""
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        await asyncio.sleep(0.1)
        psutil.wait_procs(children, timeout=0)
    runs = (f"{_OWN}/{each.name}" for each in folder(_OWN).iterdir() if each.is_dir())
    for cgroup in (*BYSTANDERS, *runs):
        if cgroup != _OWN and folder(cgroup).exists():
            (folder(cgroup) / "cgroup.kill").write_text("1")
            await until(lambda cgroup=cgroup: remove_cgroup(cgroup), f"{cgroup} to empty")
    remove_guard()
    shutil.rmtree(paths.RUN)
