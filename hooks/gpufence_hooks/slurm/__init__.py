"""Slurm's hooks, and what they and the daemon both need to know of a Slurm installation."""

from pathlib import Path

# By the slurm.conf key that names each.
HOOKS = {
    "Prolog": "gpufence-slurm-prolog",
    "Epilog": "gpufence-slurm-epilog",
    "TaskProlog": "gpufence-slurm-taskprolog",
    "HealthCheckProgram": "gpufence-slurm-healthcheck",
}
# One file for each lease, named JOB@SCOPE after its cgroup. TaskProlog has its own copy of this.
NUMBERINGS = Path("/run/gpufence/slurm")


class SlurmError(Exception):
    """Slurm's files or tools gave no usable answer."""
