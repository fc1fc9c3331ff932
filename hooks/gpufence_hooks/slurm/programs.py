"""The entry points of Prolog, Epilog and the health check."""

import os
import socket
import sys

from . import health
from .chain import SiteProgram, inherited_environment, unpack_copies
from .context import Context, saying_errors
from .jobs import JobHook


def prolog_or_epilog() -> int:
    """hooks/slurm/front.c gives its own name, and a connection on which it has asked, or -1."""
    is_epilog, given = sys.argv[1:2] == ["epilog"], "".join(sys.argv[2:])
    asked_on = socket.socket(fileno=int(given)) if given.isdecimal() else None
    if asked_on or given == "-1":
        del sys.argv[1:]
    return _epilog(asked_on) if is_epilog else _prolog(asked_on)


def _prolog(asked_on: socket.socket | None) -> int:
    has_gpus = bool(os.environ.get("SLURM_JOB_GPUS"))
    hook = _context("Prolog", "SLURM_JOB_ID", *["SLURM_JOB_UID"] * has_gpus)
    job = JobHook(hook, asked_on)
    if not job.begin():
        return 1
    return 0 if job.is_called_off else _run_site_programs(hook)


def _epilog(asked_on: socket.socket | None) -> int:
    hook = _context("Epilog", "SLURM_JOB_ID")
    JobHook(hook, asked_on).end()
    return _run_site_programs(hook)


def health_check() -> int:
    return health.check_for_slurmd(_context(health.KEY))


def _context(key: str, *variables: str) -> Context:
    """Exits if it was not slurmd that ran the hook."""
    needed = ["SLURMD_NODENAME", *variables]
    if sys.argv[1:] or not all(map(os.environ.get, needed)):
        usage = f"this is Slurm's {key}. It takes no arguments, and needs {' and '.join(needed)}"
        print(f"gpufence: {usage}; see gpufence integrate slurm", file=sys.stderr)
        sys.exit(2)
    hook = Context(key, os.environ["SLURMD_NODENAME"])
    unpack_copies(hook.conf)
    return hook


def _run_site_programs(hook: Context) -> int:
    """Returns the status of the first that fails. The drain for that failure is the site's."""
    for path in hook.site_programs():
        if status := SiteProgram(path, inherited_environment()).status():
            hook.refusals.forget_drains()
            with saying_errors():
                hook.drains.disown(f"{hook.key} error")
            return status
    return 0
