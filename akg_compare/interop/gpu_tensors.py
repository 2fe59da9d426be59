"""Takes in CUDA tensors where they lie, and makes results of the same kind."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, ShapeError, TargetError
from akg_compare.interop import arrays, dlpack
from akg_compare.interop.dlpack import Borrowed
from akg_compare.plan.steps import View
from akg_compare.runtime.driver import NO_STREAM, Queue

# DLPack's number for the default stream, which the driver calls 0.
_DEFAULT_STREAM = 1


class Session:
    """One call's device and stream: those of its first GPU tensor, whose kind the results take."""

    def __init__(self, values: Sequence[Any], names: Sequence[str]) -> None:
        named = zip(names, values, strict=True)
        self._first_name, self._model = next(each for each in named if dlpack.is_on_gpu(each[1]))
        device = _device_of(self._model)
        self.queue = Queue(device, self._current_stream(device))

    def take(self, value: Any, name: str) -> Any:
        """Return a GPU tensor's memory, a Python scalar as it is, or a host scalar as NumPy's."""
        if type(value) in dtypes.WEAK_TYPES:
            return value
        if not dlpack.is_on_gpu(value) and not (on_host := arrays.take(value, name)).ndim:
            return on_host[()]
        return self.take_tensor(value, name)

    def take_tensor(self, value: Any, name: str) -> Borrowed:
        """Return the memory of a tensor that must be on the GPU."""
        if not dlpack.is_on_gpu(value):
            raise self._two_devices(name, "the CPU")
        if _device_of(value) != self.queue.device:
            raise self._two_devices(name, f"GPU {_device_of(value)}")
        if arrays.is_torch(value) and arrays.is_torch(self._model):
            tensor = arrays.plain_torch(value, name)
            view = View.strided(
                arrays.dtype_name(tensor.dtype, name), tensor.shape, tensor.stride()
            )
            memory = Borrowed(tensor.data_ptr(), view, True, tensor)
        elif _is_cupy(value) and _is_cupy(self._model):
            memory = _borrow_cupy(value, name)
        else:
            tensor = arrays.plain_torch(value, name) if arrays.is_torch(value) else value
            with _on_device_of(tensor):
                memory = dlpack.borrow(tensor, name, stream=self.queue.stream or _DEFAULT_STREAM)
        _check_aligned([memory.address], memory.view.dtype, name)
        return memory

    def take_out(self, out: Any) -> Borrowed:
        """Return the memory behind `out=`."""
        if not hasattr(out, "__dlpack__"):
            raise DTypeError(f"out must be a tensor on the GPU, not {type(out).__name__}")
        if arrays.is_torch(out):
            arrays.check_torch_out(out)
        memory = self.take_tensor(out, "out")
        if not memory.is_writable:
            raise ShapeError("out is read-only; pass a writable tensor, or leave out= away")
        return memory

    def empty(self, view: View) -> tuple[int, Callable[[], Any]]:
        """Allocate a result. Returns its address, and what hands it over once it is written."""
        if arrays.is_torch(self._model):
            torch = sys.modules["torch"]
            options = {"dtype": getattr(torch, view.dtype), "device": self._model.device}
            tensor = torch.empty_strided(view.shape, view.element_strides, **options)
            return tensor.data_ptr(), lambda: tensor
        if _is_cupy(self._model):
            cupy = sys.modules["cupy"]
            with self._model.device:
                memory = cupy.cuda.alloc(view.nbytes)
                tensor = cupy.ndarray(
                    view.shape, dtypes.to_numpy(view.dtype), memory, view.byte_strides
                )
            return memory.ptr, lambda: tensor
        own = DeviceArray(self.queue, view)
        from_dlpack = dlpack.importer_of(self._model)
        return own.address, lambda: from_dlpack(own) if from_dlpack else own

    def scratch(self, size: int) -> tuple[int, Callable[[], Any]]:
        """Allocate bytes for this call. Returns their address, and what to call after their use."""
        if self.has_allocator:
            # The library's pool keeps its memory, where the driver's gives it up at every wait.
            return self.empty(View.dense("uint8", [size]))
        address = self.queue.allocate(size)
        return address, lambda: self.queue.free(address)

    @property
    def has_allocator(self) -> bool:
        """Whether the tensors' library allocates the results, which it does in any memory order."""
        return arrays.is_torch(self._model) or _is_cupy(self._model)

    def _current_stream(self, device: int) -> int:
        if arrays.is_torch(self._model):
            return sys.modules["torch"].cuda.current_stream(device).cuda_stream
        if _is_cupy(self._model):
            with self._model.device:
                return sys.modules["cupy"].cuda.get_current_stream().ptr
        ffi = sys.modules.get("tvm_ffi")
        return ffi.get_raw_stream(ffi.device("cuda", device)) if ffi else 0

    def _two_devices(self, name: str, place: str) -> TargetError:
        return TargetError(
            f"{self._first_name} is on GPU {_device_of(self._model)} but {name} is on {place}; "
            "move them to one device"
        )


