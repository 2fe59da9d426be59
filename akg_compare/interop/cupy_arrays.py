"""The adapter for CuPy."""

import functools
import sys
from collections.abc import Callable

from akg_compare import dtypes
from akg_compare.interop.adapter import Tensor
from akg_compare.interop.dlpack import Borrowed, check_aligned
from akg_compare.interop.dlpack_tensors import DLPack
from akg_compare.ir.plan.strided import View
from akg_compare.runtime.driver import Queue


class CuPy(DLPack):
    array_type, has_allocator = ("cupy", "ndarray"), True

    def stream(self, tensor: Tensor) -> int:
        with tensor.device:
            return sys.modules["cupy"].cuda.get_current_stream().ptr

    def borrow(self, tensor: Tensor, name: str, stream: int, is_own_stream: bool) -> Borrowed:
        if not is_own_stream:
            # CuPy orders an export after the stream of its current device.
            with tensor.device:
                return super().borrow(tensor, name, stream, False)
        # Its own attributes are quicker than DLPack, and give the strides of a field of records.
        view = _view_of(tensor.dtype, tensor.shape, tensor.strides, name)
        return Borrowed(tensor.data.ptr, view, True, tensor)

    def empty(self, model: Tensor, queue: Queue, view: View) -> tuple[int, Callable[[], Tensor]]:
        cupy, (nbytes, dtype, strides) = sys.modules["cupy"], _layout_of(view)
        with model.device:
            memory = cupy.cuda.alloc(nbytes)
            tensor = cupy.ndarray(view.shape, dtype, memory, strides)
        return memory.ptr, lambda: tensor


@functools.lru_cache(maxsize=1024)
def _view_of(dtype: object, shape: tuple[int, ...], strides: tuple[int, ...], name: str) -> View:
    check_aligned(strides, own := dtypes.name_of(dtype, name), name)
    return View.of_bytes(own, shape, strides)


@functools.lru_cache(maxsize=1024)
def _layout_of(view: View) -> tuple[int, object, tuple[int, ...]]:
    return view.nbytes, dtypes.to_numpy(view.dtype), view.byte_strides
