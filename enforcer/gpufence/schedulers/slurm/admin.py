"""Slurm's part of the commands and the packages."""

import asyncio
import os
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpufence_hooks.slurm import FULL_HOOK, HOOKS, SlurmError, slurmd
from gpufence_hooks.slurm.chain import site_programs
from gpufence_hooks.slurm.conf import Conf
from gpufence_hooks.slurm.health import check_now

from ...errors import GpufenceError, describe, warn
from ...findings import Finding
from ...model import Gpu
from ...node.cgroups import Hierarchy
from ...site import Site
from ..api import STAND_IN_HEADER, Admin, Records
from ..integration import Integration
from . import NAME, books, checks, integrate, steps
from .jobs import SlurmJobs


class SlurmAdmin(Admin):
    """Reads, checks and sets up Slurm on this node."""

    name = NAME
    title = "Slurm"
    reconfigure_command = "scontrol reconfigure"
    hook_files = (*HOOKS.values(), FULL_HOOK)

    async def read_records(self, hierarchy: Hierarchy, gpus: Sequence[Gpu]) -> Records:
        records = Records()
        for each in await books.read_books(SlurmJobs(hierarchy, may_save=False), gpus):
            records.assignments += each.assignments()
            records.findings += books.compare(each)
            records.bookings.append(each.bookings())
        return records

    def check(self, site: Site) -> Iterable[Finding]:
        return checks.check(site)

    def lines(self) -> Integration:
        return integrate.integrate()

    def update_lines(self, file: Path | None, writes: bool) -> Integration:
        return integrate.update(file, writes)

    def may_narrow(self, cgroup_path: str) -> bool:
        return steps.may_be_narrowed(cgroup_path)

    def manages(self, cgroup_path: str) -> bool:
        return steps.SCOPE in cgroup_path

    def after_change(self) -> None:
        """Drains or resumes the node at once. The next health check can be minutes away."""
        try:
            for node in asyncio.run(SlurmJobs(Hierarchy.find(), may_save=False).nodes()):
                check_now(node)
        except (GpufenceError, OSError) as error:
            warn(f"Slurm will learn of it at its next health check: {describe(error)}")

    def after_removal(self) -> None:
        self.after_change()
        if slurmd.find(None):
            warn(
                "if Slurm still shows a drain of gpufence's, nothing will lift it: resume the node"
            )

    def example_lines(self, hook_folder: Path) -> str:
        hooks = {key: hook_folder / name for key, name in HOOKS.items()}
        return integrate.configuration(hooks, Conf(), (0, 0))

    def may_call_hooks(self) -> bool:
        if slurmd.find(None):
            return True
        slurm = slurmd.Installation()
        try:
            conf = Conf(slurm.find_conf())
        except SlurmError:
            return os.path.isabs(slurm.tool("slurmd"))  # a configless node has no file till it runs
        # A directory of scripts can link to a hook under any name.
        return any("gpufence" in line or "*" in line for key in HOOKS for line in conf.all(key))

    def stand_in(self, hook: Path) -> str:
        if hook.name == FULL_HOOK:  # only the real hooks run it
            return STAND_IN_HEADER
        [key] = (key for key, name in HOOKS.items() if name == hook.name)
        if key == "TaskProlog":
            return hook.read_text()  # it needs nothing of ours
        running, programs = slurmd.find(None), []
        slurm = running.slurm if running else slurmd.Installation()
        try:
            programs = site_programs(slurm, Conf(slurm.find_conf()), key)
        except SlurmError as error:
            if Path(slurm.tool("slurmd")).is_absolute():
                warn(f"a stand-in for the {key} hook would run no {key} of yours: {error}")
        return STAND_IN_HEADER + "".join(f"{shlex.quote(each)} || exit\n" for each in programs)
