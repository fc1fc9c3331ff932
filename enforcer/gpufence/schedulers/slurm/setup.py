"""What a slurmd has loaded. Its files can be ahead of it, so they are read once for each load."""

import asyncio
import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath

from gpufence_hooks.slurm import SlurmError
from gpufence_hooks.slurm.conf import Conf
from gpufence_hooks.slurm.slurmd import Slurmd, Version, parse_version

from ... import files, paths
from ...errors import RefusedError, SchedulerError
from ...gpu import Gpu
from ...node import processes
from ...node.cgroups import Hierarchy
from .. import tools
from . import gres
from .controller import Controller
from .steps import SCOPE

# The first release that does each.
_EXECUTES_ANEW_TO_RECONFIGURE = (23, 11)
_CAN_LEAVE_CGROUPS_ALONE = (24, 5)
_NAMES_CGROUPS_BY_SLUID = (26, 5)

_LISTING_SECONDS = 120  # NVML's detection wakes every GPU
_DEFAULT_KILL_WAIT = 30


@dataclass(frozen=True)
class Setup:
    devices: gres.DeviceList
    scope: str | None  # the cgroup above its jobs
    names_by_sluid: bool
    constrains_devices: bool
    kill_wait: int
    flaw: str | None  # why it cannot run a fenced job

    def job_cgroup(self, job_id: str, sluid: str) -> str:
        if self.flaw:
            raise RefusedError(self.flaw)
        if self.names_by_sluid and not sluid:
            raise RefusedError("this Slurm names cgroups by SLUID, and gave no SLURM_JOB_SLUID")
        return f"{self.scope}/{sluid if self.names_by_sluid else f'job_{job_id}'}"

    def gpus_at(self, positions: Iterable[int], gpus: Sequence[Gpu]) -> dict[int, Gpu]:
        """In the node's order. Raises RefusedError rather than guess."""
        found = ((each, gres.resolve(each, self.devices, gpus)) for each in positions)
        own = [(position, gpu) for position, gpu in found if gpu]
        return dict(sorted(own, key=lambda each: gpus.index(each[1])))


@dataclass(frozen=True)
class _Entry:
    load: str
    watched_files: list[str]  # of a slurmd that shows no sign of a new load
    setup: Setup


class Setups:
    """By node. They are kept over a restart of the daemon."""

    def __init__(self, hierarchy: Hierarchy, may_save: bool) -> None:
        self._hierarchy = hierarchy
        self._may_save = may_save
        self._entries = _saved()
        self._one_at_a_time = asyncio.Lock()

    def last_known(self, node: str) -> Setup | None:
        return self._entries[node].setup if node in self._entries else None

    async def of(self, slurmd: Slurmd, node: str) -> Setup:
        async with self._one_at_a_time:
            entry = self._entries.get(node)
            if not entry or entry.load != _load_of(slurmd, entry.watched_files):
                try:
                    entry = await self._read(slurmd, node)
                except SlurmError as error:
                    raise SchedulerError(str(error)) from error
                self._keep(node, entry)
            return entry.setup

    def _keep(self, node: str, entry: _Entry) -> None:
        self._entries[node] = entry
        if self._may_save:
            with contextlib.suppress(OSError):
                text = json.dumps({node: asdict(each) for node, each in self._entries.items()})
                files.replace(paths.SLURM_SETUPS, f"{text}\n", 0o600)

    async def _read(self, slurmd: Slurmd, node: str) -> _Entry:
        slurm = slurmd.slurm
        version = parse_version(await tools.run(slurm.tool("slurmd"), ["-V"], slurm.environment))
        path = await asyncio.to_thread(slurm.find_conf)
        conf, cgroup_conf = await asyncio.to_thread(read_confs, path)
        files = []
        if version < _EXECUTES_ANEW_TO_RECONFIGURE:
            files = [str(each) for each in path.parent.glob("*.conf")]
        load = _load_of(slurmd, files)
        devices = await _list_devices(slurmd, node, path, version)
        await _check_count(slurmd, node, devices)
        scope = self._scope(slurmd, node, cgroup_conf.last("CgroupSlice", "system.slice"))
        setup = Setup(
            devices=devices,
            scope=scope,
            names_by_sluid=version >= _NAMES_CGROUPS_BY_SLUID
            and not cgroup_conf.is_on("CgroupJobIdPaths"),
            constrains_devices=constrains_devices(conf, cgroup_conf),
            kill_wait=int(wait)
            if (wait := conf.last("KillWait")).isdecimal()
            else _DEFAULT_KILL_WAIT,
            flaw=flaw_in(conf) or (None if scope else f"slurmd has no {SCOPE}: it needs cgroup v2"),
        )
        return _Entry(load, files, setup)

    def _scope(self, slurmd: Slurmd, node: str, slice_name: str) -> str | None:
        """It is slurmd's home, unless systemd started slurmd. Then it is in a slice beside init."""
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


