"""Finds who has a GPU open or mapped. It goes by device numbers: a file can have any name.

Run it in a child. Looking at a stuck process can leave the thread that looks just as stuck.
"""

import contextlib
import errno
import os
import re
import threading
from collections import deque
from collections.abc import Collection

from .. import files
from ..gpu import Device
from ..model import Holder
from . import linux, processes

_STALL_SECONDS = 1
_USUAL_PASSES, _MOST_PASSES = 8, 32
_MAPPED_FILE = re.compile(rb"000 (\w+:\w+ [1-9].*)")  # after the offset: filesystem, inode, path
_MAPPING = re.compile(rb"^(\w+)-(\w+) \S+ \w+" + _MAPPED_FILE.pattern, re.M)
_OPEN_FLAGS = re.compile(rb"^flags:\s*(\d+)", re.M)
_GONE = (FileNotFoundError, ProcessLookupError)
_OUR_OWN_TROUBLE = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Scanner:
    """Keep one for all scans: it remembers who is stuck, and loses no second thread to them."""

    def __init__(self) -> None:
        self._stalled: dict[int, _Look] = {}

    def scan(self, devices: Collection[Device]) -> list[Holder]:
        self._stalled = {pid: look for pid, look in self._stalled.items() if not look.done}
        earlier = list(self._stalled.values())
        mapped: dict[bytes, Device | None] = {}
        looks: list[_Look] = []
        seen = set(map(str, (os.getpid(), *self._stalled)))
        # A process that we have not seen in time may have left its descriptors to a child.
        for number in range(1, _MOST_PASSES + 1):
            names = set(os.listdir("/proc")) - seen
            seen |= names
            pids = sorted(map(int, filter(str.isdecimal, names)), reverse=True)  # newest first
            latest = self._look_at(deque(_Look(pid, devices, mapped) for pid in pids))
            looks += latest
            has_missed = any(look.came_too_late for look in latest)
            if not latest or (number >= _USUAL_PASSES and not has_missed):
                break
        for look in looks:
            if look.failure:
                raise look.failure
        return list(filter(None, (look.outcome() for look in (*earlier, *looks))))

    def _look_at(self, queue: "deque[_Look]") -> list["_Look"]:
        """When a thread stalls, the next one takes the queue over."""
        looks = list(queue)
        threads = []
        while queue:
            threads.append(threading.Thread(target=_work_through, args=(queue,), daemon=True))
            threads[-1].start()
            _join_unless_stalled(threads[-1], looks)
        # A thread that only lacked the CPU is not stuck.
        for thread in threads:
            _join_unless_stalled(thread, looks)
        self._stalled.update((look.pid, look) for look in looks if not look.done)
        return looks


def _work_through(queue: "deque[_Look]") -> None:
    with contextlib.suppress(IndexError):
        while True:
            queue.popleft().run()


def _join_unless_stalled(thread: threading.Thread, looks: list["_Look"]) -> None:
    steps = -1
    while thread.is_alive() and steps != (steps := sum(look.steps for look in looks)):
        thread.join(_STALL_SECONDS)


class _Look:
    """The scan of one process."""

    def __init__(
        self, pid: int, wanted: Collection[Device], mapped: dict[bytes, Device | None]
    ) -> None:
        self.pid = pid
        self.steps = 0
        self.done = False
        self.failure: Exception | None = None
        self.came_too_late = False
        self._holder: Holder | None = None
        self._wanted = wanted
        self._files = mapped  # what each mapped file is: most processes map the same ones
        self._found: list[Device] = []
        self._is_unreadable = False
        self._has_exiting_thread = False

    def run(self) -> None:
        try:
            threads = processes.threads(self.pid)
            for number, thread in enumerate(threads):
                self.steps += 1
                if number == 0 or not linux.share_descriptors(threads[0], thread):
                    self._read_descriptors(thread)
            # Threads share their mappings, but one that has exited shows none.
            for thread in threads:
                if self._read_mappings(thread):
                    break
                self._has_exiting_thread |= processes.is_exiting(thread)
            else:
                self.came_too_late = True
        except Exception as error:
            # One odd process must not fail the scan, which every handover waits for.
            self._is_unreadable = True
            if not isinstance(error, OSError) or error.errno in _OUR_OWN_TROUBLE:
                self.failure = error
        try:
            self._holder = self._describe(self._is_unreadable)  # at once, while it is there
        except Exception as error:
            self.failure = error
        self.came_too_late |= bool(self._found) and (not self._holder or self._holder.dying)
        self.done = True

    def outcome(self) -> Holder | None:
        return self._holder if self.done else self._describe(opaque=True)

    def _describe(self, opaque: bool) -> Holder | None:
        is_of_interest = self._found or opaque or self._has_exiting_thread
        process = processes.identify(self.pid) if is_of_interest else None
        if process is None:
            return None
        dying = processes.is_dying(process)
        opaque |= dying and self._has_exiting_thread
        if not self._found and not opaque:
            return None
        try:
            uids = processes.credentials(process).uids
            command = processes.command_name(process)
            try:
                cgroup = processes.cgroup_path(process).removesuffix(" (deleted)")
            except OSError as error:
                if error.errno != errno.ENAMETOOLONG:
                    raise
                cgroup = "?"
        except ProcessLookupError:
            return None
        devices = tuple(sorted(set(self._found)))
        return Holder(process, command, (uids[0], uids[3]), cgroup, devices, dying, opaque)

    def _read_descriptors(self, thread: int) -> None:
        descriptors = 0
        with contextlib.suppress(*_GONE):
            for count, devices in linux.open_devices(thread):
                self.steps += 1
                descriptors += count
                for fd, device in devices:
                    if device in self._wanted and not _is_path_only(thread, fd):
                        self._found.append(device)
        if not descriptors:
            self._has_exiting_thread |= processes.is_exiting(thread)

    def _read_mappings(self, thread: int) -> bool:
        text = b""
        with contextlib.suppress(*_GONE):
            text = files.read(f"/proc/{thread}/maps")
            mapped = set(_MAPPED_FILE.findall(text))
            if unknown := mapped.difference(self._files):
                self._identify(thread, text, unknown)
            devices = filter(None, map(self._files.get, mapped))
            self._found += [device for device in devices if device in self._wanted]
        return bool(text)

    def _identify(self, thread: int, maps: bytes, unknown: set[bytes]) -> None:
        spans = {file: f"{int(a, 16):x}-{int(b, 16):x}" for a, b, file in _MAPPING.findall(maps)}
        directory = os.open(f"/proc/{thread}/map_files", os.O_DIRECTORY)
        try:
            for file in unknown & spans.keys():
                self.steps += 1
                with contextlib.suppress(OSError):  # unmapped since: another process may still tell
                    self._files[file] = linux.character_device(directory, spans[file].encode())
        finally:
            os.close(directory)


def _is_path_only(thread: int, descriptor: int) -> bool:
    """O_PATH never reached the driver."""
    with contextlib.suppress(*_GONE):
        flags = _OPEN_FLAGS.search(files.read(f"/proc/{thread}/fdinfo/{descriptor}"))
        return bool(flags and int(flags[1], 8) & os.O_PATH)
    return False
