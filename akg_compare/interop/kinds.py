"""The table of adapters, and what every kind of operand in host memory goes through."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.interop.adapter import Adapter, Place, Tensor
from akg_compare.interop.columns import reading
from akg_compare.interop.cupy_arrays import CuPy
from akg_compare.interop.dlpack import Borrowed
from akg_compare.interop.dlpack_tensors import DLPack
from akg_compare.interop.jax_arrays import Jax
from akg_compare.interop.te_tensors import TE
from akg_compare.interop.torch_tensors import Torch, TorchNumber
from akg_compare.ir.plan.strided import View


class Dask(Adapter):
    """Its blocks go through the other adapters, when they are computed."""

    array_type, home = ("dask.array", "Array"), Place.DASK

    def recognises(self, value: object) -> bool:
        return super().recognises(reading.chunked_data(value))

    def readable(self, value: Tensor, name: str) -> Tensor:
        return reading.chunked_data(value)


class Listed(np.ndarray[Any, Any]):
    """A list, or a small constant of a fused function, which may be copied to any device."""


TORCH, DEFAULT = Torch(), Adapter()
TORCH_NUMBER, JAX, DASK = TorchNumber(), Jax(), Dask()
# The first that recognises an operand takes it.
ADAPTERS = (TORCH, TORCH_NUMBER, JAX, CuPy(), DASK, TE(), DLPack())
_PLAIN = {np.ndarray, type(None), *dtypes.WEAK_TYPES}
# Those, and each library's own class once it has been met.
_BY_TYPE = dict.fromkeys(_PLAIN, DEFAULT)


def adapter_of(value: object) -> Adapter:
    if known := _BY_TYPE.get(kind := type(value)):
        return known
    found = next((adapter for adapter in ADAPTERS if adapter.recognises(value)), DEFAULT)
    module, name = found.array_type
    is_own = module and kind is getattr(sys.modules[module], name)
    # pandas takes microseconds to say that it lacks an attribute.
    if is_own or kind.__module__.partition(".")[0] == "pandas":
        _BY_TYPE[kind] = found
    return found


def place_of(*values: object) -> Place:
    """Return where a call on these operands runs."""
    places = (adapter_of(each).place(each) for each in values if type(each) not in _PLAIN)
    return max(places, default=Place.HOST)


def model_of(values: Iterable[object]) -> Tensor:
    """Return the operand whose kind the results take: the first of those in the highest place."""
    own = (each for each in values if adapter_of(each) is not DEFAULT)
    return max(own, key=place_of, default=None)


def gives_jax(values: Iterable[object]) -> bool:
    """Say whether a call's results are JAX arrays, which hold fewer dtypes than ours."""
    has_jax = "jax" in sys.modules and any(map(JAX.recognises, values))
    return has_jax and JAX.recognises(model_of(values))


def take(value: Any, name: str) -> Any:
    """Return a Python scalar as it is, and anything else as an array that a kernel can read."""
    if type(value) in dtypes.WEAK_TYPES:
        return value
    array = reading.numbers_of(value, name) if reading.may_be_annotated(value) else value
    array = array if type(array) is np.ndarray else adapter_of(array).to_numpy(array, name)
    if array.dtype.hasobject and not hasattr(value, "dtype"):
        raise DTypeError(
            f"{name}, a {type(value).__name__}, is not made of numbers that fit one dtype; "
            f"pass an array or a list of one of {', '.join(dtypes.DTYPES)}"
        )
    dtypes.name_of(array.dtype, name)
    if array.dtype.isnative and array.flags.aligned:
        return array
    # Broadcast axes stay broadcast, or the copy could be far larger than the data.
    stored = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    return np.broadcast_to(stored.astype(array.dtype.newbyteorder("=")), array.shape)


def view_of(operand: object) -> View:
    """Describe what `take` returned, or memory on a GPU."""
    if isinstance(operand, np.ndarray):
        return View.of_bytes(dtypes.name_of(operand.dtype, "out"), operand.shape, operand.strides)
    if isinstance(operand, Borrowed):
        return operand.view
    return View(dtypes.WEAK_TYPES[type(operand)], (), ())
