"""Asks the kernel what a process can open, through a child with its cgroup and its ids.

The child calls access(2), which passes every device program but never reaches the driver.
"""

import contextlib
import json
import os
import re
import select
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from ..errors import NodeError, describe
from ..model import Cgroup
from . import children, linux
from .cgroups import Hierarchy, lineage
from .processes import Credentials

_TIMEOUT_SECONDS = 5
_LEAST_FREE_BYTES = 64 << 20
_AT_ONCE = 64  # each move into a cgroup waits for the kernel, and those waits overlap

Answer = dict[str, int] | str  # each device's errno, which is 0 if it opens; or why there is none


class Probe(NamedTuple):
    """The cgroup and the ids under which a child tries to open the GPUs."""

    cgroup: Cgroup
    credentials: Credentials
    v1_devices: Path | None = None  # on a hybrid host, that controller has its say too
    in_container: bool = False  # it is to have a pid namespace and a root directory of its own


def run_all(
    hierarchy: Hierarchy, probes: Sequence[Probe], devices: Sequence[str], real_gid: int
) -> list[Answer]:
    """`real_gid` marks the children. No permission depends on it."""
    answers: list[Answer] = []
    for first in range(0, len(probes), _AT_ONCE):
        batch = probes[first : first + _AT_ONCE]
        with contextlib.ExitStack() as stack:
            readers = [_start(stack, hierarchy, each, devices, real_gid) for each in batch]
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            answers += [_collect(reader, deadline) for reader in readers]
    return answers


def own_access(devices: Sequence[str]) -> dict[str, int]:
    return {device: _access(device) for device in devices}


def _start(
    stack: contextlib.ExitStack,
    hierarchy: Hierarchy,
    probe: Probe,
    devices: Sequence[str],
    real_gid: int,
) -> int | str:
    """A pipe from the child, or why there is none."""
    if hierarchy.is_frozen(probe.cgroup):
        return "its cgroup is frozen"
    if any(_is_short_of_memory(hierarchy.directory(path)) for path in lineage(probe.cgroup.path)):
        return "it is near its memory limit, which a probe would count against"
    reader, writer = os.pipe()
    stack.callback(os.close, reader)
    child = os.fork()
    if child == 0:
        _report(writer, hierarchy, probe, devices, real_gid)
    os.close(writer)
    stack.callback(os.waitpid, child, 0)
    stack.callback(os.kill, child, signal.SIGKILL)
    return reader


def _is_short_of_memory(cgroup: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):  # no controller, or no limit
        limit, used = (int((cgroup / f"memory.{name}").read_text()) for name in ("max", "current"))
        cached = re.findall(
            r"^(?:in)?active_file (\d+)", (cgroup / "memory.stat").read_text(), re.M
        )
        return limit - used + sum(map(int, cached)) < _LEAST_FREE_BYTES
    return False


def _collect(reader: int | str, deadline: float) -> Answer:
    if isinstance(reader, str):
        return reader
    waiting, report = select.poll(), b""
    waiting.register(reader, select.POLLIN)
    while not report.endswith(b"\n"):
        is_ready = waiting.poll(max(deadline - time.monotonic(), 0) * 1000)
        if not (piece := is_ready and os.read(reader, 1 << 16)):
            return "the probe gave no answer"
        report += piece
    answer: Answer = json.loads(report)
    return answer


def _report(
    writer: int, hierarchy: Hierarchy, probe: Probe, devices: Sequence[str], real_gid: int
) -> NoReturn:
    try:
        # It is about to take a user's ids, and must not take root's descriptors along.
        children.close_descriptors(first=0, keep=writer)
        ids = probe.credentials
        answer: Answer
        try:
            hierarchy.join(probe.cgroup)
            if probe.v1_devices:
                (probe.v1_devices / "cgroup.procs").write_text("0")
            if probe.in_container:
                _become_a_container()
            os.setgroups(ids.groups)
            os.setresgid(*ids.gids[:3])
            with contextlib.suppress(OSError):  # a user namespace may not map it
                os.setresgid(real_gid, -1, -1)
            os.setresuid(*ids.uids[:3])
            linux.set_filesystem_ids(ids.uids[3], ids.gids[3])
            answer = own_access(devices)
        except (OSError, NodeError) as error:
            answer = f"the probe failed: {describe(error)}"
        with open(writer, "w") as pipe:
            print(json.dumps(answer), file=pipe)
    finally:
        os._exit(0)


def _become_a_container() -> None:
    """Only a new process gets the new pid namespace, so this returns in a child."""
    linux.unshare(linux.CLONE_NEWPID | linux.CLONE_NEWNS)
    if child := os.fork():
        os.waitpid(child, 0)
        os._exit(0)
    # The new root has nothing but the host's devices, under their usual names.
    linux.mount("none", Path("/"), flags=linux.MS_REC | linux.MS_PRIVATE)
    linux.mount("tmpfs", Path("/proc"), "tmpfs")
    os.mkdir("/proc/dev")
    linux.mount("/dev", Path("/proc/dev"), flags=linux.MS_BIND | linux.MS_REC)
    os.chroot("/proc")


def _access(device: str) -> int:
    """Either direction is enough to drive a GPU."""
    refusal = 0
    for mode in (os.W_OK, os.R_OK):
        try:
            linux.effective_access(device, mode)
        except OSError as error:
            refusal = error.errno or refusal
        else:
            return 0
    return refusal
