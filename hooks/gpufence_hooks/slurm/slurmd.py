"""Finds slurmd, and through it Slurm's tools and files. Hooks get no PATH."""

import math
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from .. import tools
from . import SlurmError

Version = tuple[int, int]

NAMES = ("slurmd", "slurmd-wlm")  # the second is Debian's
_CONFIGLESS = Path("/run/slurm/conf/slurm.conf")
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"
_FLAGS = re.compile(r"-([bcCDGhMsvVZ]*)(?:([dfLnN])(.*))?")
_VERSION = re.compile(r"(?<![0-9])([0-9]{1,4})\.([0-9]{1,4})(?![0-9])")
_TOOL_SECONDS = 15


class Installation(NamedTuple):
    """Slurm's tools and its slurm.conf, as one slurmd uses them."""

    slurmd: Path | None = None
    conf: Path | None = None  # None leaves it to the tools
    deadline: float = math.inf  # on the monotonic clock: no tool runs past it

    def tool(self, name: str) -> str:
        """Finds a program by its plain name, which is the only one under which slurmd works."""
        beside = [self.slurmd.parent, self.slurmd.parent.parent / "bin"] if self.slurmd else []
        search = [*map(str, beside), os.environ.get("PATH", _USUAL_PATH), _USUAL_PATH]
        return shutil.which(name, path=os.pathsep.join(search)) or name

    @property
    def environment(self) -> dict[str, str]:
        """Ours is not passed on: SQUEUE_* and their like change what the tools print."""
        kept = {key: os.environ[key] for key in ("LD_LIBRARY_PATH",) if key in os.environ}
        return kept | {"PATH": _USUAL_PATH} | ({"SLURM_CONF": str(self.conf)} if self.conf else {})

    def run(
        self,
        name: str,
        *arguments: str,
        variables: Mapping[str, str] | None = None,
        seconds: float = _TOOL_SECONDS,
        answers_on_stderr: bool = False,
    ) -> str:
        """Runs one of Slurm's tools, with these extra variables. Returns what it prints."""
        seconds = max(min(seconds, self.deadline - time.monotonic()), 0)
        environment = {**self.environment, **(variables or {})}
        try:
            return tools.run(self.tool(name), arguments, environment, seconds, answers_on_stderr)
        except tools.ToolError as error:
            raise SlurmError(str(error)) from error

    def version(self) -> Version:
        return parse_version(self.run("slurmd" if self.slurmd else "scontrol", "-V"))

    def find_conf(self) -> Path:
        prefix = Path(self.tool("scontrol")).parent.parent
        usual = (prefix / "etc/slurm.conf", Path("/etc/slurm/slurm.conf"), _CONFIGLESS)
        if found := self.conf or next(filter(Path.is_file, usual), None):
            return found
        if named := re.search(
            r"^SLURM_CONF += (/.*)", self.run("scontrol", "show", "config"), re.M
        ):
            return Path(named[1])
        raise SlurmError("cannot find slurm.conf: set SLURM_CONF")


class Slurmd(NamedTuple):
    """A slurmd that runs on this host."""

    pid: int
    slurm: Installation
    node: str | None  # None if it goes by the host's name
    dynamic: tuple[str, ...]  # the options that define a dynamic node
    keeps_pid: bool = False  # over a reconfiguration, as it does under -D

    def serves(self, node: str | None) -> bool:
        return node is None or self.node in (None, node)


def is_configless(conf: Path) -> bool:
    """Whether a slurm.conf is the copy that a configless slurmd keeps of the controller's."""
    return conf == _CONFIGLESS or conf.parent.resolve().name == "conf-cache"


def parse_version(text: str) -> Version:
    if not (found := _VERSION.search(text)):
        raise SlurmError(f"cannot tell Slurm's version from {text.strip()[:200]!r}")
    return int(found[1]), int(found[2])


def find(node: str | None, caller: int | None = None) -> Slurmd | None:
    """The one that started a process, or else that of a node."""
    return above(caller) or next((each for each in running() if each.serves(node)), None)


def above(pid: int | None) -> Slurmd | None:
    try:
        while pid := pid and int(_status(pid)["PPid"]):
            if found := _inspect(pid):
                return found
    except OSError:
        pass
    return None


def running() -> Iterator[Slurmd]:
    pids = sorted(int(name) for name in os.listdir("/proc") if name.isdecimal())
    return filter(None, map(_inspect, pids))


def _inspect(pid: int) -> Slurmd | None:
    try:
        program = Path(os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)"))
        if program.name not in NAMES or _status(pid)["Uid"].split()[0] != "0":
            return None
        arguments, variables = (_words(pid, name) for name in ("cmdline", "environ"))
    except OSError:
        return None
    options = _options(arguments[1:])
    if options.keys() & {"-C", "-G", "-V"}:
        return None  # it only prints something
    environment = {name: value for name, _, value in (each.partition("=") for each in variables)}
    if cache := environment.get("SLURMD_RECONF_CONF_CACHE"):
        conf = f"{cache}/slurm.conf"
    elif "--conf-server" in options:
        conf = str(_CONFIGLESS)
    else:
        conf = options.get("-f") or environment.get("SLURM_CONF", "")
    dynamic = ("-Z", "--conf", options.get("--conf", "")) if "-Z" in options else ()
    slurm = Installation(program, Path(conf) if conf.startswith("/") else None)
    return Slurmd(pid, slurm, options.get("-N"), dynamic, "-D" in options)


def _options(arguments: list[str]) -> dict[str, str]:
    found = {}
    pairs = zip(arguments, [*arguments[1:], ""], strict=False)
    for argument, following in pairs:
        if argument.startswith("--"):
            name, has_value, value = argument.partition("=")
            found[name] = value if has_value else following
        elif flags := _FLAGS.fullmatch(argument):
            found.update({f"-{letter}": "" for letter in flags[1]})
            if flags[2]:
                found[f"-{flags[2]}"] = flags[3] or following
                if not flags[3]:
                    next(pairs, None)  # a value, even if it looks like an option
    return found


def _status(pid: int) -> dict[str, str]:
    lines = os.fsdecode(Path(f"/proc/{pid}/status").read_bytes()).split("\n")
    return {key: value for key, _, value in (line.partition(":") for line in lines)}


def _words(pid: int, name: str) -> list[str]:
    return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).split("\0")[:-1]
