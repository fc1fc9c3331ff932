"""Real faults, planted on a simulated node."""

import errno
import functools
import os
import random
import signal
import stat
import struct
import sys
import threading
from pathlib import Path

from gpufence.node import linux

from .node import until

# bpf(2) refuses root once it has none of the capabilities that matter.
WITHOUT_BPF = ("setpriv", "--bounding-set=-all,+dac_override,+dac_read_search")

_LOOKUP, _FORGET, _GETATTR, _OPEN, _READ, _FLUSH, _INIT, _INTERRUPT = 1, 2, 3, 14, 15, 25, 26, 36

# One thread waits for a page of a file. Mapping that file again then waits too, with the lock held.
_LOCK_MAPPINGS = """
import ctypes, os, sys, threading, time
libc = ctypes.CDLL(None)
libc.mmap.argtypes, libc.mmap.restype = [ctypes.c_long] * 6, ctypes.c_void_p
file = os.open(sys.argv[1], 0)
os.setuid(61002)
page = ctypes.c_void_p(libc.mmap(0, 4096, 1, 2, file, 0))
threading.Thread(target=libc.strlen, args=[page]).start()
while not os.path.exists(sys.argv[2]): time.sleep(0.01)
print("locking", flush=True)
libc.mmap(0, 4096, 1, 2, file, 0)
time.sleep(600)
"""


class DeadMount:
    """A FUSE mount with one file, whose server stops answering at the first request of a kind.

    Once its request has been read, a process waits whatever signal it gets.
    """

    def __init__(self, node, dies_at=_LOOKUP):
        self.directory = node.sh("mktemp -d /run/stuck.XXXXXX").strip()
        self.file = f"{self.directory}/file"
        serve = (
            f"from support.faults import serve_until; serve_until({self.directory!r}, {dies_at})"
        )
        self._server = node.start(sys.executable, "-c", serve)
        self._server.await_output("mounted")

    def await_victim(self):
        self._server.await_output("caught")

    def let_go(self):
        self._server.signal(signal.SIGKILL)


class Unkillable:
    """A process that holds a GPU and outlives SIGKILL, as one stuck in a driver does.

    With `in_exit` it has been killed, and is stuck while it closes its files: it shows none.
    """

    def __init__(self, node, cgroup, device, in_exit=False, user="alice"):
        self._mount = DeadMount(node, _FLUSH if in_exit else _GETATTR)
        if in_exit:
            program = "import os, sys; os.open(sys.argv[1], 0); os.kill(os.getpid(), 9)"
            command, user = f"{sys.executable} -c '{program}'", None  # a user may have no Python
        else:
            command = "stat"
        script = f"exec 9<>{device}; exec {command} {self._mount.file}"
        self.process = node.start("sh", "-c", script, user=user, cgroup=cgroup)
        self._mount.await_victim()

    def let_go(self):
        self._mount.let_go()
        until(lambda: not self.process.running, "the holder to die")


def hold_a_file_on_a_dead_mount(node):
    """Returns the process. stat(2) on its descriptor never returns."""
    mount = DeadMount(node, _GETATTR)
    program = (
        "import os, sys, time; os.open(sys.argv[1], 0); print('open', flush=True); time.sleep(600)"
    )
    process = node.start(sys.executable, "-c", program, mount.file)
    process.await_output("open")
    node.start("stat", "-L", f"/proc/{process.pid}/fd/3")
    mount.await_victim()
    return process


def lock_own_mappings(node):
    """Returns bob's process, whose mappings nobody can read, and the mount that it waits for."""
    mount = DeadMount(node, _READ)
    go = f"{mount.directory}.go"
    process = node.start(sys.executable, "-c", _LOCK_MAPPINGS, mount.file, go)
    mount.await_victim()
    node.write(go, "")
    process.await_output("locking")
    until(lambda: ") D " in node.read(f"/proc/{process.pid}/stat"), "the lock")
    return process, mount


def serve_until(directory, last_operation):
    for operation, answer in _requests(directory, is_direct=last_operation == _READ):
        if operation == last_operation:
            print("caught", flush=True)
            signal.pause()
        answer()


def close_slowly(directory):
    """Serves a mount whose one file takes up to three seconds to close."""
    os.mkdir(directory)
    for operation, answer in _requests(directory):
        threading.Timer(random.uniform(0, 3) * (operation == _FLUSH), answer).start()


def _requests(directory, is_direct=False):
    """Mounts, and yields each request's kind with a function that answers it."""
    device = f"{directory}.fuse"
    os.mknod(device, stat.S_IFCHR | 0o600, os.makedev(10, 229))
    fuse = os.open(device, os.O_RDWR)
    options = f"fd={fuse},rootmode=40755,user_id=0,group_id=0,allow_other"
    linux.mount("stuck", Path(directory), "fuse", options=options)
    # Nothing in these may be cached, so every stat(2) asks again.
    attributes = struct.pack("=6Q3I2I", 2, 4096, *[0] * 7, stat.S_IFREG | 0o666, 1).ljust(88, b"\0")
    answers = {
        _INIT: struct.pack("=II", 7, 22).ljust(24, b"\0"),
        _LOOKUP: struct.pack("=4Q2I", 2, 0, 3600, 0, 0, 0) + attributes,
        _OPEN: struct.pack("=QII", 0, is_direct, 0),
        _FLUSH: b"",
    }

    def reply(operation, unique):
        answer = answers.get(operation, b"")
        error = 0 if operation in answers else -errno.ENOSYS
        os.write(fuse, struct.pack("=IiQ", 16 + len(answer), error, unique) + answer)
        if operation == _INIT:
            print("mounted", flush=True)

    while True:
        operation, unique = struct.unpack_from("=IQ", os.read(fuse, 1 << 20), 4)
        if operation not in (_FORGET, _INTERRUPT):
            yield operation, functools.partial(reply, operation, unique)
