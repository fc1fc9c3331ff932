"""Processes, named so that a reused pid is never taken for them."""

import contextlib
import os
import pwd
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from ..errors import printable
from ..model import ProcessId

_PARENT, _THREADS, _STARTED = 1, 17, 19  # in /proc/PID/stat, counted from the state


class Credentials(NamedTuple):
    uids: tuple[int, ...]  # real, effective, saved, filesystem
    gids: tuple[int, ...]
    groups: tuple[int, ...]


def identify(pid: int) -> ProcessId | None:
    """None if there is no such process, or only its zombie."""
    fields = _stat(pid)
    # A leader that left its threads running is a zombie too, and very much alive.
    if not fields or (fields[0] in "ZX" and int(fields[_THREADS]) <= 1):
        return None
    return ProcessId(pid, int(fields[_STARTED]))


def is_alive(process: ProcessId) -> bool:
    return identify(process.pid) == process


def ancestors(process: ProcessId) -> Iterator[ProcessId]:
    """From its parent upwards."""
    while (fields := _stat(process.pid)) and int(fields[_STARTED]) == process.started:
        parent = identify(int(fields[_PARENT]))
        # Had the parent died and its pid been reused, the child would have a new parent by now.
        if parent is None or _stat(process.pid)[_PARENT : _PARENT + 1] != [fields[_PARENT]]:
            return
        yield parent
        process = parent


def root_program(process: ProcessId) -> Path | None:
    """Its executable, if its real uid is 0. Unlike its name, a user can forge neither."""
    try:
        handle = psutil.Process(process.pid)
        if handle.uids().real != 0:
            return None
        # Not psutil's exe(), which falls back on the command line.
        executable = os.readlink(f"/proc/{process.pid}/exe")
    except (psutil.Error, FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    # An upgrade replaces the file under a running daemon.
    return Path(executable.removesuffix(" (deleted)")) if is_alive(process) else None


def children(process: ProcessId) -> list[ProcessId]:
    try:
        found = [identify(child.pid) for child in psutil.Process(process.pid).children()]
    except psutil.Error:
        return []
    return [child for child in found if child]


def command_line(process: ProcessId) -> list[str]:
    return _read(process, "cmdline").split("\0")[:-1]


def environment_variable(process: ProcessId, name: str) -> str | None:
    entries = (entry.partition("=") for entry in _read(process, "environ").split("\0"))
    return next((value for key, _, value in entries if key == name), None)


def cgroup_path(process: ProcessId) -> str:
    for line in _read(process, "cgroup").split("\n"):
        if line.startswith("0::"):
            return line.removeprefix("0::")
    return "/"  # the kernel lists cgroup2 only once it has been mounted


def credentials(process: ProcessId) -> Credentials:
    status = _status(process)
    return Credentials(*(tuple(map(int, status[key].split())) for key in ("Uid", "Gid", "Groups")))


def pid_in_own_namespace(process: ProcessId) -> int:
    return int(_status(process).get("NSpid", str(process.pid)).split()[-1])


def describe(process: ProcessId) -> str:
    try:
        return f"pid {process.pid} ({printable(_read(process, 'comm').strip())})"
    except ProcessLookupError:
        return f"pid {process.pid}"


def user_name(uid: int) -> str:
    """It can block on a directory service."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def open_pidfd(process: ProcessId) -> int | None:
    """None if it has exited."""
    try:
        fd = os.pidfd_open(process.pid)
    except OSError:
        if is_alive(process):
            raise
        return None
    if is_alive(process):
        return fd
    os.close(fd)
    return None


def kill(process: ProcessId) -> None:
    if (fd := open_pidfd(process)) is not None:
        with contextlib.suppress(ProcessLookupError), open(fd, "rb", buffering=0):
            signal.pidfd_send_signal(fd, signal.SIGKILL)


def _stat(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except (FileNotFoundError, ProcessLookupError):
        return []


def _status(process: ProcessId) -> dict[str, str]:
    lines = (line.partition(":") for line in _read(process, "status").split("\n"))
    return {key: value for key, _, value in lines}


def _read(process: ProcessId, name: str) -> str:
    """Raises ProcessLookupError unless the text is this very process's."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        text = os.fsdecode(Path(f"/proc/{process.pid}/{name}").read_bytes())
        if is_alive(process):
            return text
    raise ProcessLookupError(f"process {process.pid} has exited")
