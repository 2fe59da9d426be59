"""GPU memory of our own, which other libraries take through DLPack."""

import weakref

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import OptionError
from akg_compare.interop import dlpack
from akg_compare.ir.plan.strided import View
from akg_compare.runtime import holding
from akg_compare.runtime.driver import Queue

_HOST = dlpack.HOST_DEVICES[0], 0


class DeviceArray:
    """A dense result, for a library that can only import through DLPack."""

    def __init__(self, queue: Queue, view: View) -> None:
        # The queue of the last call to use it. Its stream may be gone by now, but not its event.
        self.queue, self._view = queue, view
        try:
            self.address = queue.allocate(view.nbytes)
        except MemoryError:
            holding.release(wait=True)
            self.address = queue.allocate(view.nbytes)
        self.shape, self.dtype = view.shape, dtypes.to_numpy(view.dtype)
        weakref.finalize(self, holding.free, queue.device, self.address).atexit = False

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA_DEVICES[0], self.queue.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        own = self.__dlpack_device__()
        device = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
        if device != own and (device != _HOST or copy is False):
            # The specification names this error, and consumers look for it.
            raise BufferError(
                f"the result is on DLPack device {own}, not {device}; take it there, or as a copy "
                "on the CPU"
            )
        if stream is not None and not _is_stream(stream):
            raise OptionError(
                f"stream is {stream!r}; give a stream's handle, 1 for the default stream, 2 for "
                "the thread's, or -1 for none"
            )
        is_copy = bool(copy) or device != own
        is_named = stream not in (None, dlpack.NO_STREAM)
        queue = Queue(own[1], stream if is_named else dlpack.DEFAULT_STREAM)
        if is_copy and queue.capture():
            raise BufferError("a result cannot be copied while a CUDA graph is captured; share it")
        if (done := self.queue.done) and (is_copy or stream != dlpack.NO_STREAM):
            # A graph cannot wait for what is outside it.
            done.wait() if queue.capture() else done.precede(queue.stream)
        address, owner = self._copied(queue, device == own) if is_copy else (self.address, self)
        version = dlpack.VERSION if max_version and max_version[0] >= dlpack.VERSION[0] else None
        return dlpack.lend(address, device, self._view, owner, version, dlpack.IS_COPIED * is_copy)

    def _copied(self, queue: Queue, is_on_gpu: bool) -> tuple[int, object]:
        size = self._view.nbytes
        if not is_on_gpu:
            content = np.frombuffer(queue.read(self.address, size), np.uint8).copy()
            return content.ctypes.data, content
        twin = DeviceArray(queue, self._view)
        queue.copy(twin.address, self.address, size)
        holding.until_done(queue, (self, twin), 2 * size)
        return twin.address, twin


def _is_stream(number: object) -> bool:
    """DLPack forbids 0, which could be either default stream."""
    return type(number) is int and (number == dlpack.NO_STREAM or 0 < number < 2**63)
