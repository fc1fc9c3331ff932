"""One scan of the node: a sweep by the kernel, then a look at each process that needs more.

Run it in a child. Looking at a stuck process can leave the thread that looks just as stuck.
"""

import errno
import os
from collections import defaultdict, deque
from collections.abc import Callable, Collection

from gpufence_bpf.errors import BpfError

from ..gpu import Device
from ..model import Holder
from ..node import linux, processes
from . import stalls
from .findings import Found, as_holder
from .kernel import KernelScan
from .procfs import ProcReader

_USUAL_PASSES, _MOST_PASSES = 8, 32
_TABLES_REMEMBERED = 8
_OUR_OWN_TROUBLE = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

Reader = Callable[[int], Found]  # of one thread's descriptors, or of its mappings


class Scanner:
    """Keep one for all scans: it remembers who is stuck, and loses no second thread to them."""

    def __init__(self, kernel: KernelScan | None) -> None:
        self._kernel = kernel
        self._stalled: dict[int, _Look] = {}
        self._sweep: _MappingSweep | None = None  # the last one, which may be stuck

    def scan(self, devices: Collection[Device]) -> list[Holder]:
        self._stalled = {pid: look for pid, look in self._stalled.items() if not look.done}
        earlier, readers = list(self._stalled.values()), self._readers(devices)
        looks, seen, present = self._first_looks(devices, *readers)
        # A process that we have not seen in time may have left its descriptors to a child.
        latest = [*looks, *(_Look(pid, *readers) for pid in sorted(present - seen))]
        looks = []
        for number in range(1, _MOST_PASSES + 1):
            seen |= present
            looks += self._run(latest)
            has_missed = any(look.came_too_late for look in latest)
            if not latest or (number >= _USUAL_PASSES and not has_missed):
                break
            present = _listed_pids()
            latest = [_Look(pid, *readers) for pid in sorted(present - seen)]
        for look in looks:
            if look.failure:
                raise look.failure
        return list(filter(None, (look.outcome() for look in (*earlier, *looks))))

    def _readers(self, devices: Collection[Device]) -> tuple[Reader, Reader]:
        kernel = self._kernel
        if kernel and kernel.can_pick_thread and kernel.has_mappings:
            return (
                lambda thread: next(iter(kernel.descriptors(devices, thread).values()), Found()),
                lambda thread: next(iter(kernel.mappings(devices, thread).values()), Found()),
            )
        reader = ProcReader(devices)
        return reader.descriptors, reader.mappings

    def _first_looks(
        self, devices: Collection[Device], descriptors: Reader, mappings: Reader
    ) -> tuple[list["_Look"], set[int], set[int]]:
        """Sweeps the node. Returns what is left to do, and the pids before and after the sweep."""
        kernel = self._kernel
        census = kernel.census() if kernel else None
        if not (kernel and census) or (census.is_costly_to_sweep and kernel.can_pick_thread):
            return [], set(), _listed_pids()
        # Descriptors come first, since a process maps a device before it closes it.
        found = defaultdict(Found, kernel.descriptors(devices))
        mapped = None if census.is_costly_to_sweep else self._sweep_mappings(kernel, devices)
        for pid, more in (mapped or {}).items():
            found[pid].add(more)
        after = kernel.census()
        unusual = census.unusual | after.unusual | {pid for pid in found if found[pid].may_receive}
        for pid in found.keys() & self._stalled.keys():
            self._stalled[pid].found.add(found[pid])
        left = {*found, *unusual, *(census.pids if mapped is None else ())}
        looks = [
            _Look(pid, descriptors, mappings, found[pid])
            if pid in unusual or pid not in census.pids
            else _Look(pid, None, mappings if mapped is None else None, found[pid])
            for pid in sorted(left - {0})  # 0 is a process that was just being reaped
        ]
        return looks, census.pids | left, after.pids

    def _sweep_mappings(
        self, kernel: KernelScan, devices: Collection[Device]
    ) -> dict[int, Found] | None:
        """None if each process must be read by itself, because one of them would stop the sweep."""
        if not kernel.has_mappings or self._stalled or (self._sweep and not self._sweep.done):
            return None
        self._sweep = sweep = _MappingSweep(lambda: kernel.mappings(devices))
        stalls.run_all([sweep.run])
        if sweep.failure:
            raise sweep.failure
        return sweep.found

    def _run(self, looks: list["_Look"]) -> list["_Look"]:
        own = os.getpid()
        looks = [each for each in looks if each.pid != own and each.pid not in self._stalled]
        stalls.run_all(look.run for look in reversed(looks))  # newest first
        self._stalled.update((look.pid, look) for look in looks if not look.done)
        return looks


def _listed_pids() -> set[int]:
    return set(map(int, filter(str.isdecimal, os.listdir("/proc"))))


class _MappingSweep:
    """The iterator's run over every process's mappings."""

    def __init__(self, read: Callable[[], dict[int, Found]]) -> None:
        self._read = read
        self.found: dict[int, Found] | None = None
        self.failure: Exception | None = None
        self.done = False

    def run(self) -> None:
        try:
            self.found = self._read()
        except (BpfError, OSError) as error:
            self.failure = error
        finally:
            self.done = True


class _Look:
    """The scan of one process. A reader is None where the sweep has done its part."""

    def __init__(
        self,
        pid: int,
        descriptors: Reader | None,
        mappings: Reader | None,
        found: Found | None = None,
    ) -> None:
        self.pid = pid
        self.found = found or Found()
        self.done = False
        self.failure: Exception | None = None
        self.came_too_late = False
        self._descriptors = descriptors
        self._mappings = mappings
        self._holder: Holder | None = None
        self._has_exiting_thread = False

    def run(self) -> None:
        try:
            self._read()
        except Exception as error:
            # One odd process must not fail the scan. It is reported as one that cannot be read.
            self.found.is_partial = True
            if not isinstance(error, OSError) or error.errno in _OUR_OWN_TROUBLE:
                self.failure = error
        try:
            self._holder = self._describe(self.found.is_partial)  # at once, while it is there
        except Exception as error:
            self.failure = error
        self.came_too_late |= bool(self.found) and (not self._holder or self._holder.dying)
        self.done = True

    def outcome(self) -> Holder | None:
        return self._holder if self.done else self._describe(opaque=True)

    def _read(self) -> None:
        threads = processes.threads(self.pid) if self._descriptors or self._mappings else []
        if self._descriptors:
            self._read_each_table(threads, self._descriptors)
        # Threads share their mappings, but one that is exiting shows none.
        for thread in threads or [self.pid]:
            if self._mappings:
                self.found.add(self._mappings(thread))
            if processes.has_memory(thread):
                return
            self._has_exiting_thread |= processes.is_exiting(thread)
        self.came_too_late = True

    def _read_each_table(self, threads: list[int], read: Reader) -> None:
        read_already: deque[int] = deque(maxlen=_TABLES_REMEMBERED)
        for thread in threads:
            if not any(linux.share_descriptors(other, thread) for other in read_already):
                self.found.add(first := read(thread))
                if first.may_receive:
                    self.found.add(read(thread))
                self._has_exiting_thread |= bool(read_already) and processes.is_exiting(thread)
                read_already.appendleft(thread)

    def _describe(self, opaque: bool) -> Holder | None:
        is_of_interest = self.found or opaque or self._has_exiting_thread
        process = processes.identify(self.pid) if is_of_interest else None
        if process is None:
            return None
        dying = processes.is_dying(process)
        opaque |= dying and self._has_exiting_thread
        return as_holder(process, self.found, dying, opaque) if self.found or opaque else None
