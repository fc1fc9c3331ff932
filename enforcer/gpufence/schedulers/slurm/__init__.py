"""Slurm: Prolog asks for each job's lease, and slurmd and the controller say which GPUs it has."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...node.cgroups import Hierarchy
    from ..api import Admin, Hooks
    from ..services import Daemon
    from .jobs import SlurmJobs

NAME = "slurm"


def make_jobs(hierarchy: "Hierarchy") -> "SlurmJobs":
    from .jobs import SlurmJobs

    return SlurmJobs(hierarchy)


def make_hooks(jobs: "SlurmJobs", daemon: "Daemon") -> "Hooks":
    from .hooks import SlurmHooks

    return SlurmHooks(jobs, daemon)


def make_admin() -> "Admin":
    from .admin import SlurmAdmin

    return SlurmAdmin()
