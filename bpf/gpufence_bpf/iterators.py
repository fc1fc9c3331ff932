"""The scan's three BPF iterators: over threads, descriptors and mappings.

Each runs only while its file is read, changes nothing, and sees the reader's pid namespace.
"""

import os
import socket
import stat
import struct
from collections.abc import Iterator
from enum import IntEnum

from . import syscalls
from .asm import (
    Comment,
    Helper,
    Label,
    Line,
    Register,
    Size,
    assemble,
    call,
    compute,
    jump,
    jump_if,
    leave,
    load,
    move,
    stack_address,
    store,
)
from .btf import Btf


class Kind(IntEnum):
    """What a record says of its process, and so what its value is."""

    PROCESS = 0  # it exists
    EXITING = 1  # a thread is exiting, and may not yet have closed its files
    OWN_TABLE = 2  # a thread's descriptor table is not its leader's: the thread's address
    DEVICE = 3  # it has a character device: the kernel's dev_t
    DMA_BUF = 4  # it has a buffer that a driver exported
    SOCKET = 5  # it has a Unix socket in which descriptors may wait: the sock's address
    RING = 6  # it has an io_uring: the ring's address


Record = tuple[int, int, int]  # pid, Kind, value

LISTENING = 10  # TCP_LISTEN, which Unix sockets use too
ANONYMOUS_MAGIC, DMA_BUF_MAGIC = 0x09041934, 0x444D4142  # of their filesystems
RING_NAME = b"[io_urin"  # the first eight bytes are enough

_RECORD = struct.Struct("=IIQ")
# A run ends with a mark, because reading on can make the iterator over one thread's mappings
# start again, for ever. The mark is shorter than a record, so the kernel's buffer has room for it.
_END_MARK_BYTES = 8
_READ_BYTES = 1 << 15
_PF_EXITING = 0x4
_TYPE_MASK = 0o170000

R0, R1, R2, R3, FP = Register.R0, Register.R1, Register.R2, Register.R3, Register.FP
# Helper calls preserve these.
CONTEXT, TASK, FILE, KEPT = Register.R6, Register.R7, Register.R8, Register.R9
# The stack holds one record, and a word that was read.
RECORD_PID, RECORD_KIND, RECORD_VALUE, SCRATCH = -16, -12, -8, -24


class Iterators:
    """The loaded programs. Raises BpfError if the kernel lacks those for threads and files."""

    def __init__(self, btf: Btf) -> None:
        programs = _Programs(btf)
        self._threads = _load(btf, "task", programs.for_threads())
        self._descriptors = _load(btf, "task_file", programs.for_descriptors())
        self._mappings = None
        if btf.has("bpf_iter__task_vma"):  # from Linux 5.12
            self._mappings = _load(btf, "task_vma", programs.for_mappings())
        own = os.getpid()
        self.can_pick_thread = {pid for pid, _, _ in _read(self._threads, own)} == {own}

    @property
    def has_mappings(self) -> bool:
        return self._mappings is not None

    def threads(self) -> set[Record]:
        return _read(self._threads, 0)

    def descriptors(self, thread: int = 0) -> set[Record]:
        """Of one thread, or with 0 of the whole node. It waits for no process."""
        return _read(self._descriptors, thread)

    def mappings(self, thread: int = 0) -> set[Record]:
        """The same, but it waits for the lock on each process's mappings."""
        assert self._mappings is not None
        return _read(self._mappings, thread)


def _load(btf: Btf, name: str, lines: Iterator[Line]) -> int:
    kind = syscalls.ITERATOR._replace(target=btf.function_id(f"bpf_iter_{name}"))
    return syscalls.program_load(f"gpufence_{name}", assemble(lines, {}), kind)


def _read(program: int, thread: int) -> set[Record]:
    records: set[Record] = set()
    with syscalls.closing(syscalls.iterator_open(program, thread)) as fd:
        while True:
            try:
                piece = os.read(fd, _READ_BYTES)
            except BlockingIOError:
                continue  # the kernel pauses after a million objects with nothing to report
            whole, mark = divmod(len(piece), _RECORD.size)
            records.update(_RECORD.iter_unpack(piece[: whole * _RECORD.size]))
            if mark or not piece:
                return records


