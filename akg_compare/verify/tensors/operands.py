"""Two tensors made ready for the kernels of `diff`, with the tolerance that applies to them."""

from __future__ import annotations

import datetime
import functools
import numbers
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, Error, OptionError, ShapeError
from akg_compare.interop import dlpack, kinds, torch_tensors
from akg_compare.interop.adapter import Adapter, Place
from akg_compare.interop.columns import reading
from akg_compare.interop.columns.column import Column
from akg_compare.interop.dlpack_tensors import DLPack
from akg_compare.interop.session import read, read_all
from akg_compare.runtime import _native
from akg_compare.verify.formats import fnuz
from akg_compare.verify.tensors import columns, kernels
from akg_compare.verify.tensors.report import Index

# rtol and atol, as `torch.testing.assert_close` has them. Any other dtype must match exactly.
_TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
}
_WIDE_PEAKS = ("float64", *dtypes.COMPLEX)
Stored = Sequence[str | None]


class Operands(NamedTuple):
    """Each side is a NumPy array, a `Column`, or a tensor on a GPU or in Dask."""

    actual: Any
    expected: Any
    rtol: float
    atol: float
    equal_nan: bool
    dtypes: tuple[str, str]
    has_default_atol: bool

    @classmethod
    def of(
        cls, actual: Any, expected: Any, rtol: Any, atol: Any, equal_nan: Any, stored: Stored = ()
    ) -> Operands:
        """Take two results of `tensor` that have one shape, and any dtypes that it decoded."""
        types: Any
        kind = type(actual)
        is_plain = kind is np.ndarray or _pooling_adapter(kind)  # type: ignore[arg-type]
        if are_arrays := is_plain and kind is type(expected):
            types = _plain_name(actual.dtype), _plain_name(expected.dtype)
        if not are_arrays or None in types:
            types = columns.dtype_name(actual, "actual"), columns.dtype_name(expected, "expected")
        if stored:
            types = stored[0] or types[0], stored[1] or types[1]
        if not (are_arrays and (atol is None or type(atol) is float)):
            rtol, atol = columns.tolerances((actual, expected), rtol, atol)
        usual_rtol, usual_atol = default_tolerances(*types)
        rtol = usual_rtol if rtol is None else tolerance("rtol", rtol)
        own = usual_atol if atol is None else tolerance("atol", atol)
        return cls(actual, expected, rtol, own, bool(equal_nan), types, atol is None)

    def magnitude(self, bits: int) -> float:
        """Return a kernel's peak as a number."""
        code, size = ("<d", 8) if self.dtypes[1] in _WIDE_PEAKS else ("<f", 4)
        return float(struct.unpack(code, max(bits, 0).to_bytes(size, "little"))[0])

    @property
    def is_annotated(self) -> bool:
        return isinstance(self.actual, Column) or isinstance(self.expected, Column)

    @property
    def are_arrays(self) -> bool:
        """Whether both are plain and on the host."""
        return isinstance(self.actual, np.ndarray) and isinstance(self.expected, np.ndarray)

    def run(self, name: str) -> Sequence[Any]:
        """Return the results of a kernel that takes the pair and its tolerance."""
        if self.is_annotated:
            nan = "equal" if self.equal_nan else "unequal"
            return getattr(columns, name)(None, (*self[:4], nan))
        return getattr(kernels, name).call(self.equal_nan or None, None, *self[:4])

    def scaled_sums(self, exponents: Sequence[int]) -> Sequence[Any]:
        operands = *self[:2], *(2.0**-each for each in exponents)
        if self.is_annotated:
            return columns.scaled_sums(None, operands)
        return kernels.scaled_sums.call(None, None, *operands)

    def at(self, index: Index) -> tuple[Any, Any]:
        """Return a pair as Python's numbers."""
        if type(self.actual) is type(self.expected) is np.ndarray:
            return self.actual.item(index), self.expected.item(index)
        return _at(self.actual, index), _at(self.expected, index)

    def at_each(self, indices: Sequence[Index]) -> list[tuple[Any, Any]]:
        """Return several pairs of two plain tensors, with one wait."""
        values = read_all([*self[:2]] * len(indices), [n for index in indices for n in [index] * 2])
        return [*zip(values[::2], values[1::2], strict=True)]


@functools.cache
def default_tolerances(*types: str) -> tuple[float, ...]:
    """Return the looser of two dtypes' rtol and atol."""
    return tuple(map(max, *(_TOLERANCES.get(dtypes.part_of(each), (0.0, 0.0)) for each in types)))


