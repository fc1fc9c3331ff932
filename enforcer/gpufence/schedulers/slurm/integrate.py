"""The lines that a site adds to slurm.conf."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from gpufence_hooks.slurm import HOOKS, SlurmError, slurmd
from gpufence_hooks.slurm.chain import RUNS_EVERY_LINE, TAKES_PATTERNS, is_hook
from gpufence_hooks.slurm.conf import CHAIN_MARK, Conf
from gpufence_hooks.slurm.slurmd import Version

from ...errors import GpufenceError
from ..installed import hook_path, why_closed_to_users
from .setup import constrains_devices, contains_jobs, read_confs, tracking_flaw_in

_HEALTH_CHECK_SECONDS = 90  # Slurm wants more than the 60 that a check may take


def integrate() -> tuple[str, list[str]]:
    """The configuration, and warnings for the admin."""
    hooks = {key: hook_path(name) for key, name in HOOKS.items()}
    found = slurmd.find(None)
    slurm = found.slurm if found else slurmd.Installation()
    if named := os.environ.get("SLURM_CONF"):
        slurm = slurm._replace(conf=Path(named))
    warnings = []
    if problem := why_closed_to_users(hooks["TaskProlog"]):
        warnings.append(
            f"jobs cannot run {hooks['TaskProlog']}, and would all fail: {problem}; "
            "install gpufence under /opt or /usr"
        )
    path = None
    try:
        path = slurm.find_conf()
    except SlurmError:
        warnings.append(
            "there is no slurm.conf here, so these lines would replace your own PrologFlags, "
            "TaskProlog and health check; run this on a node, or set SLURM_CONF"
        )
    try:
        conf, cgroup_conf = read_confs(path) if path else (Conf(), Conf())
    except SlurmError as error:
        raise GpufenceError(str(error)) from error
    if path and loads_pyxis(path.parent / conf.last("PlugStackConfig", "plugstack.conf")):
        del hooks["TaskProlog"]
        warnings.append(
            "pyxis runs a TaskProlog inside containers, where ours is not: it is left out"
        )
        if not constrains_devices(conf, cgroup_conf):
            warnings.append("set ConstrainDevices=yes, or jobs get a wrong CUDA_VISIBLE_DEVICES")
    version = (0, 0)  # the lines for an old release work on every one
    with contextlib.suppress(SlurmError):
        version = slurm.version()
    return configuration(hooks, conf, version), [*warnings, *warnings_about(conf)]


def configuration(hooks: Mapping[str, Path], conf: Conf, version: Version) -> str:
    lines = [
        "",  # the file may not end in a newline
        "# gpufence: keep these lines after your own, and in place of any earlier ones of ours.",
        f"PrologFlags={','.join(prolog_flags(conf))}",
    ]
    for key, hook in hooks.items():
        lines += _hook_lines(key, hook, conf, version)
    lines.append(f"HealthCheckInterval={health_interval(conf) or _HEALTH_CHECK_SECONDS}")
    return "\n".join(lines) + "\n"


def prolog_flags(conf: Conf) -> list[str]:
    """Slurm will not start with both Contain and NoHold."""
    kept = [flag for flag in conf.words("PrologFlags") if flag.lower() != "nohold"]
    return kept if contains_jobs(conf) else [*kept, "Contain"]


def _hook_lines(key: str, hook: Path, conf: Conf, version: Version) -> list[str]:
    live = [each for each in conf.all(key) if not is_hook(each, key)]
    theirs = live[-1] if live else conf.chained(key)
    if key in TAKES_PATTERNS:
        runs_every_line = version >= RUNS_EVERY_LINE
        for pattern in live if runs_every_line else conf.all(key)[-1:]:
            if pattern in live and any(is_hook(each, key) for each in glob.glob(pattern)):
                return [f"# {key}: the hook is already among {pattern}"]
        if runs_every_line:
            theirs = "" if conf.chained(key) in live else conf.chained(key)
            advice = [f"# Slurm runs every {key} in order, so this one is best above yours."]
            if live and not theirs:
                return [*advice, f"{key}={hook}"]
    chain = [f"# The hook reads the next line, and runs that too.\n{CHAIN_MARK} {key}={theirs}"]
    return [f"{key}={hook}", *(chain if theirs else [])]


def loads_pyxis(plugstack: Path, depth: int = 4) -> bool:
    try:
        text = re.sub("#.*", "", plugstack.read_text(errors="replace"))
    except OSError:
        return False
    patterns = re.findall(r"^\s*include\s+(\S+)", text, re.M) if depth else []
    included = (each for pattern in patterns for each in glob.glob(str(plugstack.parent / pattern)))
    return "pyxis" in text or any(loads_pyxis(Path(each), depth - 1) for each in included)


def health_interval(conf: Conf) -> int:
    text = conf.last("HealthCheckInterval")
    return int(text) if text.isdecimal() else 0


def warnings_about(conf: Conf) -> Iterator[str]:
    if flaw := tracking_flaw_in(conf):
        yield flaw
    if any(is_hook(each, "Prolog") for each in conf.all("Prolog")):
        yield "slurm.conf has gpufence's lines already: replace those, or the hooks run twice"
    if "nohold" in map(str.lower, conf.words("PrologFlags")):
        yield "PrologFlags loses NoHold, which Slurm does not allow beside Contain"
    if not health_interval(conf) and (theirs := conf.last("HealthCheckProgram")):
        yield f"{theirs} had no HealthCheckInterval, and will now run regularly"
    if flaw := health_states_flaw_in(conf):
        yield f"{flaw}; use ANY"


def health_states_flaw_in(conf: Conf) -> str | None:
    states = set(map(str.upper, conf.words("HealthCheckNodeState"))) - {"CYCLE"}
    if not states or states & {"ANY", "IDLE"}:
        return None
    return (
        "HealthCheckNodeState leaves out drained nodes, so one that gpufence drains is not resumed"
    )
