"""The node's accelerators and channels that gpufence leaves open."""

from collections.abc import Iterator
from pathlib import Path

from ..findings import Finding, note
from ..gpu import Gpu

# By their files in /dev.
_KINDS = {
    "NVIDIA's IMEX channels, through which jobs share memory between nodes": (
        "nvidia-caps-imex-channels/*",
    ),
    "NVIDIA's switches and links": ("nvidia-nvswitch*", "nvidia-nvlink"),
    "GPUDirect": ("nvidia-fs*", "gdrdrv"),
    "NVIDIA's virtual GPUs": ("nvidia-vgpu*",),
    "a Jetson's GPU and engines": ("nvgpu/*/*", "nvhost-*", "nvmap"),
    "the GPUs of WSL": ("dxg",),
    "other GPUs": ("dri/renderD*", "mali*", "kgsl-3d*"),
    "accelerators, such as Gaudi, TPUs and NPUs": ("accel/*", "accel[0-9]*", "hl[0-9]*", "apex_*"),
    "AWS Neuron": ("neuron[0-9]*",),
    "Tenstorrent": ("tenstorrent/*",),
    "Ascend": ("davinci*",),
    "Cambricon": ("cambricon_*",),
    "Graphcore": ("ipu[0-9]*",),
    "Hailo": ("hailo[0-9]*",),
    "NEC's vector engines": ("ve[0-9]*",),
    "FPGAs": ("xclmgmt*", "xdma[0-9]*", "dfl-port.*", "intel-fpga-port.*"),
    "devices that are passed through": ("vfio/[0-9]*", "vfio/devices/*"),
}
_FIX = "limit who may open them by their mode, or by the scheduler's own device rules"


def check(gpus: list[Gpu]) -> Iterator[Finding]:
    fenced = {file.path for gpu in gpus for file in gpu.drm}
    for kind, patterns in _KINDS.items():
        found = (path for pattern in patterns for path in Path("/dev").glob(pattern))
        names = [str(each) for each in found if each.is_char_device() and str(each) not in fenced]
        if names:
            first, *rest = sorted(names, key=lambda name: (len(name), name))
            files = f"{first} to {rest[-1]}, {len(names)} files" if len(rest) > 7 else ""
            message = f"gpufence does not fence {kind}: {files or ', '.join([first, *rest])}"
            yield note("unfenced-device", message, _FIX)
