"""The CUDA driver, through `native/driver.c`."""

import array
import ctypes
import functools
import hashlib
import weakref
from collections.abc import Callable
from typing import Literal

from akg_compare.errors import TargetError
from akg_compare.runtime import _native, targets, toolkit

_NO_DRIVER, _OUT_OF_MEMORY, _NOT_READY = -1, 2, 600
_NOT_IN_A_CAPTURE, _CAPTURE_INVALIDATED, _CAPTURE_ELSEWHERE = 900, 901, 906
_RELAXED = 2
_OUTSIDE = "make this call before or after the capture"
_RELEASES = " or ".join(
    f"CUDA {major} (release {release} or later, for kernels built with the `{extra}` extra)"
    for major, (extra, release) in toolkit.RELEASES.items()
)
_NEWER_DRIVER = f"install an NVIDIA driver for {_RELEASES}, or move the operands to the CPU"
_ADVICE = {
    # There is none, it does not know the image's format, or it has no code in the image to run.
    **dict.fromkeys((_NO_DRIVER, 200, 209, 218), _NEWER_DRIVER),
    222: "its PTX needs a driver as new as the NVRTC that built it; install one, or compile the "
    "kernel for this GPU",
    _NOT_IN_A_CAPTURE: _OUTSIDE,
    _CAPTURE_INVALIDATED: "end the CUDA graph's capture, and begin it again",
    _CAPTURE_ELSEWHERE: f"the default stream cannot be used while a CUDA graph is captured, so "
    f"make the capturing stream the current one, or {_OUTSIDE}",
}
_int, _pointer = ctypes.c_int64, ctypes.c_void_p
_library = ctypes.CDLL(_native.__file__)
_library.akg_cuda_explain.restype = ctypes.c_char_p
_kernels: dict[bytes, int] = {}


def failure(result: int) -> Exception:
    """Return the error that a driver's result stands for."""
    reason = _library.akg_cuda_explain(result).decode()
    if result == _OUT_OF_MEMORY:
        return MemoryError(f"CUDA: {reason}")
    advice = _ADVICE.get(
        result, "check the device with nvidia-smi, or move the operands to the CPU"
    )
    return TargetError(f"CUDA: {reason}; {advice}")


def not_captured(cause: str, fix: str = _OUTSIDE) -> TargetError:
    """Return the error for a call that is refused before it can invalidate a capture."""
    return TargetError(f"the call cannot be captured in a CUDA graph, since {cause}; {fix}")


def not_loaded() -> TargetError:
    fix = "make the same call once before the capture"
    return not_captured("its kernel is not loaded yet", fix)


def _call(name: str, *arguments: object) -> None:
    if result := getattr(_library, f"akg_cuda_{name}")(*arguments):
        raise failure(result)


@functools.cache
def target_of(device: int) -> targets.Target:
    """Return the target of a GPU of this machine."""
    architecture = _int()
    _call("architecture", _int(device), ctypes.byref(architecture))
    return targets.named(f"sm_{architecture.value}")


def kernel_in(image: bytes, is_capturing: bool = False) -> int:
    """Return the handle of an image's one kernel, for every device that can run it.

    It stays loaded, since a stream or a graph may hold it for any length of time.
    """
    if (digest := hashlib.sha256(image).digest()) not in _kernels:
        if is_capturing:
            raise not_loaded()
        _call("load", image, b"kernel", ctypes.byref(kernel := _pointer()))
        _kernels[digest] = kernel.value or 0
    return _kernels[digest]


class beside_captures:
    """Sets this thread's capture mode to relaxed, so that unrelated work invalidates no capture."""

    def __enter__(self) -> None:
        self._mode = _library.akg_cuda_swap_mode(_RELAXED)

    def __exit__(self, *_: object) -> None:
        _library.akg_cuda_swap_mode(self._mode)


def release(device: int, address: int) -> bool:
    """Free memory in the default stream. Returns False if a capture keeps that from use."""
    return _library.akg_cuda_release(_int(device), _int(address)) != _CAPTURE_ELSEWHERE


class Event:
    """A point in a stream, which may outlive the stream."""

    def __init__(self, device: int, handle: ctypes.c_void_p) -> None:
        self._where = _int(device), handle
        weakref.finalize(self, _library.akg_cuda_forget, *self._where).atexit = False

    def has_passed(self) -> bool:
        """A device that has failed runs nothing more, so that counts too."""
        return _library.akg_cuda_query(*self._where, False) != _NOT_READY

    def wait(self) -> None:
        _call("query", *self._where, True)

    def precede(self, stream: int) -> None:
        """Make a stream wait for it."""
        _call("precede", *self._where, _int(stream))


class Queue(ctypes.Structure):
    """A device and a stream on it. Only `read` waits."""

    _fields_ = (("device", _int), ("stream", _int))
    # The end of the call that it was made for, once that is queued.
    done: Event | None = None

    def allocate(self, size: int, pool: Literal["allocate", "scratch"] = "allocate") -> int:
        address = _int()
        _call(pool, ctypes.byref(self), _int(size), ctypes.byref(address))
        return address.value

    def free(self, address: int) -> None:
        _call("free", ctypes.byref(self), _int(address))

    def copy(self, address: int, source: int, size: int) -> None:
        _call("copy", ctypes.byref(self), _int(address), _int(size), _int(source))

    def write(self, address: int, content: bytes) -> None:
        """Queue a copy of these bytes to the device."""
        _call("write", ctypes.byref(self), _int(address), _int(len(content)), content)

    def read(self, *spans: int) -> bytes:
        """Wait for the stream, once, and return the bytes at each address and size in turn."""
        host, listed = ctypes.create_string_buffer(sum(spans[1::2])), array.array("q", spans)
        _call("read", ctypes.byref(self), listed.tobytes(), _int(len(spans) // 2), host)
        return host.raw

    def mark(self) -> Event:
        """Return the point after all that is queued here."""
        _call("mark", ctypes.byref(self), ctypes.byref(handle := _pointer()))
        return Event(self.device, handle)

    def capture(self) -> int:
        """Return a number for the capture that the stream is in, or 0."""
        _call("capture", ctypes.byref(self), ctypes.byref(number := _int()))
        return number.value

    def follow_graph(self) -> Callable[[], bool]:
        """Return a test of whether the captured graph is gone. Never call it after a True."""
        _call("follow_graph", ctypes.byref(self), ctypes.byref(flag := _pointer()))
        return lambda: bool(_library.akg_cuda_has_ended(flag))
