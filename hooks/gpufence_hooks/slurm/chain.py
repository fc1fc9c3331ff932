"""Runs the site's own programs, whose place in slurm.conf a hook has taken."""

import base64
import glob
import os
import subprocess
import tempfile
import time
from pathlib import Path

from . import HOOKS, say
from .conf import Conf
from .slurmd import Installation

# From this release on, Slurm itself runs every Prolog and Epilog line.
RUNS_EVERY_LINE = (24, 5)
TAKES_PATTERNS = ("Prolog", "Epilog")

_NOT_FOUND = 127


def is_hook(path: str, key: str) -> bool:
    return os.path.basename(os.path.realpath(path)) == HOOKS[key]


def programs_named(conf: Conf, key: str, value: str) -> list[str]:
    """The programs that one value of a key stands for, in the order in which Slurm runs them."""
    path = conf.locate(value)
    matches = sorted(glob.glob(path), reverse=True) if key in TAKES_PATTERNS else []
    return matches or ([path] if path else [])


def site_programs(slurm: Installation, conf: Conf, key: str) -> list[str]:
    """The chained programs, unless Slurm runs them itself."""
    value = conf.chained(key)
    if key in TAKES_PATTERNS and value in conf.all(key) and slurm.version() >= RUNS_EVERY_LINE:
        return []
    return [each for each in programs_named(conf, key, value) if not is_hook(each, key)]


def unpack_copies(conf: Conf) -> None:
    """On a configless node, puts each chained script where Slurm itself would have put it."""
    for key in (key for key in HOOKS if conf.copy_of(key) and conf.is_cache):
        path = Path(conf.locate(os.path.basename(conf.chained(key))))
        try:
            text = base64.b64decode(conf.copy_of(key))
            if not path.exists() or path.read_bytes() != text:
                with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
                    draft.write(text)
                os.chmod(draft.name, 0o755)
                os.replace(draft.name, path)
        except (OSError, ValueError) as error:
            say(f"cannot write {path}: {error}")


class SiteProgram:
    """One run of one of the site's programs. It starts at once."""

    def __init__(self, path: str, environment: dict[bytes, bytes], is_quiet: bool = False) -> None:
        self.path = path
        self.began = time.monotonic()
        self._process = None
        output = subprocess.DEVNULL if is_quiet else None
        try:
            self._process = subprocess.Popen([path], env=environment, stdout=output, stderr=output)
        except OSError as error:
            say(f"cannot run {path}: {error.strerror}")

    def status(self, seconds: float | None = None) -> int:
        """Waits for its end, or kills it after `seconds`. The status is as a shell gives it."""
        if self._process is None:
            return _NOT_FOUND
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
        status = self._process.wait()
        return status if status >= 0 else 128 - status


def inherited_environment() -> dict[bytes, bytes]:
    """Python adds a locale to its own."""
    with open("/proc/self/environ", "rb") as file:
        entries = (entry.partition(b"=") for entry in file.read().split(b"\0") if entry)
    return {name: value for name, _, value in entries}
