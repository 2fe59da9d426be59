"""The adapter for torch."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, TargetError
from akg_compare.interop.adapter import Array, Place
from akg_compare.interop.dlpack import Borrowed
from akg_compare.interop.dlpack_tensors import DLPack
from akg_compare.plan.views import View
from akg_compare.runtime.driver import Queue

# NumPy cannot exchange these with torch, so they cross as integers of the same width.
_CROSSES_AS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


class Torch(DLPack):
    array_type, has_allocator = ("torch", "Tensor"), True

    def place(self, value: Any) -> Place:
        return Place.GPU if value.is_cuda else Place.HOST

    def to_numpy(self, value: Any, name: str) -> Array:
        tensor = _plain(value, name)
        if not tensor.is_cpu:
            raise TargetError(f"{name} is on {tensor.device}; move it to the CPU or to CUDA")
        dtype = dtypes.name_of(tensor.dtype, name)
        if dtype not in _CROSSES_AS:
            return tensor.numpy()
        bits = tensor.view(getattr(sys.modules["torch"], _CROSSES_AS[dtype]))
        return bits.numpy().view(dtypes.to_numpy(dtype))

    def give(self, model: Any, result: Any) -> Any:
        torch, array = sys.modules["torch"], np.asarray(result)
        if (dtype := dtypes.name_of(array.dtype)) not in _CROSSES_AS:
            return torch.from_numpy(array)
        return torch.from_numpy(array.view(_CROSSES_AS[dtype])).view(getattr(torch, dtype))

    def check_out(self, out: Any) -> None:
        if out.requires_grad or out.is_conj() or out.is_neg():
            raise DTypeError("out needs gradients or is a conjugate view; pass a plain tensor")

    def mark_written(self, out: Any) -> None:
        # Or autograd would go on to use what it had saved from there.
        if not out.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(out)

    has_graph_pool = True

    def reserve(self, tensor: Any) -> bool:
        # A storage that cannot grow is another library's memory, which torch's pool does not know.
        if is_in_pool := tensor.untyped_storage().resizable():
            tensor.record_stream(sys.modules["torch"].cuda.current_stream(tensor.get_device()))
        return is_in_pool

    def device(self, tensor: Any) -> int:
        return tensor.get_device()

    def stream(self, tensor: Any) -> int:
        return sys.modules["torch"].cuda.current_stream(tensor.get_device()).cuda_stream

    def borrow(self, tensor: Any, name: str, stream: int, is_own_stream: bool) -> Borrowed:
        tensor = _plain(tensor, name)
        if is_own_stream:
            view = View.strided(dtypes.name_of(tensor.dtype, name), tensor.shape, tensor.stride())
            return Borrowed(tensor.data_ptr(), view, True, tensor)
        # torch orders an export after the stream of its current device.
        with sys.modules["torch"].cuda.device(tensor.device):
            return super().borrow(tensor, name, stream, False)

    def empty(self, model: Any, queue: Queue, view: View) -> tuple[int, Callable[[], Any]]:
        torch = sys.modules["torch"]
        options = {"dtype": getattr(torch, view.dtype), "device": model.device}
        tensor = torch.empty_strided(view.shape, view.element_strides, **options)
        return tensor.data_ptr(), lambda: tensor


def share_plain(values: Sequence[Any]) -> list[Any] | None:
    """Take torch tensors and Python scalars the short way, if there is nothing else among them."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    kinds = set(map(type, values))
    if tensor not in kinds or not kinds <= {tensor, *dtypes.WEAK_TYPES}:
        return None
    if any(each.is_cuda for each in values if type(each) is tensor):
        return None
    try:
        return [each.numpy() if type(each) is tensor else each for each in values]
    except (RuntimeError, TypeError):
        # It needs gradients, is sparse, or has a dtype that NumPy lacks.
        return None


def _plain(tensor: Any, name: str) -> Any:
    """Return a dense tensor whose memory holds its values."""
    if tensor.is_nested or str(tensor.layout) != "torch.strided" or hasattr(tensor, "get_mask"):
        raise DTypeError(f"{name} is sparse, ragged or masked; make it a dense tensor first")
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor
