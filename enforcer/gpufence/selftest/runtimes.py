"""The few calls of CUDA's driver library, or of HIP, that show whether a GPU can be used."""

import contextlib
import ctypes
import uuid
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from ..gpu import pci_address

BYTES = 512 << 20  # more than an idle GPU has in use, so that a leak shows
UNKNOWN = "an unknown address"

_PATTERN = 0xA5
_CUDA_COMPUTE_MODE = 20  # CU_DEVICE_ATTRIBUTE_COMPUTE_MODE


def card_at(address: str) -> tuple[int, ...]:
    """Leaves out the PCI function, in whose place an AMD partition has its number."""
    return (pci_address(address) or ())[:3]


class CallError(Exception):
    """A call has returned an error."""


class Runtime:
    """CUDA. Making one raises OSError if its library is missing."""

    _LIBRARIES: tuple[str, ...] = ("libcuda.so.1",)
    _PREFIX = "cu"
    _COUNT = "DeviceGetCount"
    _ALLOCATE, _FILL, _READ = "MemAlloc_v2", "MemsetD8_v2", "MemcpyDtoH_v2"

    def __init__(self) -> None:
        for name in self._LIBRARIES:
            try:
                self._library = ctypes.CDLL(name)
                return
            except OSError as error:
                failure = error
        raise failure

    def addresses(self) -> list[str]:
        """Lists the PCI address of each GPU that it finds, in its own order."""
        count, text = c_int(), ctypes.create_string_buffer(32)
        self._call("Init", 0)
        self._call(self._COUNT, byref(count))
        found = []
        for ordinal in range(count.value):
            text.value = UNKNOWN.encode()
            with contextlib.suppress(CallError):  # it has found one, even so
                self._call("DeviceGetPCIBusId", text, len(text), self._device(ordinal))
            found.append(text.value.decode(errors="replace"))
        return found

    def first_uuid(self) -> str | None:
        """The second version of this call gives a MIG instance's own."""
        raw = ctypes.create_string_buffer(16)
        if not hasattr(self._library, "cuDeviceGetUuid_v2"):
            return None
        self._call("DeviceGetUuid_v2", raw, self._device(0))
        return str(uuid.UUID(bytes=raw.raw))

    def is_exclusive(self) -> bool:
        """Whether a context on the first GPU would keep every other process from making one."""
        mode = c_int()
        self._call("DeviceGetAttribute", byref(mode), _CUDA_COMPUTE_MODE, self._device(0))
        return mode.value != 0

    def use_memory(self) -> None:
        """Fills memory on the first GPU, reads its end back, and keeps it."""
        memory, last = c_uint64(), ctypes.c_ubyte()
        self._enter_first()
        self._call(self._ALLOCATE, byref(memory), c_size_t(BYTES))
        self._call(self._FILL, memory, ctypes.c_ubyte(_PATTERN), c_size_t(BYTES))
        self._call(self._READ, byref(last), c_uint64(memory.value + BYTES - 1), c_size_t(1))
        if last.value != _PATTERN:
            raise CallError(f"it wrote {_PATTERN:#x} and read {last.value:#x}")

    def _enter_first(self) -> None:
        context = c_void_p()
        self._call("DevicePrimaryCtxRetain", byref(context), self._device(0))
        self._call("CtxSetCurrent", context)

    def _device(self, ordinal: int) -> c_int:
        device = c_int()
        self._call("DeviceGet", byref(device), ordinal)
        return device

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, self._PREFIX + name)(*arguments):
            raise CallError(f"{self._PREFIX}{name} gives error {code}")


class Hip(Runtime):
    """ROCm's runtime, which has most of the same calls."""

    _LIBRARIES = ("/opt/rocm/lib/libamdhip64.so", *(f"libamdhip64.so.{n}" for n in (5, 6, 7)))
    _PREFIX = "hip"
    _ALLOCATE, _FILL, _READ = "Malloc", "MemsetD8", "MemcpyDtoH"
    _COUNT = "GetDeviceCount"

    def is_exclusive(self) -> bool:
        return False

    def _enter_first(self) -> None:
        self._call("SetDevice", 0)
