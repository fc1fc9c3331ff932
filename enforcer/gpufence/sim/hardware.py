"""Stand-ins for a machine's device nodes, procfs and sysfs files, and NVML.

A stand-in is a pty of the node's own devpts, bind-mounted under a device's name: a real character
device that can be opened and held. /proc/devices gives the ptys' major as the driver's. The first
256 are NVIDIA's minors; those for DRM nodes and MIG capabilities follow.
"""

import itertools
import os
import shutil
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from ..node import linux
from .filesystems import cover
from .machines import Machine, Nvidia

LIBRARIES = Path("/dev/.sim")

_SHARED_NODES = {"nvidia-modeset": 254, "nvidiactl": 255}
_FIRST_DRM = 256
_KFD = _FIRST_DRM + 1  # free, because the BMC has no render node
_GIS, _CIS = 8, 2  # what each GPU has capabilities for
_DRIVER = Path("/proc/driver")
_CLASSES = Path("/sys/class")
_DEVICES = Path("/run/.devices")
_FIRST_CAPABILITY = LIBRARIES / "first-capability"


def install(machine: Machine) -> list[int]:
    """Returns descriptors that must stay open for the stand-ins to work."""
    first_capability = _FIRST_DRM + 2 * (1 + len(machine.nvidia) + 2 * len(machine.amd))
    has_mig = any(gpu.instances for gpu in machine.nvidia)
    # All are taken, so that the terminals which programs open lie outside the fence.
    masters = []
    for _ in range(first_capability + has_mig * len(machine.nvidia) * _GIS * (1 + _CIS)):
        master, slave = os.openpty()
        os.close(slave)
        masters.append(master)
    for name, minor in _SHARED_NODES.items():
        _stand_in(f"/dev/{name}", minor)

    LIBRARIES.mkdir()
    _FIRST_CAPABILITY.write_text(f"{first_capability} {has_mig * len(machine.nvidia)}")
    for built in resources.files(__package__).iterdir():
        if built.name.startswith("_nvml.") and built.name.endswith(".so"):
            (LIBRARIES / "libnvidia-ml.so.1").write_bytes(built.read_bytes())
    cover(_DRIVER)
    _DEVICES.write_text(Path("/proc/devices").read_text())
    linux.mount(str(_DEVICES), Path("/proc/devices"), flags=linux.MS_BIND)
    change_to(machine)
    return masters


def change_to(machine: Machine) -> None:
    """Gives a node this hardware, even as it runs, for as many GPUs as it began with."""
    major = os.major(os.stat("/dev/nvidiactl").st_rdev)
    capabilities = _capabilities()
    names = [machine.driver_name, *_SHARED_NODES] if machine.nvidia else []
    names += ["nvidia-caps"] if capabilities and machine.nvidia else []
    lines = [line for line in _DEVICES.read_text().split("\n") if "nvidia" not in line]
    lines[1:1] = [f"{major:3} {name}" for name in names]
    text = "\n".join(lines).encode()
    with _DEVICES.open("r+b", buffering=0) as devices:  # a reader must never find it empty
        devices.write(text.ljust(_DEVICES.stat().st_size, b"\n"))

    for gpu in machine.nvidia:
        _stand_in(f"/dev/nvidia{gpu.minor}", gpu.minor)
        for minor in (capabilities[name] for name in _capability_names(gpu)):
            _stand_in(f"/dev/nvidia-caps/nvidia-cap{minor}", minor)
    _mirror(LIBRARIES, {"state": "".join(_nvml_state(machine, capabilities))}, prune=False)
    _describe_adapters(machine, major)
    _mirror(_DRIVER, dict(_procfs(machine, capabilities)))


def _capabilities() -> dict[str, int]:
    first, gpus = map(int, _FIRST_CAPABILITY.read_text().split())
    names = (
        f"gpu{minor}/gi{gi}{ci}"
        for minor in range(gpus)
        for gi in range(_GIS)
        for ci in ("", *(f"/ci{number}" for number in range(_CIS)))
    )
    return {name: minor for minor, name in enumerate(names, first)}


def _capability_names(gpu: Nvidia) -> Iterator[str]:
    for gi, ci, _ in gpu.instances:
        yield from (f"gpu{gpu.minor}/gi{gi}", f"gpu{gpu.minor}/gi{gi}/ci{ci}")


