"""Processes that hold a device in every way there is, and the two scans that look for them."""

import sys

from gpufence.scan import kernel
from gpufence.scan.scanner import Scanner

GPU = "/dev/nvidia2"
ZERO = (1, 5)  # a pty cannot be mapped, so /dev/zero stands in for a GPU there

STEPS = """
import ctypes, os, random, resource, signal, socket, threading, time
libc = ctypes.CDLL(None)
libc.mmap.argtypes = [ctypes.c_long] * 6
libc.syscall.argtypes = [ctypes.c_long] * 2 + [ctypes.c_void_p] * 3
resource.setrlimit(resource.RLIMIT_NOFILE, (16000, 16000))
kept = []
def hold(path="/dev/nvidia2", flags=os.O_RDWR | os.O_NOCTTY):
    return os.open(path, flags)
def rest():
    print("ready", flush=True); time.sleep(600)
def in_thread(*steps):
    threading.Thread(target=lambda: [step() for step in steps]).start()
def map_file(path, times=1):
    fd = hold(path, os.O_RDONLY)
    for _ in range(times): libc.mmap(0, 4096, 1, 2, fd, 0)
    os.close(fd)
def map_zero():
    map_file("/dev/zero")
def fill_table(count, path="/etc/passwd"):
    fd = hold(path, os.O_RDONLY | os.O_NOCTTY)
    for _ in range(count): os.dup(fd)
def end_leader():
    libc.pthread_exit(0)
def await_leaders_end():
    while ") Z " not in open("/proc/self/stat").read(): time.sleep(0.01)
def lose_leader(threads, *steps):
    threading.stack_size(1 << 17)
    for _ in range(threads): threading.Thread(target=libc.pause).start()
    in_thread(await_leaders_end, *steps); end_leader()
def send(link, fd):
    socket.send_fds(link, [b"x"], [fd]); os.close(fd)
def in_socket(fd, kind=socket.SOCK_STREAM, behind=0):
    sender, receiver = socket.socketpair(type=kind)
    for _ in range(behind): send(sender, hold("/dev/null"))
    send(sender, fd); kept.append(sender)
    return receiver.detach()
def in_connection(fd):
    listener, link = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    listener.bind(""); listener.listen(); link.connect(listener.getsockname())
    send(link, fd); link.close()
    return listener.detach()
def in_ring(fd, behind=0):
    ring = libc.syscall(425, 1, ctypes.create_string_buffer(120), None, None)
    slots = (ctypes.c_int * (behind + 1))(*[-1] * behind, fd)
    libc.syscall.argtypes = [ctypes.c_long] * 3 + [ctypes.c_void_p, ctypes.c_long]
    assert libc.syscall(427, ring, 2, slots, len(slots)) == 0
    os.close(fd)
    return ring
def only_mapped(ring):
    libc.mmap(0, 4096, 1, 1, ring, 0); os.close(ring)
"""


def start(node, program, **options):
    """Runs a program made of those steps, until it is ready."""
    process = node.start(sys.executable, "-c", STEPS + program, **options)
    process.await_output("ready")
    return process


def device_of(node, path=GPU):
    return tuple(int(each, 16) for each in node.sh(f"stat -c '%t %T' {path}").split())


def scanner_for(method):
    iterators, words = kernel.choose() if method == "iterators" else (None, "")
    assert iterators or method == "proc", words
    return Scanner(iterators)


def scan(method, devices):
    """Call it on the node."""
    holders = scanner_for(method).scan(devices)
    return {each.process.pid: each.devices for each in holders if each.devices}


def without_iterators(node):
    """The kernel then seems to have no BTF."""
    node.output("mount", "--bind", "/dev/null", "/sys/kernel/btf/vmlinux")
