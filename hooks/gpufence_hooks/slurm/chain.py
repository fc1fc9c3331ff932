"""Runs the site's own programs, whose place in slurm.conf a hook has taken."""

import glob
import os
import subprocess

from . import HOOKS, SlurmError, say
from .conf import Conf
from .slurmd import Installation

# From this release on, Slurm itself runs every Prolog and Epilog line.
RUNS_EVERY_LINE = (24, 5)
TAKES_PATTERNS = ("Prolog", "Epilog")

_NOT_FOUND = 127


def is_hook(path: str, key: str) -> bool:
    return os.path.basename(os.path.realpath(path)) == HOOKS[key]


def site_programs(slurm: Installation, key: str) -> list[str]:
    """In the order in which Slurm would have run them."""
    conf = Conf(slurm.find_conf())
    program = conf.chained(key)
    if not program or key not in TAKES_PATTERNS:
        return [program] if program and not is_hook(program, key) else []
    if program in conf.all(key) and slurm.version() >= RUNS_EVERY_LINE:
        return []
    matches = sorted(glob.glob(program), reverse=True) or [program]
    return [each for each in matches if not is_hook(each, key)]


def run_site_programs(slurm: Installation, key: str) -> int:
    """Returns the status of the first that fails."""
    try:
        programs = site_programs(slurm, key)
    except SlurmError as error:
        say(f"the site's {key}, if there is one, is skipped: {error}")
        return 0
    for program in programs:
        try:
            status = subprocess.call([program], env=_inherited_environment())
        except OSError as error:
            say(f"cannot run {program}: {error.strerror}")
            return _NOT_FOUND
        if status:
            return status if status > 0 else 128 - status
    return 0


def _inherited_environment() -> dict[bytes, bytes]:
    """Python adds a locale to its own."""
    with open("/proc/self/environ", "rb") as file:
        entries = (entry.partition(b"=") for entry in file.read().split(b"\0") if entry)
    return {name: value for name, _, value in entries}
