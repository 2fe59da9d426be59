"""The adapter for CuPy."""

import sys
from collections.abc import Callable
from typing import Any

from akg_compare import dtypes
from akg_compare.interop.dlpack import Borrowed, check_aligned
from akg_compare.interop.dlpack_tensors import DLPack
from akg_compare.plan.views import View
from akg_compare.runtime.driver import Queue


class CuPy(DLPack):
    array_type, has_allocator = ("cupy", "ndarray"), True

    def stream(self, tensor: Any) -> int:
        with tensor.device:
            return sys.modules["cupy"].cuda.get_current_stream().ptr

    def borrow(self, tensor: Any, name: str, stream: int, is_own_stream: bool) -> Borrowed:
        if not is_own_stream:
            # CuPy orders an export after the stream of its current device.
            with tensor.device:
                return super().borrow(tensor, name, stream, False)
        # Its own attributes are quicker than DLPack, and give the strides of a field of records.
        dtype = dtypes.name_of(tensor.dtype, name)
        check_aligned(tensor.strides, dtype, name)
        view = View.of_bytes(dtype, tensor.shape, tensor.strides)
        return Borrowed(tensor.data.ptr, view, True, tensor)

    def empty(self, model: Any, queue: Queue, view: View) -> tuple[int, Callable[[], Any]]:
        cupy, dtype = sys.modules["cupy"], dtypes.to_numpy(view.dtype)
        with model.device:
            memory = cupy.cuda.alloc(view.nbytes)
            tensor = cupy.ndarray(view.shape, dtype, memory, view.byte_strides)
        return memory.ptr, lambda: tensor
