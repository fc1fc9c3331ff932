"""Processes, named so that a reused pid is never taken for them."""

import contextlib
import os
import pwd
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .. import files
from ..errors import printable
from ..model import ProcessId
from . import linux

# In /proc/PID/stat, counted from the state.
_PARENT, _FLAGS, _THREADS, _STARTED, _VIRTUAL_BYTES = 1, 6, 17, 19, 20
_PF_EXITING = 0x4
_REAL_UID_0 = b"\nUid:\t0\t"  # the kernel escapes a newline in the name above it
_LINKS_WITH_ONE_THREAD = 3


class Credentials(NamedTuple):
    """A process's user and group ids."""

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


def is_exiting(thread: int) -> bool:
    """Whether a thread has begun to exit, and may not yet have closed its files."""
    fields = _stat(thread)
    return bool(fields) and fields[0] not in "ZX" and bool(int(fields[_FLAGS]) & _PF_EXITING)


def has_memory(thread: int) -> bool:
    """An exiting thread gives up its mappings first, and its descriptors next."""
    return _stat(thread)[_VIRTUAL_BYTES : _VIRTUAL_BYTES + 1] not in ([], ["0"])


def is_stopped(thread: int) -> bool:
    return _stat(thread)[:1] in (["T"], ["t"])


def activity(thread: int) -> tuple[bytes, ...] | None:
    """Changes whenever a thread has run. None while it runs, waits for a core, or is gone."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        if b"\nState:\tR" not in (status := files.read(f"/proc/{thread}/status")):
            return tuple(re.findall(rb"voluntary_ctxt_switches:\s*(\d+)", status))
    return None


def threads(pid: int) -> list[int]:
    try:
        if os.stat(directory := f"/proc/{pid}/task").st_nlink == _LINKS_WITH_ONE_THREAD:
            return [pid]
        return [int(name) for name in os.listdir(directory)]
    except (FileNotFoundError, ProcessLookupError):
        return []


def is_dying(process: ProcessId) -> bool:
    """Whether a process will never run its own code again."""
    return all(map(_is_doomed, threads(process.pid))) or not is_alive(process)


def _is_doomed(thread: int) -> bool:
    try:
        status = files.read(f"/proc/{thread}/status")
    except (FileNotFoundError, ProcessLookupError):
        return True
    pending = re.findall(rb"^S(?:ig|hd)Pnd:\s*(\w+)", status, re.M)
    if any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in pending):
        return True
    fields = _stat(thread)
    return not fields or bool(int(fields[_FLAGS]) & _PF_EXITING)


def ticks_now() -> int:
    """Returns the time on the clock of ProcessId.started."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


def seconds_since(ticks: int) -> float:
    return (ticks_now() + 1 - ticks) / os.sysconf("SC_CLK_TCK")


def everyone() -> Iterator[ProcessId]:
    return filter(None, (identify(int(name)) for name in os.listdir("/proc") if name.isdecimal()))


def ancestors(process: ProcessId) -> Iterator[ProcessId]:
    """Yields a process's parent, then that one's parent, and so on."""
    while (fields := _stat(process.pid)) and int(fields[_STARTED]) == process.started:
        parent = identify(int(fields[_PARENT]))
        # Had the parent died and its pid been reused, the child would have a new parent by now.
        if parent is None or _stat(process.pid)[_PARENT : _PARENT + 1] != [fields[_PARENT]]:
            return
        yield parent
        process = parent


def program(process: ProcessId) -> Path | None:
    try:
        # Not psutil's exe(), which falls back on the command line.
        executable = os.readlink(f"/proc/{process.pid}/exe")
    except OSError:
        return None
    # An upgrade replaces the file under a running daemon.
    return Path(executable.removesuffix(" (deleted)")) if is_alive(process) else None


def root_program(process: ProcessId) -> Path | None:
    """Returns a process's executable if its real uid is 0. A user can forge neither."""
    try:
        is_roots = _REAL_UID_0 in files.read(f"/proc/{process.pid}/status")
    except OSError:
        return None
    return program(process) if is_roots else None


def children(process: ProcessId) -> list[ProcessId]:
    import psutil  # here, because the scanner and most commands can start without it

    try:
        found = [identify(child.pid) for child in psutil.Process(process.pid).children()]
    except psutil.Error:
        return []
    return [child for child in found if child]


def child_pids(process: ProcessId) -> set[int]:
    """Quick, but it can miss some: those of other threads, or all on a kernel without that file."""
    with contextlib.suppress(OSError):
        return set(map(int, files.read(f"/proc/{process.pid}/task/{process.pid}/children").split()))
    return set()


def node_memory_in_use() -> int:
    import psutil

    memory = psutil.virtual_memory()
    return int(memory.total - memory.available)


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


def v1_cgroup_path(process: ProcessId, controller: str) -> str | None:
    lines = (line.split(":", 2) for line in _read(process, "cgroup").splitlines())
    return next((each[2] for each in lines if each[1:2] == [controller]), None)


def credentials(process: ProcessId) -> Credentials:
    status = _status(process)
    return Credentials(*(tuple(map(int, status[key].split())) for key in ("Uid", "Gid", "Groups")))


def pid_in_own_namespace(process: ProcessId) -> int:
    return int(_status(process).get("NSpid", str(process.pid)).split()[-1])


def command_name(process: ProcessId) -> str:
    return printable(_read(process, "comm").strip())


def describe(process: ProcessId) -> str:
    try:
        return f"pid {process.pid} ({command_name(process)})"
    except ProcessLookupError:
        return f"pid {process.pid}"


def user_name(uid: int) -> str:
    """Returns a uid's name, or else its number. It can block on a directory service."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def open_pidfd(process: ProcessId) -> int | None:
    """None if it has exited."""
    try:
        fd = linux.pidfd_open(process.pid)
    except OSError:
        if is_alive(process):
            raise
        return None
    if is_alive(process):
        return fd
    os.close(fd)
    return None


def kill(process: ProcessId, number: int = signal.SIGKILL) -> None:
    if (fd := open_pidfd(process)) is not None:
        with contextlib.suppress(ProcessLookupError), open(fd, "rb", buffering=0):
            linux.pidfd_send_signal(fd, number)


def _stat(pid: int) -> list[str]:
    try:
        return files.read(f"/proc/{pid}/stat").rpartition(b")")[2].decode().split()
    except (FileNotFoundError, ProcessLookupError):
        return []


def _status(process: ProcessId) -> dict[str, str]:
    lines = (line.partition(":") for line in _read(process, "status").split("\n"))
    return {key: value for key, _, value in lines}


def _read(process: ProcessId, name: str) -> str:
    """Raises ProcessLookupError unless the text is this very process's."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        text = os.fsdecode(files.read(f"/proc/{process.pid}/{name}"))
        if is_alive(process):
            return text
    raise ProcessLookupError(f"process {process.pid} has exited")
