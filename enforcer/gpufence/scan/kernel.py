"""Asks the kernel which devices each process has, through BPF iterators."""

import errno
import os
import socket
from collections.abc import Collection, Iterable
from typing import NamedTuple

from gpufence_bpf import guard
from gpufence_bpf.btf import Btf
from gpufence_bpf.errors import BpfError
from gpufence_bpf.iterators import Iterators, Kind, Record
from gpufence_bpf.parked import CONTAINERS, Item, ParkedFiles

from ..gpu import DMA_BUF, Device
from .findings import Found

_MINOR_BITS = 20
_MOST_OWN_TABLES = 16
_PASSING_FAILURES = (errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE)


class Census(NamedTuple):
    """The node's processes at one moment."""

    pids: set[int]
    unusual: set[int]  # with a thread that is exiting, or has a descriptor table of its own
    # The kernel skips only the threads that share their leader's table. After a leader's exit, a
    # sweep of the node reads the table and the mappings once for every thread.
    is_costly_to_sweep: bool


class KernelScan:
    """The iterators, with their records in the scan's terms."""

    def __init__(self) -> None:
        guard.raise_memlock_limit()
        btf = Btf.of_kernel()
        self._iterators, self._parked = Iterators(btf), ParkedFiles(btf)
        self.has_mappings = self._iterators.has_mappings
        self.can_pick_thread = self._iterators.can_pick_thread
        self._prove()

    def __str__(self) -> str:
        what = "BPF iterators" if self.has_mappings else "a BPF iterator, and /proc for mappings"
        return what if self._parked.sees_rings else f"{what}, blind to this kernel's io_uring"

    def census(self) -> Census:
        records = self._iterators.threads()
        pids = {pid for pid, kind, _ in records if not kind}
        others = [record for record in records if record[1]]
        own_tables = sum(kind == Kind.OWN_TABLE for _, kind, _ in others)
        return Census(pids, {record[0] for record in others}, own_tables > _MOST_OWN_TABLES)

    def descriptors(self, wanted: Collection[Device], thread: int = 0) -> dict[int, Found]:
        """By pid: for one thread, or with 0 for the whole node."""
        return self._by_process(self._iterators.descriptors(thread), wanted)

    def mappings(self, wanted: Collection[Device], thread: int = 0) -> dict[int, Found]:
        return self._by_process(self._iterators.mappings(thread), wanted)

    def _by_process(
        self, records: Iterable[Record], wanted: Collection[Device]
    ) -> dict[int, Found]:
        devices = {_item(device): device for device in wanted}
        contents: dict[Item, set[Item]] = {}  # once for each, however many processes have it
        found: dict[int, Found] = {}
        for pid, kind, value in records:
            if (item := (kind, value)) in devices:
                found.setdefault(pid, Found()).devices.add(devices[item])
            elif kind in CONTAINERS:
                if item not in contents:
                    contents[item] = self._parked.inside(item)
                own = found.setdefault(pid, Found())
                own.parked.update(devices[each] for each in contents[item] & devices.keys())
                own.may_receive |= kind == Kind.SOCKET
        return found

    def _prove(self) -> None:
        """A layout can load and still be misread, so the scan must find a descriptor of ours."""
        own, (sender, receiver) = os.getpid(), socket.socketpair()
        with sender, receiver, open(os.devnull, "rb") as file:
            number = os.fstat(file.fileno()).st_rdev
            wanted = {(os.major(number), os.minor(number))}
            socket.send_fds(sender, [b"x"], [file.fileno()])
            if self.descriptors(wanted, own).get(own) != Found(wanted, wanted, may_receive=True):
                raise BpfError("the iterators do not find a descriptor that is there")


def choose() -> tuple[KernelScan | None, str]:
    """Tries the iterators. Returns them if they work, and the method in words."""
    try:
        scan = KernelScan()
    except BpfError as error:
        if error.errno in _PASSING_FAILURES:  # they must not buy a weaker scan for good
            raise OSError(error.errno, str(error)) from error
        return None, f"/proc, because {error}"
    return scan, str(scan)


def _item(device: Device) -> Item:
    major, minor = device
    return (Kind.DMA_BUF, 0) if device == DMA_BUF else (Kind.DEVICE, major << _MINOR_BITS | minor)
