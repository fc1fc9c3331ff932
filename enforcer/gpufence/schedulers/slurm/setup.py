"""What a slurmd has loaded. Its files can be ahead of it, so they are read once for each load."""

import asyncio
import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath

from gpufence_hooks.slurm.chain import RUNS_EVERY_LINE, TAKES_PATTERNS, is_hook, programs_named
from gpufence_hooks.slurm.conf import Conf
from gpufence_hooks.slurm.slurmd import Slurmd, Version

from ... import files, paths
from ...errors import RefusedError, SchedulerError
from ...gpu import Gpu
from ...node import processes
from ...node.cgroups import Hierarchy
from ...timeouts import dismiss
from .. import tools
from . import gres, listing, loads
from .controller import Controller, parse_types
from .gres import Place
from .steps import SCOPE

# The first release that does each.
_EXECUTES_ANEW_TO_RECONFIGURE = (23, 11)
_NAMES_CGROUPS_BY_SLUID = (26, 5)

_DEFAULT_KILL_WAIT = 30
_FILE = paths.RUN / "slurm-setups.json"


class NotLoadedError(SchedulerError):
    """A file that decides which GPUs slurmd hands out is newer than what slurmd has loaded."""


@dataclass(frozen=True)
class Setup:
    """The part of one slurmd's configuration that concerns its jobs' GPUs."""

    devices: gres.DeviceList
    scope: str | None  # the cgroup above its jobs
    names_by_sluid: bool
    constrains_devices: bool
    kill_wait: int
    flaw: str | None  # why it cannot run a fenced job
    has_prolog: bool = False  # whether it is sure to run ours

    def job_cgroup(self, job_id: str, sluid: str) -> str:
        if self.names_by_sluid and not sluid:
            raise RefusedError("this Slurm names cgroups by SLUID, and gave no SLURM_JOB_SLUID")
        return f"{self.scope}/{sluid if self.names_by_sluid else f'job_{job_id}'}"

    def gpus_at(self, places: Iterable[Place], gpus: Sequence[Gpu]) -> dict[Place, Gpu]:
        """Finds the GPUs at these places, in the node's order. It raises rather than guess."""
        found = ((each, gres.resolve(each, self.devices, gpus)) for each in sorted(places))
        own = [(place, gpu) for place, gpu in found if gpu]
        return dict(sorted(own, key=lambda each: gpus.index(each[1])))


@dataclass(frozen=True)
class _Entry:
    load: str
    watched_files: list[str]  # where slurmd shows no sign of a new load, or writes them itself
    setup: Setup
    digests: dict[str, str] = field(default_factory=dict)  # of the files that slurmd did load


class Setups:
    """Each node's Setup. They are kept over a restart of the daemon."""

    def __init__(self, hierarchy: Hierarchy, may_save: bool) -> None:
        self._hierarchy = hierarchy
        self._may_save = may_save
        self._entries = _saved()
        self._one_at_a_time = asyncio.Lock()

    def last_known(self, node: str) -> Setup | None:
        return self._entries[node].setup if node in self._entries else None

    def note_prolog(self, node: str) -> None:
        """Our Prolog has run, so this load has it, whatever script of the site's calls it."""
        if (entry := self._entries.get(node)) and not entry.setup.has_prolog:
            self._keep(node, replace(entry, setup=replace(entry.setup, has_prolog=True)))

    async def of(self, slurmd: Slurmd, node: str) -> Setup:
        """A slow listing goes on when its caller gives up, so that the next caller has it."""
        if setup := await self._current(slurmd, node):
            return setup
        reading = asyncio.create_task(self._refresh(slurmd, node))
        reading.add_done_callback(dismiss)
        return await asyncio.shield(reading)

    async def _current(self, slurmd: Slurmd, node: str) -> Setup | None:
        entry = self._entries.get(node)
        is_current = entry and entry.load == await tools.ask(
            loads.signature, slurmd, entry.watched_files
        )
        latest = self._entries.get(node)  # a Prolog can have been noted meanwhile
        # A slurmd that has only just started has yet to make its scope.
        return latest.setup if latest and is_current and latest.setup.scope else None

    async def _refresh(self, slurmd: Slurmd, node: str) -> Setup:
        async with self._one_at_a_time:
            if setup := await self._current(slurmd, node):
                return setup
            entry, not_loaded = await tools.ask(self._read, slurmd, node)
            await _check_against_controller(slurmd, node, entry.setup.devices, not_loaded)
            self._keep(node, entry)
            return entry.setup

    def _keep(self, node: str, entry: _Entry) -> None:
        self._entries[node] = entry
        if self._may_save:
            with contextlib.suppress(OSError):
                text = json.dumps({node: asdict(each) for node, each in self._entries.items()})
                files.replace(_FILE, f"{text}\n", 0o600)

    def _read(self, slurmd: Slurmd, node: str) -> tuple[_Entry, list[Path]]:
        """Reads a load. It also returns the parts of slurm.conf that are newer than that."""
        version, path = slurmd.slurm.version(), slurmd.slurm.find_conf()
        conf, cgroup_conf = read_confs(path)
        gres_conf = _read_if_there(path.with_name("gres.conf"))
        knows_load_time = version >= _EXECUTES_ANEW_TO_RECONFIGURE and not conf.is_cache
        watched = [] if knows_load_time else [str(each) for each in path.parent.glob("*.conf")]
        load = loads.signature(slurmd, watched)

        last_digests = self._entries[node].digests if node in self._entries else {}

        def not_loaded(*confs: Conf) -> list[Path]:
            candidates = [file for each in confs for file in each.files] if knows_load_time else []
            changed = loads.changed_since_load(slurmd, candidates)
            # A chmod, or a rewrite with the same text, is no change.
            return [file for file in changed if loads.digest(file) != last_digests.get(str(file))]

        _check_loaded(not_loaded(gres_conf, cgroup_conf))  # the listing would wake every GPU
        devices = listing.list_devices(slurmd, node, conf, version)
        _check_loaded(not_loaded(gres_conf, cgroup_conf))
        scope = self._scope(slurmd, node, cgroup_conf.last("CgroupSlice", "system.slice"))
        prologs = programs_for(conf, "Prolog", version)
        setup = Setup(
            devices=devices,
            scope=scope,
            names_by_sluid=version >= _NAMES_CGROUPS_BY_SLUID
            and not cgroup_conf.is_on("CgroupJobIdPaths"),
            constrains_devices=constrains_devices(conf, cgroup_conf),
            kill_wait=conf.seconds("KillWait") or _DEFAULT_KILL_WAIT,
            flaw=flaw_in(conf) or (None if scope else f"slurmd has no {SCOPE}: it needs cgroup v2"),
            has_prolog=any(is_hook(each, "Prolog") for each in prologs) and not not_loaded(conf),
        )
        loaded = {*conf.files, *cgroup_conf.files, *gres_conf.files} - {*not_loaded(conf)}
        digests = {str(file): loads.digest(file) for file in loaded}
        return _Entry(load, watched, setup, digests), not_loaded(conf)

    def _scope(self, slurmd: Slurmd, node: str, slice_name: str) -> str | None:
        """Finds the jobs' scope: slurmd's parent cgroup, or under systemd one beside init."""
        own, beside_init = (_parent_cgroup(pid) for pid in (slurmd.pid, 1))
        candidates = [own] if own.name.endswith(SCOPE) else []
        for top in (beside_init, PurePosixPath("/")):
            candidates += (
                top / slice_name.strip("/") / name for name in (f"{node}_{SCOPE}", SCOPE)
            )
        return next(
            (str(c) for c in candidates if self._hierarchy.directory(str(c)).is_dir()), None
        )