def read_confs(slurm_conf: Path) -> tuple[Conf, Conf]:
    cgroup_conf = slurm_conf.with_name("cgroup.conf")
    return Conf(slurm_conf), Conf(cgroup_conf if cgroup_conf.exists() else None)


def _parent_cgroup(pid: int) -> PurePosixPath:
    process = processes.identify(pid)
    return PurePosixPath(processes.cgroup_path(process) if process else "/").parent


def _load_of(slurmd: Slurmd, watched_files: list[str]) -> str:
    """Under -D a reconfiguration keeps the pid, but each exec gets new addresses."""
    signs: list[object] = [processes.identify(slurmd.pid)]
    with contextlib.suppress(OSError):
        signs.append(Path(f"/proc/{slurmd.pid}/auxv").read_bytes())
        signs += [os.stat(file).st_ctime_ns for file in watched_files]
    return hashlib.sha256(repr(signs).encode()).hexdigest()


async def _list_devices(slurmd: Slurmd, node: str, conf: Path, version: Version) -> gres.DeviceList:
    with contextlib.ExitStack() as stack:
        if version >= _CAN_LEAVE_CGROUPS_ALONE:
            conf = stack.enter_context(_with_cgroups_disabled(conf))
        slurm = slurmd.slurm._replace(conf=conf)
        arguments = ["-G", "-N", node, *slurmd.dynamic]
        output = await tools.run(
            slurm.tool("slurmd"),
            arguments,
            slurm.environment,
            _LISTING_SECONDS,
            answers_on_stderr=True,
        )
    return gres.parse(output)


@contextlib.contextmanager
def _with_cgroups_disabled(conf: Path) -> Iterator[Path]:
    """Even to print a list, slurmd would enable controllers in our cgroup, and reset its limits.

    It reads the cgroup.conf beside slurm.conf, so this mirrors the way there with links. Relative
    includes work as they did.
    """
    replaced = conf.parent.resolve() / "cgroup.conf"
    with tempfile.TemporaryDirectory(prefix="gpufence-slurm-") as top:
        for kept_out in (*reversed(replaced.parents[:-1]), replaced):
            mirror = Path(f"{top}{kept_out.parent}")
            mirror.mkdir(exist_ok=True)
            for name in set(os.listdir(kept_out.parent)) - {kept_out.name}:
                (mirror / name).symlink_to(kept_out.with_name(name))
        (mirror / replaced.name).write_text("CgroupPlugin=disabled\n")
        yield mirror / conf.name


async def _check_count(slurmd: Slurmd, node: str, devices: gres.DeviceList) -> None:
    """If detection has lost a GPU since slurmd started, every later position has moved."""
    try:
        offered, _ = await Controller(slurmd.slurm).node_use(node)
    except SchedulerError:
        return
    if offered.amount != len(devices.files):
        raise SchedulerError(
            f"Slurm counts {offered.amount} GPUs on {node}, and slurmd -G lists "
            f"{len(devices.files)} with a file"
        )


def _saved() -> dict[str, _Entry]:
    entries = {}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        for node, record in json.loads(paths.SLURM_SETUPS.read_bytes()).items():
            setup = record["setup"] | {"devices": gres.DeviceList(*record["setup"]["devices"])}
            entries[node] = _Entry(**(record | {"setup": Setup(**setup)}))
    return entries