class _Programs:
    """Writes the programs for this kernel's structures."""

    def __init__(self, btf: Btf) -> None:
        self._btf = btf
        self._at = btf.offset

    def for_threads(self) -> Iterator[Line]:
        yield from self._begin("bpf_iter__task")
        yield self._follow(KEPT, TASK, "task_struct", "group_leader")
        yield jump_if(KEPT, "==", TASK, "leader")
        yield self._follow(R1, TASK, "task_struct", "files")
        yield self._follow(R2, KEPT, "task_struct", "files")
        yield jump_if(R1, "==", R2, "check_exit")
        yield from self._report(Kind.OWN_TABLE, TASK)
        yield jump("check_exit")
        yield Label("leader")
        yield from self._report(Kind.PROCESS, 0)
        yield Label("check_exit")
        yield load(Size.U32, R1, TASK, self._at("task_struct", "flags"))
        yield compute(R1, "&=", _PF_EXITING)
        yield jump_if(R1, "==", 0, "done")
        yield Comment("a zombie has closed its files")
        yield load(Size.U32, R1, TASK, self._at("task_struct", "exit_state"))
        yield jump_if(R1, "!=", 0, "done")
        yield from self._report(Kind.EXITING, 0)
        yield from self._end()

    def for_descriptors(self) -> Iterator[Line]:
        yield from self._begin("bpf_iter__task_file")
        yield self._follow(FILE, CONTEXT, "bpf_iter__task_file", "file")
        yield from self._classify()
        yield from self._end()

    def for_mappings(self) -> Iterator[Line]:
        yield from self._begin("bpf_iter__task_vma")
        yield self._follow(R1, CONTEXT, "bpf_iter__task_vma", "vma")
        yield jump_if(R1, "==", 0, "done")
        yield self._follow(FILE, R1, "vm_area_struct", "vm_file")
        yield from self._classify()
        yield from self._end()

    def _begin(self, context: str) -> Iterator[Line]:
        yield move(CONTEXT, R1)
        yield self._follow(TASK, CONTEXT, context, "task")
        yield jump_if(TASK, "==", 0, "after_the_last")

    def _classify(self) -> Iterator[Line]:
        """Reports FILE if it is a device, or can have one inside."""
        yield jump_if(FILE, "==", 0, "done")
        yield Comment("O_PATH never reached the driver")
        yield load(Size.U32, R1, FILE, self._at("file", "f_flags"))
        yield compute(R1, "&=", os.O_PATH)
        yield jump_if(R1, "!=", 0, "done")
        yield self._follow(R1, FILE, "file", "f_inode")
        yield load(Size.U16, R2, R1, self._at("inode", "i_mode"))
        yield compute(R2, "&=", _TYPE_MASK)
        yield jump_if(R2, "==", stat.S_IFCHR, "device")
        yield jump_if(R2, "==", stat.S_IFSOCK, "socket")
        yield self._follow(R1, R1, "inode", "i_sb")
        yield self._follow(R1, R1, "super_block", "s_magic")
        yield jump_if(R1, "==", ANONYMOUS_MAGIC, "anonymous")
        yield jump_if(R1, "!=", DMA_BUF_MAGIC, "done")
        yield from self._report(Kind.DMA_BUF, 0)
        yield jump("done")
        yield Label("device")
        yield load(Size.U32, R1, R1, self._at("inode", "i_rdev"))
        yield from self._report(Kind.DEVICE, R1)
        yield jump("done")
        yield Label("socket")
        yield from self._report_socket()
        yield jump("done")
        yield Label("anonymous")
        yield from self._report_ring()

    def _report_socket(self) -> Iterator[Line]:
        at = self._at
        yield from _read_kernel(Size.U64, FILE, at("file", "private_data"))
        yield from _read_kernel(Size.U64, R0, at("socket", "sk"))
        yield move(KEPT, R0)
        yield from _read_kernel(Size.U16, KEPT, at("sock_common", "skc_family"))
        yield jump_if(R0, "!=", socket.AF_UNIX.value, "done")
        queued = at("sock", "sk_receive_queue") + at("sk_buff_head", "qlen")
        yield from _read_kernel(Size.U32, KEPT, queued)
        yield jump_if(R0, "==", 0, "done")
        yield Comment("older kernels do not count what waits in a connection that is not accepted")
        yield from _read_kernel(Size.U8, KEPT, at("sock_common", "skc_state"))
        yield jump_if(R0, "==", LISTENING, "has_waiting")
        waiting = at("unix_sock", "scm_stat") + at("scm_stat", "nr_fds")
        yield from _read_kernel(Size.U32, KEPT, waiting)
        yield jump_if(R0, "==", 0, "done")
        yield Label("has_waiting")
        yield from self._report(Kind.SOCKET, KEPT)

    def _report_ring(self) -> Iterator[Line]:
        at = self._at
        yield from _read_kernel(Size.U64, FILE, at("file", "f_path") + at("path", "dentry"))
        yield from _read_kernel(Size.U64, R0, at("dentry", "d_name") + at("qstr", "name"))
        yield from _read_kernel(Size.U64, R0, 0)
        for place, word in enumerate(struct.unpack("=II", RING_NAME)):
            yield load(Size.U32, R1, FP, SCRATCH + 4 * place)
            yield jump_if(R1, "!=", word, "done")
        yield from _read_kernel(Size.U64, FILE, at("file", "private_data"))
        yield from self._report(Kind.RING, R0)

    def _report(self, kind: Kind, value: Register | int) -> Iterator[Line]:
        """Writes a record, with TASK's process id as the reader's pid namespace has it."""
        at = self._at
        yield store(Size.U64, FP, RECORD_VALUE, value)
        yield store(Size.U32, FP, RECORD_KIND, kind.value)
        yield call(Helper.GET_CURRENT_TASK)
        yield from _read_kernel(Size.U64, R0, at("task_struct", "thread_pid"))
        yield from _read_kernel(Size.U32, R0, at("pid", "level"))
        yield move(KEPT, R0)
        yield compute(KEPT, "*=", self._btf.size("upid"))
        yield self._follow(R0, TASK, "task_struct", "group_leader")
        yield from _read_kernel(Size.U64, R0, at("task_struct", "thread_pid"))
        yield compute(R0, "+=", KEPT)
        yield from _read_kernel(Size.U32, R0, at("pid", "numbers") + at("upid", "nr"))
        yield store(Size.U32, FP, RECORD_PID, R0)
        yield from self._write(_RECORD.size)

    def _end(self) -> Iterator[Line]:
        yield jump("done")
        yield Label("after_the_last")
        yield store(Size.U64, FP, RECORD_PID, 0)
        yield from self._write(_END_MARK_BYTES)
        yield Label("done")
        yield move(R0, 0)
        yield leave()

    def _write(self, size: int) -> Iterator[Line]:
        yield self._follow(R1, CONTEXT, "bpf_iter__task", "meta")
        yield self._follow(R1, R1, "bpf_iter_meta", "seq")
        yield from stack_address(R2, RECORD_PID)
        yield move(R3, size)
        yield call(Helper.SEQ_WRITE)

    def _follow(self, dst: Register, base: Register, struct_name: str, member: str) -> Line:
        """A plain load, which is quick, and allowed where the verifier knows the base's type."""
        return load(Size.U64, dst, base, self._at(struct_name, member))


def _read_kernel(size: Size, base: Register, offset: int) -> Iterator[Line]:
    """r0 = *(base + offset), with a copy at SCRATCH. It fails only for what is being freed."""
    yield move(R3, base)
    yield compute(R3, "+=", offset)
    yield move(R2, size.bytes)
    yield from stack_address(R1, SCRATCH)
    yield call(Helper.PROBE_READ_KERNEL)
    yield jump_if(R0, "!=", 0, "done")
    yield load(size, R0, FP, SCRATCH)