def constrains_devices(conf: Conf, cgroup_conf: Conf) -> bool:
    return cgroup_conf.is_on("ConstrainDevices") and "cgroup" in conf.last("TaskPlugin")


def contains_jobs(conf: Conf) -> bool:
    return bool({"contain", "runinjob", "x11"} & set(map(str.lower, conf.words("PrologFlags"))))


def tracking_flaw_in(conf: Conf) -> str | None:
    if "cgroup" in conf.last("ProctrackType", "proctrack/cgroup"):
        return None
    return "slurm.conf needs ProctrackType=proctrack/cgroup, or jobs have no cgroup to lease"


def flaw_in(conf: Conf) -> str | None:
    if contains_jobs(conf):
        return tracking_flaw_in(conf)
    return "slurm.conf needs PrologFlags=Contain, or a job's cgroup does not last as the job does"


def programs_for(conf: Conf, key: str, version: Version) -> list[str]:
    """The programs that Slurm itself runs for a key, in order."""
    runs_every_line = key in TAKES_PATTERNS and version >= RUNS_EVERY_LINE
    values = conf.all(key)[0 if runs_every_line else -1 :]
    return [program for value in values for program in programs_named(conf, key, value)]


def read_confs(slurm_conf: Path) -> tuple[Conf, Conf]:
    return Conf(slurm_conf), read_cgroup_conf(slurm_conf)


def read_cgroup_conf(slurm_conf: Path) -> Conf:
    return _read_if_there(slurm_conf.with_name("cgroup.conf"))


def _read_if_there(path: Path) -> Conf:
    return Conf(path if path.exists() else None)


def _parent_cgroup(pid: int) -> PurePosixPath:
    process = processes.identify(pid)
    return PurePosixPath(processes.cgroup_path(process) if process else "/").parent


def _check_loaded(changed: list[Path]) -> None:
    if changed:
        raise NotLoadedError(
            f"{changed[0]} has changed since slurmd loaded it, so which GPUs slurmd hands out is "
            "unknown; run: scontrol reconfigure"
        )


async def _check_against_controller(
    slurmd: Slurmd, node: str, devices: gres.DeviceList, not_loaded: list[Path]
) -> None:
    """The controller has the number and the types of the GPUs that slurmd did load.

    If detection has lost a GPU since, or slurm.conf now has the types in another order, the
    positions have moved.
    """
    try:
        offered = parse_types((await Controller(slurmd.slurm).node_gres(node))[0])
    except SchedulerError:
        if not_loaded and not devices.has_one_type:
            raise
        return
    if offered.total() != len(devices.files):
        raise SchedulerError(
            f"Slurm counts {offered.total()} GPUs on {node}, and slurmd -G lists "
            f"{len(devices.files)} with a file"
        )
    if len(offered) > 1 and list(offered.items()) != list(Counter(devices.types).items()):
        _check_loaded(not_loaded)


def _saved() -> dict[str, _Entry]:
    entries = {}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        for node, record in json.loads(_FILE.read_bytes()).items():
            setup = record["setup"] | {"devices": gres.DeviceList(*record["setup"]["devices"])}
            entries[node] = _Entry(**(record | {"setup": Setup(**setup)}))
    return entries
