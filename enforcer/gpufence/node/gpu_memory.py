"""What the drivers say of a GPU's memory, which can outlive the last descriptor of its node."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..background import in_thread
from ..coalesce import SharedCall
from ..errors import NodeError
from ..gpu import DMA_BUF, Device, Gpu
from . import processes
from .inventory import amd, nvidia
from .nvml import NvmlWorker, Survey

_ROOT = Path("/")
# What an idle GPU may have in use: page tables, a console, and on AMD's cards the firmware.
NVIDIA_IDLE_BYTES, _AMD_IDLE_BYTES = 256 << 20, 512 << 20


class Usage(NamedTuple):
    """Who has one GPU's memory."""

    pids: frozenset[int] = frozenset()  # the live processes that the driver lists
    exited_bytes: int = 0  # listed for processes that are gone
    unlisted_bytes: int = 0  # in use beyond the list, if that is more than an idle GPU has


class GpuMemory:
    """Asks NVML in a child, and AMD's driver in a thread."""

    def __init__(self) -> None:
        self._nvml = NvmlWorker()
        self._surveys = SharedCall(lambda: self._nvml.survey(with_use=True))

    async def keepers(self) -> dict[str, frozenset[Device]]:
        """By vendor, the files through which memory can be kept on any of its GPUs."""
        return await in_thread(_keepers)

    async def usage(self, gpus: Sequence[Gpu]) -> dict[Gpu, Usage | NodeError]:
        has_nvidia = any(not gpu.amd for gpu in gpus)
        survey = await self._surveys.result() if has_nvidia else Survey()
        return await in_thread(
            lambda: {gpu: _of_amd(gpu) if gpu.amd else _of_nvidia(gpu, survey) for gpu in gpus}
        )

    async def stop(self) -> None:
        await self._nvml.stop()


def _keepers() -> dict[str, frozenset[Device]]:
    return {
        "nvidia": frozenset({DMA_BUF, *nvidia.shared_devices(_ROOT)}),
        "amd": frozenset({DMA_BUF, *amd.shared_devices(_ROOT)}),
    }


def _of_nvidia(gpu: Gpu, survey: Survey) -> Usage | NodeError:
    card = survey.card(gpu.address, gpu.mig.parent_uuid if gpu.mig else gpu.uuid, gpu.minor)
    if card is None:
        return NodeError("; ".join(survey.failures) or "NVML does not list it")
    own = (each for each in card.processes if not gpu.mig or gpu.mig[1:] == (each.gi, each.ci))
    # The total is the whole card's. On a NUMA GPU it also counts the machine's page cache.
    has_total = not (gpu.mig or nvidia.is_numa(_ROOT, gpu.address))
    listed = {each.pid: each.used_bytes for each in own}
    usage = _usage(listed, card.used_bytes if has_total else None, NVIDIA_IDLE_BYTES)
    # NVML goes on listing some dead processes whose memory is free.
    is_idle = card.used_bytes is not None and card.used_bytes <= NVIDIA_IDLE_BYTES
    return usage._replace(exited_bytes=0) if is_idle else usage


def _of_amd(gpu: Gpu) -> Usage:
    return _usage(amd.bytes_by_pid(_ROOT, gpu), amd.used_bytes(_ROOT, gpu), _AMD_IDLE_BYTES)


def _usage(listed: Mapping[int, int | None], total: int | None, idle: int) -> Usage:
    live = frozenset(pid for pid in listed if processes.identify(pid))
    exited = sum(size or 0 for pid, size in listed.items() if pid not in live)
    is_known = total is not None and all(listed[pid] is not None for pid in live)
    unlisted = (total or 0) - sum(filter(None, listed.values())) if is_known else 0
    # Each live process also costs the driver some memory that it lists for nobody.
    allowance = idle * (1 + len(live)) + sum(listed[pid] or 0 for pid in live) // 50
    return Usage(live, exited, unlisted if unlisted > allowance else 0)
