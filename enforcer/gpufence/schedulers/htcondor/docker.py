"""The cgroup that a Docker universe job is leased, and how to find a starter's container."""

import contextlib
import os
import re
import shlex
from pathlib import PurePosixPath
from typing import NamedTuple

from gpufence_hooks.tools import ToolError, run

from ... import files, gpulist, paths, store
from ...errors import RefusedError
from ...model import Cgroup, Lease, ProcessId
from ...node import containers, engines, processes
from ...node.cgroups import Hierarchy
from ..tools import ANSWER_SECONDS

DRIVERS = ("cgroupfs", "systemd")
CONTAINER_NAME = re.compile(r"HTCJob\d+_\d+_.*_PID(\d+)")
SAVED_CLIENT = paths.STATE / "htcondor-docker"

_OUR_CGROUP = re.compile(r"[/-]gpufence_\w+_PID(\d{1,9})(\.slice)?\Z")
_PLAIN_PATH = re.compile(r"[!-~]+")
_SLICE = re.compile(r"(-|[^/-]+(-[^/-]+)*)\.slice")


class Parent(NamedTuple):
    """The cgroup below which a job's container is to run."""

    path: str
    is_slice: bool  # systemd makes it, and Docker takes its name in place of its path

    @property
    def option(self) -> str:
        return f"--cgroup-parent={PurePosixPath(self.path).name if self.is_slice else self.path}"


def save_client(client: str) -> None:
    """The wrapper goes by this file where HTCondor's configuration does not name the site's own."""
    with contextlib.suppress(OSError):
        if client and not (SAVED_CLIENT.exists() and SAVED_CLIENT.read_text() == f"{client}\n"):
            store.make_state_directory()
            files.replace(SAVED_CLIENT, f"{client}\n", 0o644, durable=True)


def parent_for(starter: ProcessId, slot: str, driver: str, extra_arguments: str) -> Parent:
    """Chooses a cgroup below where the container would have gone, so the site's limits hold."""
    own = "gpufence_{}_PID{}".format(re.sub(r"\W", "_", slot), starter.pid)
    chosen = [*engines.docker_setting("cgroup-parent"), *sites_parents(extra_arguments)]
    above = chosen[-1] if chosen and chosen[-1] else None
    is_usable = _SLICE.fullmatch if driver == "systemd" else _PLAIN_PATH.fullmatch
    if above and not (is_usable(above) and _PLAIN_PATH.fullmatch(above)):
        raise RefusedError(
            f"Docker's {driver} driver cannot use the site's cgroup parent {above!r}"
        )
    if driver == "systemd":
        words = [*filter(None, (above or "system").removesuffix(".slice").split("-")), own]
        slices = (f"/{'-'.join(words[: at + 1])}.slice" for at in range(len(words)))
        return Parent("".join(slices), is_slice=True)
    above = above or "/docker"
    start = "/" if above.startswith("/") else _beside_dockerd()
    return Parent(os.path.normpath(f"{start}/{above}/{own}").replace("//", "/"), is_slice=False)


def sites_parents(extra_arguments: str) -> list[str]:
    """DOCKER_EXTRA_ARGUMENTS is plain words, or is in double quotes and quotes with single ones."""
    words = extra_arguments.split()
    if quoted := re.fullmatch(r'\s*"(.*)"\s*', extra_arguments, re.S):
        lexer = shlex.shlex(quoted[1], posix=True)
        lexer.whitespace_split, lexer.quotes, lexer.escape, lexer.commenters = True, "'", "", ""
        with contextlib.suppress(ValueError):  # HTCondor refuses it too
            words = list(lexer)
    return engines.option_values(words, "--cgroup-parent")


def _beside_dockerd() -> str:
    """Where the cgroupfs driver begins a relative path."""
    process = engines.dockerd()
    return os.path.dirname(processes.cgroup_path(process)) if process else "/system.slice"


def make(hierarchy: Hierarchy, parent: Parent) -> Cgroup:
    """systemd takes a slice's directory for its own, so it must be the one to make it."""
    if parent.is_slice:
        try:
            _systemctl("start", parent.path)
        except ToolError as error:
            raise RefusedError(f"cannot make {parent.path} for the container: {error}") from error
    else:
        hierarchy.directory(parent.path).mkdir(parents=True, exist_ok=True)
    return hierarchy.look_up(parent.path)


def remove(hierarchy: Hierarchy, cgroup: Cgroup) -> bool:
    """An empty slice stays loaded until it is stopped. Returns whether the cgroup is gone."""
    if cgroup.path.endswith(".slice") and not hierarchy.is_populated(cgroup):
        try:
            _systemctl("stop", cgroup.path)
        except ToolError:
            return False
    return hierarchy.remove(cgroup)


def _systemctl(verb: str, slice_path: str) -> None:
    run("systemctl", [verb, "--", PurePosixPath(slice_path).name], os.environ, ANSWER_SECONDS)


def is_ours(cgroup_path: str) -> bool:
    return bool(_OUR_CGROUP.search(cgroup_path))


def starter_of(cgroup_path: str) -> ProcessId | None:
    """Returns the process that one of our cgroups is named after."""
    found = _OUR_CGROUP.search(cgroup_path)
    return processes.identify(int(found[1])) if found else None


def options(lease: Lease, parent: Parent, variables: dict[str, str] | None) -> list[str]:
    """What `docker create` needs. `variables` is None for a job that is not fenced."""
    if variables is None:
        return [parent.option]
    # HTCondor takes the n of CUDAn for a minor, and passes no device for a MIG instance.
    own = (file.path for gpu in lease.gpus for file in gpu.files if gpu.amd or file not in gpu.drm)
    devices = [f"--device={path}" for path in dict.fromkeys(own) if os.path.exists(path)]
    settings = [f"{name}={value}" for name, value in variables.items()]
    if gpulist.ROCM in variables:
        settings += ("HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")  # with no value, it is unset
    return [parent.option, *devices, *(f"--env={each}" for each in settings)]


def pass_weight_up(hierarchy: Hierarchy, cgroup: Cgroup) -> None:
    """Gives our cgroup its container's share of the CPU, which counts only among siblings."""
    for container in hierarchy.descendants(cgroup.path, 1):
        weight = hierarchy.read(container, "cpu.weight")
        if containers.ids_in(container.path) and weight not in (
            "",
            hierarchy.read(cgroup, "cpu.weight"),
        ):
            hierarchy.write(cgroup, "cpu.weight", weight)


def attached_container(child: ProcessId, starter: ProcessId) -> str | None:
    """Returns the container's name, if a starter's child is its `docker start -a`."""
    words = processes.command_line(child)
    found = CONTAINER_NAME.fullmatch(words[-1]) if words[-3:-1] == ["start", "-a"] else None
    return found[0] if found and int(found[1]) == processes.pid_in_own_namespace(starter) else None


def cgroup_of(hierarchy: Hierarchy, known: engines.Engines, name: str) -> Cgroup | None:
    """Returns the cgroup to lease for a container that runs: ours around it, or else its own."""
    ids = (each.id for each in known.containers() if each.name == name)
    own = next(filter(None, (containers.find_cgroup(hierarchy, each) for each in ids)), None)
    if own and is_ours(above := os.path.dirname(own.path)):
        return hierarchy.look_up(above)
    return own
