"""The GPUs and their device files."""

import os
from collections.abc import Iterator

from ..findings import Finding, note, some
from ..site import Site
from ..verify import hardware
from . import unfenced


def check(site: Site) -> Iterator[Finding]:
    whole = [gpu for gpu in site.gpus if not gpu.mig]
    instances = len(site.gpus) - len(whole)
    site.seen["driver"] = f"{len(whole) or 'no'} GPU{'s' * (len(whole) > 1)} to fence"
    site.seen["driver"] += f", with {instances} MIG instances" if instances else ""
    if not whole:
        message = "no driver shows a GPU; the guard closes NVIDIA's before their driver loads"
        yield note("no-gpu", message, "nvidia-smi   # on a node that should have some")
    yield from hardware.wrong_files(site.gpus)
    yield from hardware.left_out_by_nvml(site.survey, site.gpus)
    yield from hardware.notes(site.survey, site.gpus)
    yield from unfenced.check(site.gpus)
    nvidia = [gpu for gpu in whole if not gpu.amd and not gpu.problem]
    if missing := [gpu.device for gpu in nvidia if gpu.device and not os.path.exists(gpu.device)]:
        message = f"the driver has not yet made {some(missing)}, and a scheduler may wait for them"
        yield note("no-device-file", message, "systemctl enable --now nvidia-persistenced")
    asleep = {gpu.address for gpu in site.nameless_gpus}
    if nameless := [str(gpu) for gpu in nvidia if gpu.address in asleep]:
        message = (
            f"the driver gives no UUID for {some(nameless)}, so jobs that name one wait for NVML"
        )
        yield note("no-uuid", message, "systemctl enable --now nvidia-persistenced")
