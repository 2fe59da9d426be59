"""The CUDA driver, through `native/driver.c`."""

from __future__ import annotations

import array
import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import Any

from akg_compare.errors import TargetError
from akg_compare.runtime import _native, targets

# A kernel's parameters may take 4 KiB.
MAX_FRAME = 512
NO_STREAM = -1

_NO_DRIVER, _OUT_OF_MEMORY = -1, 2
# The driver does not know the image's format, has no code in it to run, or its PTX is too new.
_IMAGE_REFUSED = (200, 209, 218, 222)
_word, _pointer = ctypes.c_int64, ctypes.c_void_p
_library = ctypes.CDLL(_native.__file__)
_library.akg_cuda_explain.restype = ctypes.c_char_p


def check(status: int) -> None:
    """Raise the error that a driver's status stands for, if any."""
    if not status:
        return
    reason = _library.akg_cuda_explain(status).decode()
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"CUDA: {reason}")
    advice = "check the device with nvidia-smi"
    if status in (_NO_DRIVER, *_IMAGE_REFUSED):
        advice = "install an NVIDIA driver for CUDA 13 (release 580 or later)"
    raise TargetError(f"CUDA: {reason}; {advice}, or move the operands to the CPU")


@functools.cache
def target_of(device: int) -> targets.Target:
    """Return the target of a GPU of this machine."""
    architecture = _word()
    check(_library.akg_cuda_architecture(_word(device), ctypes.byref(architecture)))
    return targets.named(f"sm_{architecture.value}")


def default_target() -> targets.Target:
    """Return the first GPU's target, or with no GPU one that every later GPU can run."""
    try:
        return target_of(0)
    except TargetError:
        return targets.named("sm_80")


class Module:
    """A kernel's image, loaded for every device that can run it."""

    def __init__(self, image: bytes) -> None:
        library, self.kernel = _pointer(), _pointer()
        check(
            _library.akg_cuda_load(
                image, b"kernel", ctypes.byref(library), ctypes.byref(self.kernel)
            )
        )
        weakref.finalize(self, _library.akg_cuda_unload, library).atexit = False


class Queue(ctypes.Structure):
    """A device and a stream on it. Only `read` and `write` wait."""

    _fields_ = (("device", _word), ("stream", _word))

    def launch(self, module: Module, threads: int, frame: Sequence[int]) -> None:
        """Queue a kernel. The frame ends in the number of blocks."""
        words = array.array("q", frame)
        self._call(
            "launch",
            module.kernel,
            _word(threads),
            _pointer(words.buffer_info()[0]),
            _word(len(words)),
        )

    def allocate(self, size: int) -> int:
        address = _word()
        self._call("allocate", _word(size), ctypes.byref(address))
        return address.value

    def free(self, address: int) -> None:
        self._call("free", _word(address))

    def fill(self, address: int, byte: int, size: int) -> None:
        self._call("fill", _word(address), _word(byte), _word(size))

    def write(self, address: int, content: bytes) -> None:
        """Copy these bytes to the device, and wait for the stream."""
        self._call("write", _word(address), _word(len(content)), content)

    def read(self, address: int, size: int) -> bytes:
        """Wait for the stream and return these bytes."""
        host = ctypes.create_string_buffer(size)
        self._call("read", _word(address), _word(size), host)
        return host.raw

    def precede(self, stream: int) -> None:
        """Make another stream wait for all that is queued here."""
        self._call("precede", _word(stream))

    def _call(self, name: str, *arguments: Any) -> None:
        check(getattr(_library, f"akg_cuda_{name}")(ctypes.byref(self), *arguments))
