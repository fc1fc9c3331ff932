"""Slurm's hooks, and what they and the daemon both need to know of a Slurm installation."""

import sys
import syslog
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


def say(message: str) -> None:
    """slurmd logs a script's output only if it fails."""
    print(f"gpufence: {message}", file=sys.stderr)
    syslog.syslog(syslog.LOG_DAEMON | syslog.LOG_WARNING, message)
