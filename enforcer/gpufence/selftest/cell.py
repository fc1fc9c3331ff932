"""A fenced cgroup of selftest's own, and the children that run in it."""

import asyncio
import contextlib
import json
import os
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any

from ..errors import NodeError
from ..fence import trial
from ..gpu import Device
from ..model import Cgroup
from ..node import inventory, linux, members, processes, python, workers
from ..node.cgroups import Hierarchy
from ..timeouts import wait_for
from ..verify import settings

_NAME = "gpufence-selftest-"
_ANSWER_SECONDS = 120  # without persistence mode, a GPU is slow to wake
_CAP_SYS_ADMIN = 21
# It must count as the host does, and become no client of a job's MPS server.
_FOR_CUDA = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_MPS_PIPE_DIRECTORY": "/nonexistent"}


class Cell:
    """Its children stay root, so the node's own guard lets them be, and only ours denies them."""

    def __init__(
        self, hierarchy: Hierarchy, cgroup: Cgroup, grant: Callable[[Iterable[Device]], None]
    ) -> None:
        self._hierarchy, self._cgroup, self.grant = hierarchy, cgroup, grant

    @classmethod
    @contextlib.contextmanager
    def made(cls, hierarchy: Hierarchy) -> Iterator["Cell"]:
        me = processes.identify(os.getpid())
        assert me
        home = processes.cgroup_path(me).rstrip("/")
        for left in list(hierarchy.descendants(home or "/", 1)):  # by a run that was killed
            pid = left.path.removeprefix(f"{home}/{_NAME}")
            if pid.isdecimal() and (int(pid) == me.pid or not processes.identify(int(pid))):
                hierarchy.remove(left)
        cgroup = hierarchy.create(f"{home}/{_NAME}{me.pid}")
        try:
            fenced = (*inventory.fenced_ranges(settings().amd_gpus), *_roots_own())
            with trial.guarding(hierarchy, cgroup, fenced) as grant:
                yield cls(hierarchy, cgroup, grant)
        finally:
            members.kill_all(hierarchy, cgroup)
            hierarchy.remove(cgroup)

    async def ask(self, *task: str, variables: Mapping[str, str] | None = None) -> dict[str, Any]:
        async with self.running(*task, variables=variables) as (_, answer):
            return answer

    @contextlib.asynccontextmanager
    async def running(
        self, *task: str, variables: Mapping[str, str] | None = None
    ) -> AsyncIterator[tuple[Process, dict[str, Any]]]:
        """Yields a child and its answer. Raises NodeError if it gives none."""
        own = {name: value for name, value in os.environ.items() if not _picks_gpus(name)}
        child = await asyncio.create_subprocess_exec(
            *python.command("gpufence.selftest.worker", *task),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            cwd="/",
            env=own | _FOR_CUDA | dict(variables or {}),
            preexec_fn=self._enter,
        )
        try:
            yield child, await _answer_of(child)
        finally:
            await workers.stop(child)

    def _enter(self) -> None:
        self._hierarchy.join(self._cgroup)
        linux.drop_capability(_CAP_SYS_ADMIN)  # with it, NVIDIA's driver skips its own checks


def _roots_own() -> list[inventory.DeviceRange]:
    """A job cannot open the capability that configures MIG, which shows every instance."""
    with contextlib.suppress(OSError):
        device = os.stat("/dev/nvidia-caps/nvidia-cap1").st_rdev
        return [inventory.DeviceRange(os.major(device), os.minor(device), os.minor(device))]
    return []


def _picks_gpus(variable: str) -> bool:
    return variable.endswith(("_VISIBLE_DEVICES", "_DEVICE_ORDINAL", "_DEVICE_ORDER"))


async def _answer_of(child: Process) -> dict[str, Any]:
    async def read() -> dict[str, Any]:
        assert child.stdout
        async for line in child.stdout:
            with contextlib.suppress(ValueError):  # the libraries print warnings of their own
                if isinstance(answer := json.loads(line), dict):
                    return answer
        raise NodeError(f"the test's process died, with status {await child.wait()}")

    try:
        return await wait_for(read(), _ANSWER_SECONDS)
    except asyncio.TimeoutError:
        raise NodeError(f"the test's process gave no answer in {_ANSWER_SECONDS} s") from None
