"""A real dma-buf. test_old_kernels.py runs this in the one guest whose kernel can make one."""

import signal

from gpufence.gpu import DMA_BUF
from kernel.test_kept_memory import FREE, GIB, first_gpu_has
from support.holders import scan, start
from support.node import one_line, until

# vgem is a DRM driver with no hardware. The ioctls are MODE_CREATE_DUMB and PRIME_HANDLE_TO_FD.
EXPORT = """
import fcntl, struct
os.mknod("/dev/vgem", 0o20600, os.makedev(226, 0)); card = hold("/dev/vgem"); os.unlink("/dev/vgem")
made = fcntl.ioctl(card, 0xC02064B2, struct.pack("=6IQ", 32, 32, 32, 0, 0, 0, 0))
exported = fcntl.ioctl(card, 0xC00C642D, made[16:20] + bytes(8))
[buffer] = struct.unpack_from("=i", exported, 8); os.close(card); os.setuid(61002)
"""


def test_case_55_a_dma_buf_that_keeps_memory_quarantines_its_gpu(node):
    node.output("modprobe", "vgem")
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
