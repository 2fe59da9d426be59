"""Takes in arrays, lists and other libraries' tensors with no copy, and hands results back."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, ShapeError, TargetError
from akg_compare.interop import dlpack
from akg_compare.plan.steps import View
from akg_compare.shapes.rules import MAX_RANK

Array = np.ndarray[Any, Any]

_FOREIGN_ALIGNMENT = 64
# NumPy cannot exchange these with torch, so they cross as integers of the same width.
_CROSSES_AS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


def is_torch(value: object) -> bool:
    """Say whether this is a torch tensor, without importing torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def take(value: Any, name: str) -> Any:
    """Return a Python scalar as it is, and anything else as an array that a kernel can read."""
    if type(value) in dtypes.WEAK_TYPES:
        return value
    array = _as_ndarray(value, name)
    if array.dtype.hasobject and not hasattr(value, "dtype"):
        raise DTypeError(
            f"{name}, a {type(value).__name__}, is not made of numbers that fit one dtype; "
            f"pass an array or a list of one of {', '.join(dtypes.DTYPES)}"
        )
    dtype_name(array.dtype, name)
    if array.dtype.isnative and array.flags.aligned:
        return array
    # Broadcast axes stay broadcast, or the copy could be far larger than the data.
    stored = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    return np.broadcast_to(stored.astype(array.dtype.newbyteorder("=")), array.shape)


def share_plain_torch(values: Sequence[Any]) -> list[Any] | None:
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


def take_out(out: Any) -> Array:
    """Return the array behind `out=`."""
    if not hasattr(out, "__dlpack__"):
        raise DTypeError(f"out must be an array or a tensor, not {type(out).__name__}")
    if is_torch(out):
        check_torch_out(out)
    array = _as_ndarray(out, "out")
    if not array.flags.writeable:
        raise ShapeError("out is read-only; pass a writable array, or leave out= away")
    return array


def check_torch_out(out: Any) -> None:
    """Refuse a tensor that a kernel cannot write behind torch's back."""
    if out.requires_grad or out.is_conj() or out.is_neg():
        raise DTypeError("out needs gradients or is a conjugate view; pass a plain tensor")


def mark_written(out: Any) -> None:
    """Tell autograd of a write to `out`, so that it does not use what it saved from there."""
    if is_torch(out) and not out.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(out)


def check_out(out: View, result: View, is_tuple: bool, operands: str) -> None:
    """Refuse an `out=` that cannot take the result."""
    if is_tuple:
        raise DTypeError("out= takes one array, but the function returns a tuple; leave it away")
    if out.shape != result.shape:
        raise ShapeError(
            f"out has shape {out.shape}, but {operands or 'the scalars'} give {result.shape}; "
            "pass an array of that shape"
        )
    if out.dtype != result.dtype:
        raise DTypeError(
            f"out has dtype {out.dtype}, but {operands or 'the scalars'} give {result.dtype}; pass "
            "an array of that dtype, or convert the result with dtype= or ac.astype"
        )
    axes = sorted((abs(s), n) for s, n in zip(out.strides, out.shape, strict=True) if n > 1)
    reach = 0
    for stride, size in axes:
        if stride <= reach and 0 not in out.shape:
            raise ShapeError("out has elements that may share memory; pass a copy of it")
        reach += stride * (size - 1)


def view_of(operand: Any) -> View:
    """Describe what `take` returned."""
    if not isinstance(operand, np.ndarray):
        return View(dtypes.WEAK_TYPES[type(operand)], (), ())
    dtype = dtype_name(operand.dtype, "out")
    unit = operand.itemsize // (2 if dtype in dtypes.COMPLEX else 1)
    return View(dtype, operand.shape, tuple([stride // unit for stride in operand.strides]))


def giver(values: Sequence[Any]) -> Callable[[Any], Any] | None:
    """Return what turns a NumPy result into the kind of the first tensor given, if need be."""
    for value in values:
        if is_torch(value):
            return to_torch
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return functools.partial(_to_kind_of, value)
    return None


def plain_torch(tensor: Any, name: str) -> Any:
    """Return a dense torch tensor whose memory holds its values."""
    if tensor.is_nested or str(tensor.layout) != "torch.strided" or hasattr(tensor, "get_mask"):
        raise DTypeError(f"{name} is sparse, ragged or masked; make it a dense tensor first")
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def dtype_name(dtype: Any, argument: str) -> str:
    """Return `dtypes.name_of` for the dtype of an array or a tensor, quickly."""
    if dtype not in _NAMES:
        _NAMES[dtype] = dtypes.name_of(dtype, argument)
    return _NAMES[dtype]


_NAMES: dict[Any, str] = {}


def _as_ndarray(value: Any, name: str) -> Array:
    if type(value) is np.ndarray:
        return value
    if is_torch(value):
        return _from_torch(value, name)
    if _is_masked(value):
        raise DTypeError(
            f"{name} is masked, and the mask would be lost; pass its .filled(value) or its .data"
        )
    if hasattr(value, "nnz"):
        raise DTypeError(f"{name} is sparse; make it a dense array first")
    if hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray):
        return dlpack.to_numpy(value, name)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise DTypeError(
            f"{name} is ragged or nested too deep; make its rows equally long ({error})"
        ) from None


def _is_masked(value: Any) -> bool:
    masked: Any = getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)
    level = [value]
    for _ in range(MAX_RANK + 1 if masked else 0):
        kinds = set(map(type, level))
        if any(issubclass(kind, masked) for kind in kinds):
            return True
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            break
        rows = {id(row): row for row in level if isinstance(row, list | tuple)}
        level = list(itertools.chain.from_iterable(rows.values()))
    return False


def _from_torch(tensor: Any, name: str) -> Array:
    tensor = plain_torch(tensor, name)
    if not tensor.is_cpu:
        raise TargetError(f"{name} is on {tensor.device}; move it to the CPU or to a CUDA device")
    dtype = dtype_name(tensor.dtype, name)
    if dtype not in _CROSSES_AS:
        return tensor.numpy()
    bits = tensor.view(getattr(sys.modules["torch"], _CROSSES_AS[dtype]))
    return bits.numpy().view(dtypes.to_numpy(dtype))


def to_torch(result: Any) -> Any:
    """Return a NumPy result as a torch tensor, in the same memory."""
    torch, array = sys.modules["torch"], np.asarray(result)
    dtype = dtype_name(array.dtype, "the result")
    if dtype not in _CROSSES_AS:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(_CROSSES_AS[dtype])).view(getattr(torch, dtype))


def _to_kind_of(model: Any, result: Any) -> Any:
    if hasattr(model, "__array_namespace__"):
        return model.__array_namespace__().asarray(result)
    from_dlpack = dlpack.importer_of(model)
    if from_dlpack is None:
        return result
    # TVM, for one, takes only memory that is aligned as its own is.
    room = np.empty(result.nbytes + _FOREIGN_ALIGNMENT, np.uint8)
    aligned = np.ndarray(result.shape, result.dtype, room, -room.ctypes.data % _FOREIGN_ALIGNMENT)
    aligned[...] = result
    return from_dlpack(aligned)
