"""The assumptions, and what came of trying one."""

from dataclasses import dataclass

CONFIRMED, REFUTED, NOT_CHECKED = "confirmed", "refuted", "not checked"

ASSUMPTIONS = {
    "kernel": "A lease opens its GPU's files and no others",
    "nvml-denied": "Without a lease, NVML shows no GPU",
    "nvml-own": "With one, NVML shows its GPU alone",
    "denied": "Without a lease, {runtime} finds no GPU",
    "usable": "With one, {runtime} can use its memory",
    "own": "With one, {runtime} finds no other GPU",
    "renumbered": "That GPU is number 0",
    "holder-seen": "The scan finds the holder",
    "holder-listed": "The driver lists the holder",
    "released": "SIGKILL releases the GPU",
    "memory-back": "Its memory is then free",
    "mig": "A MIG instance's lease shows no other instance",
    "mig-denied": "Without its capabilities, CUDA finds no instance",
    "free-gpu": "A GPU of this kind is free to try",
}


@dataclass(frozen=True)
class Result:
    """One assumption, for one GPU or for the node."""

    gpu: str | None
    assumption: str  # its key
    text: str
    outcome: str
    detail: str
    applies: bool = True  # False if this node has nothing to try it on
    seconds: float | None = None
