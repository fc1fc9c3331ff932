"""The short-lived child that loads NVML. It prints a line of JSON for each GPU, as it goes."""

import contextlib
import json
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pynvml

from .. import files
from ..gpu import pci_address
from . import linux

_PROCFS_GPUS = "/proc/driver/nvidia/gpus"
_NO_INSTANCE = 0xFFFFFFFF
_one_line_at_a_time = threading.Lock()


def main() -> None:
    linux.set_parent_death_signal(signal.SIGKILL)
    # Listed before NVML starts, so that a GPU that appears later does not count as left out.
    in_procfs = sorted(files.names_in(_PROCFS_GPUS))
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        _say(failure=f"NVML does not start: {error}")
        return
    # Side by side, so that one that hangs holds up no other.
    with ThreadPoolExecutor(max(count, 1)) as threads:
        answers = list(threads.map(_report, range(count)))
    if any(answers):
        unnamed = [each for each in in_procfs if pci_address(each) not in answers]
        _say(unnamed=unnamed, failed=answers.count(None))
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()


def _report(index: int) -> tuple[int, ...] | None:
    """Prints one GPU. Returns its PCI address, or None if NVML gives an error for it."""
    try:
        # By index: beside a lost GPU, a lookup by UUID can fail for healthy ones.
        card = _card(pynvml.nvmlDeviceGetHandleByIndex(index))
    except pynvml.NVMLError as error:
        _say(failure=f"NVML gives error {error.value} for nvidia-smi's GPU {index}: {error}")
        return None
    _say(card=card)
    return pci_address(str(card["address"]))


def _card(handle: Any) -> dict[str, object]:
    card: dict[str, object] = {
        "address": _text(pynvml.nvmlDeviceGetPciInfo(handle).busId),
        "uuid": _text(pynvml.nvmlDeviceGetUUID(handle)),
        "minor": pynvml.nvmlDeviceGetMinorNumber(handle),
        "processes": [],
        "instances": None,
        "used_bytes": None,
    }
    with contextlib.suppress(pynvml.NVMLError):
        card["instances"] = list(_instances(handle))
    if "--use" not in sys.argv:
        return card
    card["processes"] = sorted(set(_processes(handle)), key=str)
    with contextlib.suppress(pynvml.NVMLError):
        # The first version of this call counts the driver's own reserve as used.
        card["used_bytes"] = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used
    return card


def _instances(handle: Any) -> Iterator[tuple[int, int, str]]:
    try:
        if pynvml.nvmlDeviceGetMigMode(handle)[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        return
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with contextlib.suppress(pynvml.NVMLError_NotFound):
            instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            yield (
                pynvml.nvmlDeviceGetGpuInstanceId(instance),
                pynvml.nvmlDeviceGetComputeInstanceId(instance),
                _text(pynvml.nvmlDeviceGetUUID(instance)),
            )


def _processes(handle: Any) -> Iterator[tuple[int | None, ...]]:
    for kind in ("Compute", "Graphics", "MPSCompute"):
        for version in ("v3", "v2"):  # drivers before 510 have only the second
            listing = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_{version}")
            with contextlib.suppress(pynvml.NVMLError):
                for process in listing(handle):
                    ids = (process.gpuInstanceId, process.computeInstanceId)
                    instance = (None if each == _NO_INSTANCE else each for each in ids)
                    yield process.pid, *instance, kind != "Graphics", process.usedGpuMemory
                break


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _say(**message: object) -> None:
    with _one_line_at_a_time:
        print(json.dumps(message), flush=True)
