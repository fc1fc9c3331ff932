"""Brings an admin's change to Slurm at once. The next health check can be minutes away."""

import asyncio

from gpufence_hooks.slurm.health import check_now

from ...errors import GpufenceError, describe, warn
from ...node.cgroups import Hierarchy
from . import Slurm


def drain_or_resume() -> None:
    try:
        for node in asyncio.run(Slurm(Hierarchy.find(), may_save=False).nodes()):
            check_now(node)
    except (GpufenceError, OSError) as error:
        warn(f"Slurm will learn of it at its next health check: {describe(error)}")
