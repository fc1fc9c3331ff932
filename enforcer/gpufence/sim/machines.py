"""The hardware of simulated nodes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ..errors import GpufenceError

_SHUFFLED_MINORS = (5, 2, 7, 1, 3, 6, 0, 4)
_GPU_IS_LOST = 15  # NVML's error


class Instance(NamedTuple):
    """A simulated MIG instance."""

    gi: int
    ci: int
    uuid: str


@dataclass(frozen=True)
class Nvidia:
    """A simulated NVIDIA GPU, with the faults that it is to show."""

    address: str
    uuid: str
    minor: int
    instances: tuple[Instance, ...] = ()
    has_drm_nodes: bool = True
    uuid_in_procfs: bool = True
    has_started: bool = True  # or else procfs lists it, nameless, and NVML does not
    nvml_error: int = 0
    used_bytes: int = 0
    pids: tuple[int, ...] = ()  # those that NVML lists
    bytes_per_pid: int = 0
    is_numa: bool = False


@dataclass(frozen=True)
class Amd:
    """A simulated AMD card."""

    address: str
    unique_id: int
    partitions: int = 1
    has_screen: bool = False
    used_bytes: int = 0
    pids: tuple[int, ...] = ()  # those that KFD lists, on the first partition
    bytes_per_pid: int = 0


@dataclass(frozen=True)
class Machine:
    """The hardware of a simulated node."""

    nvidia: tuple[Nvidia, ...] = ()
    amd: tuple[Amd, ...] = ()
    driver_name: str = "nvidia"  # in /proc/devices
    nvml_sleeps: int = 0
    nvml_ignores_fence: bool = False


def plain(count: int = 4) -> Machine:
    """Makes a machine whose minors are out of PCI order, as on many real ones: 2, 3, 0, 1."""
    return Machine(tuple(_nvidia(index, (index + count // 2) % count) for index in range(count)))


def shuffled(count: int = 8) -> Machine:
    minors = [minor for minor in (*_SHUFFLED_MINORS, *range(8, count)) if minor < count]
    return Machine(tuple(_nvidia(index, minor) for index, minor in enumerate(minors)))


def mig(count: int = 8) -> Machine:
    def split(gpu: Nvidia) -> Nvidia:
        uuids = (f"MIG-{gpu.uuid[4:10]}{gi:02x}{gpu.uuid[12:]}" for gi in range(7))
        return replace(gpu, instances=tuple(Instance(gi, 0, uuid) for gi, uuid in enumerate(uuids)))

    return Machine(tuple(map(split, shuffled(count).nvidia)))


def lost(count: int = 4) -> Machine:
    """The second GPU has fallen off the bus."""
    gpus = list(plain(count).nvidia)
    gpus[1:2] = (replace(gpu, uuid_in_procfs=False, nvml_error=_GPU_IS_LOST) for gpu in gpus[1:2])
    return Machine(tuple(gpus))


def amd(count: int = 4) -> Machine:
    """An APU that drives the screen, and accelerators, of which the last has two partitions."""
    cards = (
        Amd(f"0000:{0x40 + index:02x}:00.0", 0xA0223334_44455667 + index, 1 + (index == count - 1))
        for index in range(count)
    )
    return Machine(amd=(Amd("0000:0a:00.0", 0, has_screen=True), *cards))


def ready_made(kind: str, count: int | None) -> Machine | None:
    """None stands for the host's own hardware."""
    if kind == "host":
        if count is not None:
            raise GpufenceError("--node host has this machine's GPUs, so it takes no --gpus")
        return None
    make = {"plain": plain, "shuffled": shuffled, "mig": mig, "lost": lost, "amd": amd}[kind]
    return make() if count is None else make(count)


def _nvidia(index: int, minor: int) -> Nvidia:
    # The addresses and UUIDs that `condor_gpu_discovery -simulate` reports, so that a real
    # HTCondor can run on the node.
    uuid = f"GPU-{(0xA0 + 0x11 * index) % 256:02x}223334-4445-5667-899a-abbccddeeff0"
    return Nvidia(f"0000:{0x40 + index:02x}:00.0", uuid, minor)
