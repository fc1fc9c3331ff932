"""A node with every kind of GPU, and the names that each goes by."""

from dataclasses import replace

from gpufence.gpu import Amd, DeviceFile, Gpu, Mig
from unit.gpus import GPUS


def _instance(gi):
    minors = (gi * 10, gi * 10 + 1)
    files = tuple(DeviceFile(f"/dev/nvidia-caps/nvidia-cap{each}", 511, each) for each in minors)
    uuid = f"MIG-e{gi}223334-4445-5667-899a-abbccddeeff0"
    return replace(GPUS[3], uuid=uuid, capabilities=files, mig=Mig(GPUS[3].uuid, gi, 0))


def _partition(number):
    render = DeviceFile(f"/dev/dri/renderD{130 + number}", 226, 130 + number)
    uuid = None if number else "GPU-f00dcafe12345678"
    place = Amd(number, number, 0)
    return Gpu("0001:c1:00.0", 4 + number, uuid, *render.device, None, (render,), (), amd=place)


NODE = [*GPUS, _instance(1), _instance(2), _partition(0), _partition(1)]


def names(gpu):
    """In lower case."""
    if gpu.mig:
        parents = names(GPUS[gpu.index])
        by_ids = [f"{each}/{gpu.mig.gi}/{gpu.mig.ci}" for each in parents if "/" not in each]
        found = [gpu.uuid, gpu.uuid[:12], f"GPU-{gpu.uuid}", *by_ids, f"MIG-{by_ids[-1]}"]
    else:
        found = [str(gpu.index), f"CUDA{gpu.index}", gpu.device, gpu.device.rpartition("/")[2]]
        if not gpu.amd:
            found += [gpu.address, f"0000{gpu.address}", gpu.address[5:]]
        elif gpu.amd.partition:
            found.append(gpu.key)
        if gpu.uuid:
            found += [gpu.uuid[4:], gpu.uuid[:6], gpu.uuid[:12], gpu.uuid]
    return [each.lower() for each in found]
