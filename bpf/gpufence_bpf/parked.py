"""Finds parked files, which are in no descriptor table: those that wait in a Unix socket, and
those that are registered with an io_uring.
"""

import contextlib
import os
import socket
import stat
import threading

from .btf import Btf
from .iterators import ANONYMOUS_MAGIC, DMA_BUF_MAGIC, LISTENING, RING_NAME, Kind
from .memory import KernelMemory, UnreadableError

Item = tuple[int, int]  # a record's kind and value

CONTAINERS = (Kind.SOCKET, Kind.RING)

_MOST_IN_A_MESSAGE, _MOST_IN_A_RING = 253, 1 << 20  # the kernel's own limits
_FLAG_BITS = 0b111  # io_uring keeps flags in a file pointer's lowest bits


class ParkedFiles:
    """Walks sockets' queues and rings' tables, by the layouts in the kernel's BTF."""

    def __init__(self, btf: Btf) -> None:
        at = btf.offset
        self._memory = KernelMemory()
        self._one_at_a_time = threading.Lock()

        self._flags, self._private = at("file", "f_flags"), at("file", "private_data")
        self._inode, self._mode = at("file", "f_inode"), at("inode", "i_mode")
        self._rdev = at("inode", "i_rdev")
        self._to_magic = (at("inode", "i_sb"), at("super_block", "s_magic"))
        dentry = at("file", "f_path") + at("path", "dentry")
        self._to_name = (dentry, at("dentry", "d_name") + at("qstr", "name"))

        self._to_sock = (self._private, at("socket", "sk"))
        self._family, self._state = at("sock_common", "skc_family"), at("sock_common", "skc_state")
        self._queue, self._previous = at("sock", "sk_receive_queue"), at("sk_buff", "prev")
        self._connection = at("sk_buff", "sk")
        self._passed = at("sk_buff", "cb") + at("unix_skb_parms", "fp")
        self._count, self._files = at("scm_fp_list", "count"), at("scm_fp_list", "fp")

        # Where a ring has its table's length and address, and where a slot leads to its file.
        self._ring: tuple[int, int, int | None] | None = None
        if btf.has("io_file_table", "data"):  # from Linux 6.13
            table = at("io_ring_ctx", "file_table") + at("io_file_table", "data")
            length, slots = at("io_rsrc_data", "nr"), at("io_rsrc_data", "nodes")
            self._ring = (table + length, table + slots, at("io_rsrc_node", "file_ptr"))
        elif btf.has("io_file_table", "files"):
            slots = at("io_ring_ctx", "file_table") + at("io_file_table", "files")
            self._ring = (at("io_ring_ctx", "nr_user_files"), slots, None)
        self.sees_rings = self._ring is not None or not btf.has("io_ring_ctx")

    def inside(self, container: Item) -> set[Item]:
        """The devices and dma-bufs that stay in a socket or ring, at any depth."""
        with self._one_at_a_time:
            # A freed file's memory can pass to another's GPU, so a find must be repeated.
            found = self._walk(container)
            return found and found & self._walk(container)

    def _walk(self, container: Item) -> set[Item]:
        """Whatever cannot be read has just been taken out, and so is no longer parked here."""
        found, pending, files = {container}, [container], set[int]()
        while pending:
            kind, address = pending.pop()
            inside: set[int] = set()
            with contextlib.suppress(UnreadableError):
                inside = self._in_socket(address) if kind == Kind.SOCKET else self._in_ring(address)
            for file in inside - files:
                files.add(file)
                with contextlib.suppress(UnreadableError):
                    if (item := self._classify(file)) and item not in found:
                        found.add(item)
                        pending += [item] if item[0] in CONTAINERS else []
        return {item for item in found if item[0] not in CONTAINERS}

    def _in_socket(self, sock: int) -> set[int]:
        """A listener's queue holds the connections that it has not accepted, each with its own."""
        number, messages, files = self._memory.number, self._messages(sock), set[int]()
        if number(sock + self._state, 1) == LISTENING:
            requests, messages = messages, set()
            for request in requests:
                with contextlib.suppress(UnreadableError):
                    messages |= self._messages(number(request + self._connection))
        for message in messages:
            with contextlib.suppress(UnreadableError):
                if passed := number(message + self._passed):
                    count = min(number(passed + self._count, 2), _MOST_IN_A_MESSAGE)
                    files |= self._memory.pointers(passed + self._files, count)
        return files

    def _messages(self, sock: int) -> set[int]:
        """Goes from the newest to the oldest: if a link is broken, the reader has had the rest."""
        head = message = sock + self._queue
        found = {head}
        with contextlib.suppress(UnreadableError):
            while (message := self._memory.number(message + self._previous)) not in found:
                found.add(message)
        return found - {head}

    def _in_ring(self, ring: int) -> set[int]:
        if self._ring is None:
            return set()
        number, (length, table, to_file) = self._memory.number, self._ring
        count, files = min(number(ring + length, 4), _MOST_IN_A_RING), set()
        for slot in self._memory.pointers(number(ring + table), count):
            with contextlib.suppress(UnreadableError):
                files.add((slot if to_file is None else number(slot + to_file)) & ~_FLAG_BITS)
        return files

    def _classify(self, file: int) -> Item | None:
        """What the iterators do for a file in a descriptor table."""
        number = self._memory.number
        inode = number(file + self._inode)
        mode = number(inode + self._mode, 2)
        if stat.S_ISCHR(mode) or stat.S_ISSOCK(mode):
            if number(file + self._flags, 4) & os.O_PATH:
                return None
            if stat.S_ISCHR(mode):
                return Kind.DEVICE, number(inode + self._rdev, 4)
            sock = self._follow(file, self._to_sock)
            is_unix = sock and number(sock + self._family, 2) == socket.AF_UNIX
            return (Kind.SOCKET, sock) if is_unix else None
        magic = self._follow(inode, self._to_magic)
        if magic == ANONYMOUS_MAGIC:
            name = self._memory.read(self._follow(file, self._to_name), len(RING_NAME))
            return (Kind.RING, number(file + self._private)) if name == RING_NAME else None
        return (Kind.DMA_BUF, 0) if magic == DMA_BUF_MAGIC else None

    def _follow(self, address: int, offsets: tuple[int, ...]) -> int:
        for offset in offsets:
            address = self._memory.number(address + offset)
        return address
