"""What the device files and NVML say of the GPUs themselves."""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence

from ..findings import Finding, note, some
from ..gpu import EXCLUDED, DeviceFile, Gpu
from ..node.gpu_memory import NVIDIA_IDLE_BYTES
from ..node.nvml import Card, Survey
from .jobs import Job

_MIB = 1 << 20


def wrong_files(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Such a file outlives a driver reload, or comes from a tool that took the wrong major."""
    for file in dict.fromkeys(file for gpu in gpus for file in gpu.files):
        if (status := _status(file)) is None:
            continue
        found = f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
        if not stat.S_ISCHR(status.st_mode) or found != f"{file.major}:{file.minor}":
            what = f"device {found}" if stat.S_ISCHR(status.st_mode) else "no device"
            message = f"{file.path} is {what}, and the driver's is {file.major}:{file.minor}"
            yield Finding(
                "wrong-device-file", message, f"rm {file.path}   # the driver makes it again"
            )


def left_out_by_nvml(survey: Survey, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """The GPUs that procfs lists and nvidia-smi does not, which shifts every later index."""
    unnamed = survey.tally.unnamed if survey.tally else ()
    unnumbered = (gpu for gpu in gpus if gpu.index is None and gpu.problem != EXCLUDED)
    if missing := sorted({gpu.address for gpu in unnumbered if gpu.address in unnamed}):
        message = f"the driver has a GPU at {some(missing)}, and NVML does not list it"
        yield Finding("dead-gpu", message, "journalctl --dmesg --grep NVRM   # shows why it failed")


def notes(survey: Survey, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    yield from (note("nvml", failure) for failure in survey.failures)
    for gpu in gpus:
        if gpu.problem:
            yield note("unusable-gpu", f"{gpu.in_full} cannot be leased: {gpu.problem}")
        status = _status(gpu.files[0]) if gpu.files and not (gpu.mig or gpu.amd) else None
        if status and ~status.st_mode & (stat.S_IROTH | stat.S_IWOTH):
            mode = stat.filemode(status.st_mode)
            yield note(
                "file-mode",
                f"{gpu.device} has mode {mode}, which a lease does not change",
                "options nvidia NVreg_DeviceFileMode=0666   # in /etc/modprobe.d/nvidia.conf",
            )


def memory_in_use(survey: Survey, gpus: Sequence[Gpu], jobs: Sequence[Job]) -> Iterator[Finding]:
    for gpu, card in cards(survey, gpus):
        is_free = not any(gpu.overlaps(own) for job in jobs for own in job.gpus)
        if is_free and card.used_bytes and card.used_bytes > NVIDIA_IDLE_BYTES:
            pids = ", ".join(str(each.pid) for each in card.processes)
            by = f"NVML lists pid {pids}" if pids else "NVML lists no process"
            message = f"{gpu} is free, and has {card.used_bytes // _MIB} MiB in use; {by}"
            yield note("memory-in-use", message)


def cards(survey: Survey, gpus: Sequence[Gpu]) -> Iterator[tuple[Gpu, Card]]:
    for gpu in gpus:
        if not gpu.mig and (card := survey.card(gpu.address, gpu.uuid, gpu.minor)):
            yield gpu, card


def _status(file: DeviceFile) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        return os.stat(file.path)
    return None
