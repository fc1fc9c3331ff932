"""Asks the kernel what a process can open, through a child with its cgroup and its ids.

The child calls access(2), which passes every device program but never reaches the driver.
"""

import json
import os
import select
import signal
from collections.abc import Sequence
from typing import NoReturn

from ..errors import NodeError, describe
from ..model import Cgroup
from . import children, linux
from .cgroups import Hierarchy
from .processes import Credentials

_TIMEOUT_SECONDS = 5


def probe(
    hierarchy: Hierarchy, cgroup: Cgroup, credentials: Credentials, devices: Sequence[str]
) -> dict[str, int]:
    """The errno that each device gives: 0 if it can be opened."""
    if hierarchy.is_frozen(cgroup):
        raise NodeError(f"cannot probe cgroup {cgroup.path} while it is frozen")
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        _report(writer, hierarchy, cgroup, credentials, devices)
    os.close(writer)
    try:
        ready = select.select([reader], [], [], _TIMEOUT_SECONDS)[0]
        report = os.read(reader, 1 << 16) if ready else b""
    finally:
        os.close(reader)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    answer = json.loads(report) if report else "the probe gave no answer"
    if isinstance(answer, str):
        raise NodeError(f"cannot probe cgroup {cgroup.path}: {answer}")
    return dict(zip(devices, answer, strict=True))


def _report(
    writer: int, hierarchy: Hierarchy, cgroup: Cgroup, ids: Credentials, devices: Sequence[str]
) -> NoReturn:
    try:
        # It is about to take a user's ids, and must not take root's descriptors along.
        children.close_descriptors(first=0, keep=writer)
        answer: list[int] | str
        try:
            hierarchy.join(cgroup)
            os.setgroups(ids.groups)
            os.setresgid(*ids.gids[:3])
            os.setresuid(*ids.uids[:3])
            linux.set_filesystem_ids(ids.uids[3], ids.gids[3])
            answer = [_access(device) for device in devices]
        except (OSError, NodeError) as error:
            answer = describe(error)
        os.write(writer, json.dumps(answer).encode())
    finally:
        os._exit(0)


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
