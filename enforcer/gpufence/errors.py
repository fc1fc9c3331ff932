"""One error type per cause. The message is the one line that an admin reads."""

import sys

from gpufence_hooks.text import printable as printable


class GpufenceError(Exception):
    """Any failure that gpufence reports in one line."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class ConfigError(GpufenceError):
    """The configuration file cannot be used."""


class ProtocolError(GpufenceError):
    """A message on the socket is malformed."""


class RefusedError(GpufenceError):
    """A well-formed request cannot be granted."""


class UnusableGpuError(RefusedError):
    """A name stands for no GPU that can be leased."""


class NeedsNvmlError(UnusableGpuError):
    """A name stands for no GPU that is known, but NVML may know it."""


class NvmlFailedError(UnusableGpuError):
    """A name may stand for a GPU, and NVML could not say."""


class JobEndedError(RefusedError):
    """The job is gone, and needs no lease."""


class NodeError(GpufenceError):
    """The kernel or the driver lacks something, or said no."""


class SchedulerError(GpufenceError):
    """The scheduler gave no usable answer."""


class DaemonDownError(GpufenceError):
    """No daemon answers on the socket."""


def warn(message: str) -> None:
    print(f"gpufence: {printable(message)}", file=sys.stderr)


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return printable(
            f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        )
    return printable(str(error))
