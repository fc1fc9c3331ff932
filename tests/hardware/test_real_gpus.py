"""CUDA and NVML in a lease, without one, and after a teardown.

It uses this machine's own GPUs, from a simulated node's cgroup subtree, so the rest of the machine
is not fenced. Its other half runs the same steps on stand-ins, which have no CUDA.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from support.hardware import AS_ALICE, seen_by_nvml
from support.node import GPUFENCE, TESTS, Node

HAS_GPU = any(Path("/proc/driver/nvidia/gpus").glob("*"))
USE_CUDA = """
import ctypes, sys, time
cuda = ctypes.CDLL("libcuda.so.1")
count, context, memory = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
if cuda.cuInit(0) == 0:
    assert cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
if count.value:
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(1 << 29)) == 0
print(f"CUDA has {count.value}.", flush=True)
time.sleep(int(sys.argv[1]))
"""


def lease_use_and_tear_down(has_cuda):
    def cuda(seconds=0, **options):
        return node.start(*AS_ALICE, sys.executable, "-c", USE_CUDA, seconds, **options)

    with Node("host") as node:
        everything = seen_by_nvml(node)
        assert everything and (not has_cuda or cuda().wait().stdout != "CUDA has 0.\n")
        node.start_daemon()
        assert seen_by_nvml(node) == []
        assert not has_cuda or cuda().wait().stdout == "CUDA has 0.\n"

        # Of a GPU in MIG mode, CUDA can use only an instance.
        chosen = next((each for each in everything if each.startswith("MIG-")), everything[0])
        job = node.grant("job", chosen)
        inside = seen_by_nvml(node, cgroup=job)
        assert inside[-1] == chosen and len(inside) == 1 + chosen.startswith("MIG-")
        user = cuda(600, cgroup=job) if has_cuda else node.start("sleep", "600", cgroup=job)
        if has_cuda:
            user.await_output("CUDA has 1.")

        node.output(GPUFENCE, "release", "job")
        assert not user.running and "quarantined" not in node.states()
        assert seen_by_nvml(node, cgroup=job) == []
        assert not has_cuda or cuda(cgroup=job).wait().stdout == "CUDA has 0.\n"
        print(node.gpufence("verify").stdout)


@pytest.mark.skipif(not HAS_GPU, reason="this machine has no NVIDIA GPU")
def test_on_real_gpus():
    lease_use_and_tear_down(has_cuda=True)


@pytest.mark.parametrize("kind", ["plain", "mig"])
def test_on_the_stand_ins_of_an_outer_node(kind):
    steps = f"from {__name__} import *; lease_use_and_tear_down(has_cuda=False)"
    command = [GPUFENCE, "sim", "--no-daemon", "--node", kind, "--gpus", "2", sys.executable]
    result = subprocess.run([*command, "-c", steps], cwd=TESTS, capture_output=True, text=True)
    assert result.returncode == 0 and "The kernel agrees" in result.stdout, result
