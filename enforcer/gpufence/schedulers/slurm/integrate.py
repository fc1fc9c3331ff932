"""The lines that a site adds to slurm.conf."""

import base64
import contextlib
import glob
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from gpufence_hooks.slurm import HOOKS, SlurmError, slurmd
from gpufence_hooks.slurm.chain import RUNS_EVERY_LINE, TAKES_PATTERNS, is_hook, programs_named
from gpufence_hooks.slurm.conf import CHAIN_MARK, COPY_MARK, Conf
from gpufence_hooks.slurm.slurmd import Version

from ...errors import GpufenceError
from .. import integration
from ..installed import hook_path, why_closed_to_users
from ..integration import Integration
from . import own_lines
from .setup import (
    constrains_devices,
    contains_jobs,
    programs_for,
    read_cgroup_conf,
    tracking_flaw_in,
)

_HEALTH_CHECK_SECONDS = 90  # Slurm wants more than the 60 that a check may take
_KEYS = ("PrologFlags", *HOOKS, "HealthCheckInterval")


@dataclass
class _Site:
    """The Slurm that the lines are for."""

    path: Path | None  # of slurm.conf
    version: Version
    hooks: dict[str, Path]
    warnings: list[str]


def integrate() -> Integration:
    """The lines for the end of slurm.conf as it is."""
    with _as_our_error():
        site = _find_site()
        if not site.path:
            site.warnings.append(
                "there is no slurm.conf here, so these lines would replace your own PrologFlags, "
                "TaskProlog and health check; run this on a node, or set SLURM_CONF"
            )
        conf = Conf(site.path)
        _leave_out_for_pyxis(site, conf)
        lines = configuration(site.hooks, conf, site.version)
        return Integration(lines, [*site.warnings, *warnings_about(conf)])


def update(file: Path | None, writes: bool) -> Integration:
    """Finds the files that must change, and changes them if `writes`."""
    with _as_our_error():
        site = _find_site()
        if not site.path:
            raise GpufenceError("cannot find slurm.conf: set SLURM_CONF")
        found, texts = _plan(site, site.path, file.resolve() if file else None)
    found.changed = integration.differing(texts)
    if writes:
        is_new = file is not None and not file.exists()
        integration.write(texts)
        if is_new:  # Slurm's tools do not tell their version while an included file is missing
            return replace(update(file, writes), changed=found.changed)
    return found


def _plan(site: _Site, path: Path, file: Path | None) -> tuple[Integration, dict[Path, str]]:
    """The new text of the file that is to have our lines, and then of the others."""
    main, new = path.resolve(), {file: ""} if file and not file.exists() else {}
    present = Conf(path, new)
    if present.is_cache:
        raise GpufenceError(f"{path} is a copy of the controller's slurm.conf: run this there")
    parts = {f.resolve(): own_lines.split(integration.read_text(f)) for f in present.files}
    if file and file not in parts:
        raise GpufenceError(f"{path} does not include {file}; end it with: Include {file}")
    theirs = {each: own for each, (own, _) in parts.items()}
    holders = [each for each, (_, ours) in parts.items() if own_lines.HEADING in ours]

    # A value that only our old lines have is kept: the manual once said to delete the original.
    bare = Conf(path, theirs)
    old = "".join(ours for _, ours in parts.values())
    inherited = {key for key in _KEYS if not _live(bare, key)} - own_lines.taken_keys(old)
    kept = (line for line in old.splitlines() if _key_of(line) in inherited)
    conf = Conf(path, theirs | {main: "\n".join([theirs[main], "", *kept])})
    _leave_out_for_pyxis(site, conf)

    for target in [file] if file else [*holders[-1:], main]:
        lines, texts = _with_lines(site, conf, bare, theirs, target, main)
        if not (name := next(_replaced_keys(site, Conf(path, texts), lines), None)):
            texts = {target: texts[target]} | {
                f: texts[f] for f in texts if parts[f][1] or f == main
            }
            return Integration(lines, [*site.warnings, *warnings_about(bare)], target), texts
    raise GpufenceError(
        f"{name} is set again after {target}: move its Include to the end of {path}"
    )


def _with_lines(
    site: _Site, conf: Conf, bare: Conf, theirs: Mapping[Path, str], target: Path, main: Path
) -> tuple[str, dict[Path, str]]:
    """Our lines, and every file's text with them at the end of the target."""
    lines = configuration(site.hooks, conf, site.version).splitlines(keepends=True)
    texts = dict(theirs)
    runs_every_line = site.version >= RUNS_EVERY_LINE
    taken = [k for k in _KEYS if _live(bare, k) and not (runs_every_line and k in TAKES_PATTERNS)]
    lines[2:2] = [f"{own_lines.TAKEN_MARK} {' '.join(taken)}\n"] if taken else []
    shown = "".join(lines)
    if target == main and f"{own_lines.ORDER}\n" in lines:
        first = [f"{own_lines.ORDER}\n", *(f"{key}={site.hooks[key]}\n" for key in TAKES_PATTERNS)]
        texts[main] = "".join(line for line in first if line in lines) + texts[main]
        lines = [line for line in lines if line not in first]
    texts[target] = integration.joined(texts[target], "".join(lines))
    return shown, texts


