"""The CUDA driver, through `native/driver.c`."""

import ctypes
import functools
import weakref
from typing import Any

from akg_compare.errors import TargetError
from akg_compare.runtime import _native, targets

NO_STREAM = -1

_NO_DRIVER, _OUT_OF_MEMORY = -1, 2
# The driver does not know the image's format, has no code in it to run, or its PTX is too new.
_IMAGE_REFUSED = (200, 209, 218, 222)
_int, _pointer = ctypes.c_int64, ctypes.c_void_p
_library = ctypes.CDLL(_native.__file__)
_library.akg_cuda_explain.restype = ctypes.c_char_p


def failure(result: int) -> Exception:
    """Return the error that a driver's result stands for."""
    reason = _library.akg_cuda_explain(result).decode()
    if result == _OUT_OF_MEMORY:
        return MemoryError(f"CUDA: {reason}")
    advice = "check the device with nvidia-smi"
    if result in (_NO_DRIVER, *_IMAGE_REFUSED):
        advice = "install an NVIDIA driver for CUDA 13 (release 580 or later)"
    return TargetError(f"CUDA: {reason}; {advice}, or move the operands to the CPU")


def _call(name: str, *arguments: Any) -> None:
    if result := getattr(_library, f"akg_cuda_{name}")(*arguments):
        raise failure(result)


@functools.cache
def target_of(device: int) -> targets.Target:
    """Return the target of a GPU of this machine."""
    architecture = _int()
    _call("architecture", _int(device), ctypes.byref(architecture))
    return targets.named(f"sm_{architecture.value}")


class Module:
    """A kernel's image, loaded for every device that can run it."""

    def __init__(self, image: bytes) -> None:
        library, self._kernel = _pointer(), _pointer()
        _call("load", image, b"kernel", ctypes.byref(library), ctypes.byref(self._kernel))
        weakref.finalize(self, _library.akg_cuda_unload, library).atexit = False

    def address(self, _symbol: str) -> int:
        """Return the handle of its one kernel."""
        return self._kernel.value or 0


class Queue(ctypes.Structure):
    """A device and a stream on it. Only `read` and `write` wait."""

    _fields_ = (("device", _int), ("stream", _int))

    def allocate(self, size: int) -> int:
        address = _int()
        _call("allocate", ctypes.byref(self), _int(size), ctypes.byref(address))
        return address.value

    def free(self, address: int) -> None:
        _call("free", ctypes.byref(self), _int(address))

    def write(self, address: int, content: bytes) -> None:
        """Copy these bytes to the device, and wait for the stream."""
        _call("write", ctypes.byref(self), _int(address), _int(len(content)), content)

    def read(self, address: int, size: int) -> bytes:
        """Wait for the stream and return these bytes."""
        host = ctypes.create_string_buffer(size)
        _call("read", ctypes.byref(self), _int(address), _int(size), host)
        return host.raw

    def precede(self, stream: int) -> None:
        """Make another stream wait for all that is queued here."""
        _call("precede", ctypes.byref(self), _int(stream))