def plain_array(value: Any) -> Any:
    """Return a NumPy array or a torch tensor that a kernel can read as it is, or else None."""
    array = value if type(value) is np.ndarray else _native.view_tensor(value)
    if array is None or (array is not value and torch_tensors.is_tracing()):
        return None
    return array if _plain_name(array.dtype) and array.flags.aligned else None


def are_plain_on_gpu(actual: Any, expected: Any) -> bool:
    """Say whether both are torch's, or CuPy's, and a kernel can read them there as they are."""
    adapter = _pooling_adapter(actual.__class__)
    if adapter is None or adapter is not _pooling_adapter(expected.__class__):
        return False
    if adapter is kinds.TORCH:
        return actual.is_cuda and _native.key(True, None, None, actual, expected) is not None
    return bool(_plain_name(actual.dtype) and _plain_name(expected.dtype))


@functools.lru_cache(maxsize=256)
def _pooling_adapter(kind: Any) -> Adapter | None:
    own = (each for each in kinds.ADAPTERS if isinstance(each, DLPack) and each.has_allocator)
    bases = (
        (each, getattr(sys.modules.get(each.array_type[0]), each.array_type[1], ())) for each in own
    )
    return next((each for each, base in bases if issubclass(kind, base)), None)


@functools.lru_cache(maxsize=256)
def _plain_name(dtype: Any) -> str | None:
    if not isinstance(dtype, np.dtype):
        return name if (name := str(dtype).removeprefix("torch.")) in dtypes.DTYPES else None
    return dtype.name if dtype.isnative and dtype.name in dtypes.DTYPES else None


def is_too_long(value: Any) -> bool:
    """Say whether 64 bits would lose some of a Python integer or duration."""
    if type(value) is datetime.timedelta:
        return bool(value.microseconds % 1000) and abs(value // value.resolution) >= 2**63
    return type(value) is int and not -(2**63) <= value < 2**64


def tensor(value: Any, name: str) -> Any:
    """Return an operand as `Operands` holds it."""
    if (array := plain_array(value)) is not None:
        return array
    if isinstance(value, datetime.timedelta) and is_too_long(value):
        raise DTypeError(f"{name} has more microseconds than fit 64 bits; compare it with ==")
    if isinstance(value := reading.read(fnuz.decoded(value, name), name), Column | kinds.Listed):
        return value
    value = kinds.adapter_of(value).readable(value, name)
    place = kinds.place_of(value)
    if place is Place.TRACED:
        raise DTypeError(f"{name} is traced, and a graph cannot hold a report; call diff outside")
    if place in (Place.GPU, Place.DASK):
        return value if hasattr(value, "dtype") else dlpack.Described(value, name)
    if type(value) is int and not -(2**63) <= value < 2**64:
        raise DTypeError(f"{name} does not fit 64 bits; pass it as a float")
    return np.asarray(kinds.take(value, name))


def common_shape(actual: Any, expected: Any) -> Index:
    if (shape := tuple(actual.shape)) != tuple(expected.shape):
        cause = f"actual has shape {shape} and expected has shape {tuple(expected.shape)}"
        raise ShapeError(f"{cause}; diff does not broadcast, so reshape one or use np.broadcast_to")
    return shape


def number(given: Any) -> float | None:
    """Return a real number, or a tensor of one with no axes, as a float; or else None."""
    if not isinstance(given, numbers.Real) and getattr(given, "shape", None) == ():
        try:
            if isinstance(own := tensor(given, "it"), Column):
                return None
            given = read(own if kinds.place_of(own) is not Place.DASK else own.compute())
        except Error:
            return None
    try:
        return float(given) if isinstance(given, numbers.Real) else None
    except OverflowError:
        return float("inf") if given > 0 else None


def tolerance(name: str, given: Any) -> float:
    if (value := given if type(given) is float else number(given)) is None or not value >= 0:
        raise OptionError(f"{name} is {given!r}; give zero or a positive number, or None")
    return value


def unravel(flat: int, shape: Index) -> Index:
    if len(shape) == 1:
        return (flat,)
    if len(shape) == 2:
        return divmod(flat, shape[1])
    index = []
    for size in reversed(shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return tuple(reversed(index))


def _at(value: Any, index: Index) -> Any:
    return value.at(index) if isinstance(value, Column) else read(value, index)
