"""Slurm's hooks, and what they and the daemon both need to know of a Slurm installation."""

import re
import sys
import syslog
from pathlib import Path

from ..tools import ToolError

# By the slurm.conf key that names each.
HOOKS = {
    "Prolog": "gpufence-slurm-prolog",
    "Epilog": "gpufence-slurm-epilog",
    "TaskProlog": "gpufence-slurm-taskprolog",
    "HealthCheckProgram": "gpufence-slurm-healthcheck",
}
FULL_HOOK = "gpufence-slurm-hook"  # what Prolog and Epilog, which are C, leave to Python
# One file for each lease, named JOB@SCOPE after its cgroup. hooks/slurm has copies of these paths.
NUMBERINGS = Path("/run/gpufence/slurm")
# One file for each node, with the names of the GRES other than gpu that hold a fenced device.
OTHER_GRES = Path("/run/gpufence/slurm-gres")

_UNREACHABLE = re.compile("gave no answer|Unable to contact|timed out|Zero Bytes|standby", re.I)


class SlurmError(ToolError):
    """Slurm's files or tools gave no usable answer."""


def is_unreachable(error: Exception) -> bool:
    """Whether a tool failed because the controller is down or slow, which waiting can mend."""
    return bool(_UNREACHABLE.search(str(error)))


def say(message: str) -> None:
    """slurmd logs a script's output only if it fails."""
    print(f"gpufence: {message}", file=sys.stderr)
    syslog.syslog(syslog.LOG_DAEMON | syslog.LOG_WARNING, message)
