"""Four GPUs whose minors are out of PCI order."""

from gpufence.model import Gpu
from support.node import MINORS, UUIDS

GPUS = [Gpu(f"0000:4{i}:00.0", i, UUIDS[i], 195, MINORS[i]) for i in range(4)]