def _replaced_keys(site: _Site, result: Conf, lines: str) -> Iterator[str]:
    """The keys for which a later line of the site's would win over ours."""
    for key in site.hooks:
        if not any(is_hook(each, key) for each in programs_for(result, key, site.version)):
            yield key
    for key in ("PrologFlags", "HealthCheckInterval"):
        if f"\n{key}={result.last(key)}\n" not in lines:
            yield key


def _key_of(line: str) -> str | None:
    """The key whose value one of our lines carries, unless that value is a hook."""
    found = re.match(rf"\s*(?:{CHAIN_MARK}\s+(\w+)|(PrologFlags|HealthCheckInterval))", line)
    return found and (found[1] or found[2])


@contextlib.contextmanager
def _as_our_error() -> Iterator[None]:
    try:
        yield
    except SlurmError as error:
        raise GpufenceError(str(error)) from error


def _find_site() -> _Site:
    found = slurmd.find(None)
    slurm = found.slurm if found else slurmd.Installation()
    if named := os.environ.get("SLURM_CONF"):
        slurm = slurm._replace(conf=Path(named))
    elif slurm.conf and slurmd.is_configless(slurm.conf):
        slurm = slurm._replace(conf=None)  # the controller's own file may be on this host too
    # The lines for an old release work on every one.
    site = _Site(None, (0, 0), {key: hook_path(name) for key, name in HOOKS.items()}, [])
    with contextlib.suppress(SlurmError):
        site.path = slurm.find_conf()
    with contextlib.suppress(SlurmError):
        site.version = slurm.version()
    if problem := why_closed_to_users(site.hooks["TaskProlog"]):
        site.warnings.append(
            f"jobs cannot run {site.hooks['TaskProlog']}, and would all fail: {problem}; "
            "install gpufence under /opt or /usr"
        )
    return site


def _leave_out_for_pyxis(site: _Site, conf: Conf) -> None:
    if site.path and loads_pyxis(Path(conf.locate(conf.last("PlugStackConfig", "plugstack.conf")))):
        del site.hooks["TaskProlog"]
        site.warnings.append(
            "pyxis runs a TaskProlog inside containers, where ours is not: it is left out"
        )
        if not constrains_devices(conf, read_cgroup_conf(site.path)):
            site.warnings.append(
                "set ConstrainDevices=yes, or jobs get a wrong CUDA_VISIBLE_DEVICES"
            )


def configuration(hooks: Mapping[str, Path], conf: Conf, version: Version) -> str:
    lines = [
        "",  # the file may not end in a newline
        own_lines.HEADING,
        f"PrologFlags={','.join(prolog_flags(conf))}",
    ]
    for key, hook in hooks.items():
        own = _hook_lines(key, hook, conf, version)
        lines += own[1:] if own[0] == own_lines.ORDER and own[0] in lines else own
    lines.append(f"HealthCheckInterval={health_interval(conf) or _HEALTH_CHECK_SECONDS}")
    return "\n".join(lines) + "\n"


def prolog_flags(conf: Conf) -> list[str]:
    """Slurm will not start with both Contain and NoHold."""
    kept = [flag for flag in conf.words("PrologFlags") if flag.lower() != "nohold"]
    return kept if contains_jobs(conf) else [*kept, "Contain"]


def _live(conf: Conf, key: str) -> list[str]:
    """The values of the site's own lines for a key."""
    return [
        each for each in conf.all(key) if not (key in HOOKS and is_hook(conf.locate(each), key))
    ]


def _hook_lines(key: str, hook: Path, conf: Conf, version: Version) -> list[str]:
    live = _live(conf, key)
    theirs = live[-1] if live else conf.chained(key)
    if key in TAKES_PATTERNS:
        runs_every_line = version >= RUNS_EVERY_LINE
        for value in conf.all(key)[0 if runs_every_line else -1 :]:
            is_among = any(is_hook(each, key) for each in programs_named(conf, key, value))
            if is_among and os.path.basename(value) != hook.name:
                return [f"# {key}: the hook is already among {value}"]
        if runs_every_line:
            theirs = "" if conf.chained(key) in live else conf.chained(key)
            if live and not theirs:
                return [own_lines.ORDER, f"{key}={hook}"]
    if not theirs:
        return [f"{key}={hook}"]
    chain = ["# The hook reads the next line, and runs that too.", f"{CHAIN_MARK} {key}={theirs}"]
    return [f"{key}={hook}", *chain, *_copy_lines(key, theirs, conf)]


def _copy_lines(key: str, script: str, conf: Conf) -> list[str]:
    """Slurm sends a script with a relative name to configless nodes, but not a chained one."""
    if os.path.isabs(script) or not _is_configless(conf):
        return []
    with contextlib.suppress(FileNotFoundError):
        text = base64.encodebytes(Path(conf.locate(script)).read_bytes()).decode()
        return [f"{COPY_MARK} {key} {piece}" for piece in text.split()]
    return []


def _is_configless(conf: Conf) -> bool:
    return "enable_configless" in map(str.lower, conf.words("SlurmctldParameters"))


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
    for name in _live(conf, "TaskProlog")[-1:]:
        if _copy_lines("TaskProlog", name, conf):
            yield f"configless nodes get a copy of {name}: run this again whenever you edit it"


def health_states_flaw_in(conf: Conf) -> str | None:
    states = set(map(str.upper, conf.words("HealthCheckNodeState"))) - {"CYCLE"}
    if not states or states & {"ANY", "IDLE"}:
        return None
    return (
        "HealthCheckNodeState leaves out drained nodes, so one that gpufence drains is not resumed"
    )
