"""A real dma-buf. test_old_kernels.py runs this in the one guest whose kernel can make one."""

import signal

from gpufence.gpu import DMA_BUF
from kernel.test_kept_memory import FREE, GIB, first_gpu_has
from support.holders import scan, start
from support.node import one_line, until

EXPORT = """
import fcntl, struct
numbers = open("/sys/class/misc/udmabuf/dev").read().split(":")
os.mknod("/dev/udmabuf", 0o20600, os.makedev(*map(int, numbers)))
memory = os.memfd_create("pages", os.MFD_ALLOW_SEALING); os.ftruncate(memory, 4096)
fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
request = bytearray(struct.pack("=IIQQ", memory, 0, 0, 4096))
buffer = fcntl.ioctl(hold("/dev/udmabuf"), 0x40187542, request)  # UDMABUF_CREATE
os.unlink("/dev/udmabuf"); os.setuid(61002)
"""


def test_case_55_a_dma_buf_that_keeps_memory_quarantines_its_gpu(node):
    ways = ("pass", "only_mapped(buffer)", "in_socket(buffer)")
    opened, mapped, parked = keepers = [start(node, f"{EXPORT}{way}; rest()") for way in ways]
    assert node.call(scan, "proc", {DMA_BUF}).keys() == {opened.pid, mapped.pid}
    assert node.call(scan, "iterators", {DMA_BUF}).keys() == {opened.pid, mapped.pid, parked.pid}
    node.grant("a", "0")
    first_gpu_has(node, used_bytes=30 * GIB)
    assert f"pid {opened.pid} (python" in one_line(node.gpufence("release", "a"))
    for each in keepers:
        each.signal(signal.SIGKILL)
    until(lambda: node.states() == FREE, "the GPU to return")
