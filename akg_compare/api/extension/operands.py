"""Looking at an operand of any library, and making it ready for a rule."""

import functools
import sys

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, OptionError
from akg_compare.frontend.tracing import Array
from akg_compare.interop import dlpack, kinds, torch_tensors
from akg_compare.interop.adapter import Adapter, Place
from akg_compare.interop.columns import reading
from akg_compare.interop.columns.column import Column, Time
from akg_compare.interop.dlpack_tensors import DLPack
from akg_compare.interop.session import Session, read
from akg_compare.runtime import _native


def plain_array(value: object) -> Array | None:
    """Return a NumPy array or a torch tensor that a kernel can read as it is, or else None."""
    array = value if type(value) is np.ndarray else _native.view_tensor(value)
    if array is None or (array is not value and torch_tensors.is_tracing()):
        return None
    return array if _plain_name(array.dtype) and array.flags.aligned else None


def are_plain_on_gpu(one: Array, other: Array) -> bool:
    """Say whether both are torch's, or CuPy's, and a kernel can read them there as they are."""
    adapter = _pooling_adapter(one.__class__)
    if adapter is None or adapter is not _pooling_adapter(other.__class__):
        return False
    if adapter is kinds.TORCH:
        return one.is_cuda and _native.key(True, None, None, one, other) is not None
    return bool(_plain_name(one.dtype) and _plain_name(other.dtype))


def as_operand(value: object, name: str) -> Array:
    """Return a value as a NumPy array, a `Column`, or a tensor on a GPU or in Dask."""
    if isinstance(value := reading.read(value, name), Column | kinds.Listed):
        return value
    place = kinds.place_of(value := readable(value, name))
    if place is Place.TRACED:
        raise DTypeError(f"{name} is traced, and a graph cannot hold a report; call diff outside")
    if place in (Place.GPU, Place.DASK):
        return value if hasattr(value, "dtype") else dlpack.Described(value, name)
    if type(value) is int and not -(2**63) <= value < 2**64:
        raise DTypeError(f"{name} does not fit 64 bits; pass it as a float")
    return np.asarray(kinds.take(value, name))


def readable(value: object, name: str) -> Array:
    """Return a tensor of the same library whose memory holds its values, or raise."""
    return kinds.adapter_of(value).readable(value, name)


def dtype_name(operand: Array, name: str) -> str:
    """Return the dtype of a result of `as_operand`."""
    is_plain = type(operand) is np.ndarray or _pooling_adapter(operand.__class__)
    if is_plain and (known := _plain_name(operand.dtype)):
        return known
    if not isinstance(operand, Column):
        return dtypes.name_of(operand.dtype, name)
    if isinstance(operand.meaning, Time):
        return str(operand.meaning.dtype)
    return dtypes.name_of(operand.chunks[0].values.dtype, name)


def in_ticks(value: object, name: str, *operands: Array) -> object:
    """Count a duration in the ticks in which these operands' times meet, or None if none has any.

    Any other value comes back as it is.
    """
    given = reading.read(value, name)
    if not (isinstance(given, Column) and isinstance(given.meaning, Time)):
        return value
    meanings = [each.meaning for each in operands if isinstance(each, Column)]
    if not (times := [each.dtype for each in meanings if isinstance(each, Time)]):
        return None
    try:
        tick = np.ones((), np.result_type(*times).str.replace("M8", "m8"))
        return float(given.chunks[0].values.view(given.meaning.dtype) / tick)
    except TypeError:
        cause = f"{name} is {value!r}, which {times[0]} cannot count"
        raise OptionError(f"{cause}; give ticks") from None


def is_in_c_order(tensor: Array) -> bool:
    """Say whether a GPU tensor is C-contiguous."""
    if hasattr(tensor, "is_contiguous"):
        return bool(tensor.is_contiguous())
    return Session([tensor], ["the tensor"]).borrow(tensor, "the tensor").view.is_dense


def to_host(result: Array) -> Array:
    """Return a small result as a NumPy array."""
    return np.asarray(read(result) if kinds.place_of(result) is Place.GPU else result)


@functools.lru_cache(maxsize=256)
def _pooling_adapter(kind: type) -> Adapter | None:
    for adapter in kinds.ADAPTERS:
        if isinstance(adapter, DLPack) and adapter.has_allocator:
            module, name = adapter.array_type
            if issubclass(kind, getattr(sys.modules.get(module), name, ())):
                return adapter
    return None


@functools.lru_cache(maxsize=256)
def _plain_name(dtype: object) -> str | None:
    if not isinstance(dtype, np.dtype):
        return name if (name := str(dtype).removeprefix("torch.")) in dtypes.DTYPES else None
    return dtype.name if dtype.isnative and dtype.name in dtypes.DTYPES else None