class DeviceArray:
    """A result in GPU memory of our own, for a library that can only import through DLPack."""

    def __init__(self, queue: Queue, view: View) -> None:
        self._queue, self._view = queue, view
        # Outside any stream, since the library that takes it over may use it on another.
        unordered = Queue(queue.device, NO_STREAM)
        self.address = unordered.allocate(view.nbytes)
        self.shape, self.dtype = view.shape, dtypes.to_numpy(view.dtype)
        weakref.finalize(self, unordered.free, self.address).atexit = False

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA_DEVICES[0], self._queue.device

    def __dlpack__(self, *, stream: int | None = None, **_: Any) -> Any:
        wanted = _DEFAULT_STREAM if stream is None else stream
        if wanted not in (NO_STREAM, self._queue.stream or _DEFAULT_STREAM):
            self._queue.precede(wanted)
        return dlpack.lend(
            self.address, self.__dlpack_device__(), self._view, self, self._view.element_strides
        )


def read(tensor: Any, index: Sequence[int] | None = None) -> Any:
    """Wait for a GPU tensor, and return one element or all of a small one as Python values."""
    session = Session([tensor], ["the tensor"])
    address, view, _, _owner = session.take_tensor(tensor, "the tensor")
    if index is not None:
        address += sum(at * stride for at, stride in zip(index, view.byte_strides, strict=True))
        view = View.dense(view.dtype, ())
    content = session.queue.read(address, view.nbytes)
    return np.frombuffer(content, dtypes.to_numpy(view.dtype)).reshape(view.shape).tolist()


def _is_cupy(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _borrow_cupy(array: Any, name: str) -> Borrowed:
    """Its own attributes are quicker than DLPack, and give the strides of a field of records."""
    dtype = arrays.dtype_name(array.dtype, name)
    unit = _check_aligned(array.strides, dtype, name)
    view = View(dtype, array.shape, tuple([stride // unit for stride in array.strides]))
    return Borrowed(array.data.ptr, view, True, array)


def _check_aligned(offsets: Sequence[int], dtype: str, name: str) -> int:
    """Return the bytes of one real number, which every offset must be a multiple of."""
    unit = dtypes.itemsize(dtypes.part_of(dtype))
    if any(offset % unit for offset in offsets):
        raise DTypeError(f"{name} is not aligned to its elements; pass a copy of it")
    return unit


def _on_device_of(tensor: Any) -> contextlib.AbstractContextManager[Any]:
    """Both libraries order a DLPack export after the stream of their current device."""
    if arrays.is_torch(tensor):
        return sys.modules["torch"].cuda.device(tensor.device)
    return tensor.device if _is_cupy(tensor) else contextlib.nullcontext()


def _device_of(tensor: Any) -> int:
    return tensor.get_device() if arrays.is_torch(tensor) else int(tensor.__dlpack_device__()[1])
