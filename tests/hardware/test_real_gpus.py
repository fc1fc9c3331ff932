"""`selftest` on this machine's own GPUs. It fences only its own processes."""

import subprocess
from pathlib import Path

import pytest

from support.node import GPUFENCE

HAS_GPU = any(Path("/proc/driver/nvidia/gpus").glob("*")) or Path("/dev/kfd").exists()


@pytest.mark.skipif(not HAS_GPU, reason="this machine has no GPU")
def test_on_real_gpus():
    result = subprocess.run([GPUFENCE, "selftest"], capture_output=True, text=True)
    assert result.returncode == 0 and "stand-ins" not in result.stdout, result