def _procfs(machine: Machine, capabilities: dict[str, int]) -> Iterator[tuple[str, str]]:
    if machine.nvidia and capabilities:
        lines = "".join(f"{name}/access {minor}\n" for name, minor in capabilities.items())
        yield "nvidia-caps/mig-minors", f"config 1\nmonitor 2\n{lines}"
    for gpu in machine.nvidia:
        for name in _capability_names(gpu):
            path = f"nvidia/capabilities/{name.replace('/', '/mig/', 1)}/access"
            yield path, f"DeviceFileMinor: {capabilities[name]}\nDeviceFileMode: 292\n"
        yield f"nvidia/capabilities/gpu{gpu.minor}/mig/.keep", ""
        is_named = gpu.uuid_in_procfs and gpu.has_started
        uuid = gpu.uuid if is_named else "GPU-????????-????-????-????-????????????"
        information = (
            f"Model: \t\t {'Simulated GPU' if gpu.has_started else 'Unknown'}\n"
            f"GPU UUID: \t {uuid}\n"
            "Bus Type: \t PCIe\n"
            f"Bus Location: \t {gpu.address}\n"
            f"Device Minor: \t {gpu.minor}\n"
            "GPU Excluded:\t No\n"
        )
        yield f"nvidia/gpus/{gpu.address}/information", information
        if gpu.is_numa:
            yield f"nvidia/gpus/{gpu.address}/numa_status", "Node: 1\nStatus: online\n"


def _nvml_state(machine: Machine, capabilities: dict[str, int]) -> Iterator[str]:
    """Describes the machine in the form that nvml.c reads."""
    yield f"sleep {machine.nvml_sleeps}\n"
    yield "ignore the fence\n" * machine.nvml_ignores_fence
    for gpu in (each for each in machine.nvidia if each.has_started):
        yield f"gpu {gpu.address} {gpu.uuid} {gpu.minor} {gpu.nvml_error} {gpu.used_bytes}\n"
        minors = (capabilities[name] for name in _capability_names(gpu))
        for gi, ci, uuid in gpu.instances:
            yield f"mig {uuid} {gi} {ci} {next(minors)} {next(minors)}\n"
        yield from (f"process {pid} {gpu.bytes_per_pid}\n" for pid in gpu.pids)


def _describe_adapters(machine: Machine, major: int) -> None:
    """card0 is the BMC's, which no job's lease concerns."""
    owners = ["0000:02:00.0", *(gpu.address for gpu in machine.nvidia if gpu.has_drm_nodes)]
    drm = {"card0-VGA-1/status": "connected\n"}
    kfd = {"kfd/topology/nodes/0/properties": "cpu_cores_count 8\n"} if machine.amd else {}
    if machine.amd:
        _stand_in("/dev/kfd", _KFD)
        kfd["kfd/dev"] = f"{major}:{_KFD}\n"
    kfd_nodes = itertools.count(1)
    for card in machine.amd:
        drm[f".pci/{card.address}/mem_info_vram_used"] = f"{card.used_bytes}\n"
        for partition in range(card.partitions):
            number = len(owners)
            owners.append(f"amdgpu_xcp_{number}" if partition else card.address)
            drm |= {f"card{number}-DP-1/status": "connected\n"} if card.has_screen else {}
            node = f"kfd/topology/nodes/{next(kfd_nodes)}"
            kfd[f"{node}/gpu_id"] = f"{number}\n"
            for pid in () if partition else card.pids:
                kfd[f"kfd/proc/{pid}/vram_{number}"] = f"{card.bytes_per_pid}\n"
            kfd[f"{node}/properties"] = (
                f"cpu_cores_count 0\nsimd_count 8\nvendor_id 4098\ndomain 0\n"
                f"location_id {int(card.address[5:7], 16) << 8 | partition}\n"
                f"drm_render_minor {127 + number}\nunique_id {card.unique_id}\n"
            )
    for number, owner in enumerate(owners):
        names = [f"card{number}", *([f"renderD{127 + number}"] if number else [])]
        for minor, name in enumerate(names, _FIRST_DRM + 2 * number):
            _stand_in(f"/dev/dri/{name}", minor)
            drm |= {f"{name}/dev": f"{major}:{minor}\n", f"{name}/device": f"-> ../.pci/{owner}"}
    drm |= {f".pci/{card.address}/vendor": "0x1002\n" for card in machine.amd}
    _mirror(_CLASSES / "drm", drm)
    _mirror(_CLASSES / "kfd", kfd)


def _stand_in(path: str, minor: int) -> None:
    if not (file := Path(path)).exists():
        pty = Path(f"/dev/pts/{minor}")
        pty.chmod(0o666)
        file.parent.mkdir(exist_ok=True)
        file.touch()
        linux.mount(str(pty), file, flags=linux.MS_BIND)


def _mirror(top: Path, files: dict[str, str], prune: bool = True) -> None:
    """Makes a folder hold these files, each in one step. A text after an arrow is a link."""
    wanted = {each for name in files for each in (top / name, *(top / name).parents)}
    for stale in sorted(set(top.rglob("*")) - wanted) if prune else ():
        if stale.is_dir():
            shutil.rmtree(stale)
        else:
            stale.unlink(missing_ok=True)
    for name, text in files.items():
        draft = top / ".draft"
        if text.startswith("-> "):
            draft.symlink_to(text.removeprefix("-> "))
        else:
            draft.write_text(text)
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        draft.replace(top / name)
