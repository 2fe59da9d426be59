"""Finds out what an operand carries beside its numbers. No library is imported for that."""

import datetime
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.interop.adapter import Array, Tensor
from akg_compare.interop.columns import arrow, frames
from akg_compare.interop.columns.column import (
    Chunk,
    Column,
    Foreign,
    Nulls,
    Opaque,
    Reading,
    Time,
    Unit,
    Zone,
    categorical,
    opaque,
)

_TIMES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)
_TEXT = {"U": "string", "T": "string", "S": "binary"}
_NULL = Column([Chunk(np.array(False), None, np.array(True))])


def read(value: Foreign, name: str) -> Reading:
    """Return a `Column`; or else the operand, or a plain array of it that must not be written."""
    reader = _reader_of(value.__class__)
    return reader(value, name) if reader else value


def may_be_annotated(value: Foreign) -> bool:
    """A quick test, which is False for plain arrays, tensors and numbers."""
    if type(value) is np.ndarray:
        return value.dtype.kind not in "biufcV"
    return _reader_of(value.__class__) is not None


@functools.lru_cache(maxsize=1024)
def _reader_of(kind: type) -> Callable[[Foreign, str], Reading] | None:
    if reader := frames.row_for(kind, _READERS):
        return reader
    if issubclass(kind, _TIMES):
        return _time
    if frames.is_kind_of_frame(kind):
        return lambda frame, _: frame
    if hasattr(kind, "__arrow_c_array__") or hasattr(kind, "__arrow_c_stream__"):
        return arrow.read
    # A tensor has an adapter, and may not be on the host.
    is_tensor = any(hasattr(kind, n) for n in ("__dlpack__", "__array_function__", "nnz"))
    is_other = hasattr(kind, "__array__") and not (is_tensor or issubclass(kind, np.generic))
    return _converted if is_other and "jax" not in kind.__module__ else None


def _converted(value: Foreign, name: str) -> Reading:
    """The conversion may give a masked array, as that of a netCDF variable does."""
    return _read_only(read(np.asanyarray(value), name))


def _read_only(value: Foreign) -> Any:
    return np.broadcast_to(value, value.shape) if isinstance(value, np.ndarray) else value


def _array(array: Array, _: str = "") -> Reading:
    if array.dtype.kind in "mM":
        ticks = array.view(np.dtype(np.int64).newbyteorder(array.dtype.byteorder))
        return Column([Chunk(ticks)], Time(array.dtype.newbyteorder("=")))
    if array.dtype.kind == "O" and array.size and isinstance(array.flat[0], _TIMES):
        return _times(array)
    kind = _TEXT.get(array.dtype.kind)
    if array.dtype.kind == "O" and array.size and isinstance(array.flat[0], str):
        kind = "string"
    return opaque(kind, array.shape) if kind and isinstance(array, np.ndarray) else array


def _sequence(items: Any, _: str) -> Reading:
    are_times = items and all(isinstance(each, _TIMES) for each in items)
    return _times(np.array(items, object)) if are_times else items


def _time(value: Foreign, _: str = "") -> Column:
    """Return a scalar of Python's, NumPy's or pandas'."""
    if isinstance(value, np.generic):
        return _array(_read_only(np.array(value)))
    if value is getattr(sys.modules.get("pandas"), "NaT", None):
        return _array(np.array("NaT", "M8"))
    if isinstance(value, datetime.timedelta):
        if hasattr(value, "to_timedelta64"):
            return _time(value.to_timedelta64())
        # The longest do not fit 64 bits of microseconds, and NumPy would wrap them round.
        ticks = value // datetime.timedelta(microseconds=1)
        fits = abs(ticks) < 2**63
        return _time(np.timedelta64(ticks, "us") if fits else np.timedelta64(ticks // 1000, "ms"))
    offset = value.utcoffset() if isinstance(value, datetime.datetime) else None
    if hasattr(value, "to_datetime64"):
        own = value.to_datetime64()
    elif offset is None:
        own = np.datetime64(value)
    else:
        own = np.datetime64(value.replace(tzinfo=None)) - np.timedelta64(offset)
    return Column(_time(own).chunks, Time(own.dtype, Zone.of(offset is not None and value.tzinfo)))


def _times(objects: Array) -> Reading:
    if not all(isinstance(each, _TIMES) for each in objects.flat):
        return objects
    each: list[Any] = [_time(each) for each in objects.flat]
    kinds = {(n.meaning.dtype.kind, n.meaning.is_zoned) for n in each if n.meaning.dtype != "M8"}
    if len(kinds) > 1:
        raise DTypeError("a list has times of several kinds; make all zoned, naive or durations")
    array = np.array([n.chunks[0].values.view(n.meaning.dtype) for n in each])
    zone = next((n.meaning.zone for n in each if n.meaning.zone), None)
    return Column(_array(_read_only(array.reshape(objects.shape))).chunks, Time(array.dtype, zone))


def _with_nulls(data: Foreign, is_null: Tensor, name: str) -> Reading:
    found = read(data, name)
    if not is_null.any():
        return found
    if isinstance(found, Column):
        return Column([found.chunks[0]._replace(nulls=is_null)], found.meaning)
    return Column([Chunk(found, None, is_null)])


def _masked(array: Array, name: str) -> Reading:
    if array.dtype.names:
        raise DTypeError(f"{name} is a masked array of records; pass its fields, as in x['a']")
    return _with_nulls(np.ma.getdata(array), np.ma.getmask(array), name)


def _quantity(magnitude: Foreign, unit: Foreign, name: str) -> Column:
    found = read(np.asanyarray(magnitude), name)
    chunks = found.chunks if isinstance(found, Column) else [Chunk(_read_only(found))]
    return Column(chunks, Unit(str(unit), unit))


def _of_astropy(value: Foreign, name: str) -> Reading:
    """Its quantities, its tables' columns and its masked arrays, which may be combined."""
    data = np.asarray(getattr(value, "unmasked", value))
    if (mask := getattr(value, "mask", None)) is not None:
        data = np.ma.MaskedArray(data, mask)
    unit = getattr(value, "unit", None)
    return read(data, name) if unit is None else _quantity(data, unit, name)


def _of_pandas(value: Foreign, name: str) -> Reading:
    """A series or an index with plain values stays as it is, for its labels' sake."""
    if isinstance(value.dtype, np.dtype) and value.dtype.kind in "biufc":
        return value
    if getattr(value, "nlevels", 1) > 1:
        return opaque("multi-level", value.shape)
    own: Foreign = getattr(value, "array", value)
    if hasattr(own, "_mask"):
        # No public way gives these two without a copy.
        return _with_nulls(_read_only(own._data), own._mask, name)
    if hasattr(own.dtype, "storage") and own.dtype.kind in "OU" and "string" in str(own.dtype):
        return opaque("string", own.shape)
    if hasattr(own.dtype, "pyarrow_dtype"):
        return arrow.read(own.__arrow_array__(), name)
    if hasattr(own.dtype, "categories"):
        is_ordered = own.ordered and not own.categories.is_monotonic_increasing
        if is_ordered or own.categories.dtype.kind not in "biuf" or own.categories.empty:
            return opaque("categorical", own.shape)
        return categorical(np.asarray(own.categories)[own.codes], own.codes < 0)
    if getattr(own.dtype, "tz", None) is not None:
        ticks = _read_only(own.view("i8"))
        return Column([Chunk(ticks)], Time(np.dtype(f"M8[{own.unit}]"), Zone.of(own.dtype.tz)))
    if own.dtype.kind == "O" and not isinstance(value.dtype, np.dtype):
        return opaque("string" if str(own.dtype) == "str" else str(own.dtype), own.shape)
    found = read(_read_only(np.asarray(own)), name)
    is_object = isinstance(found, np.ndarray) and found.dtype.hasobject
    return opaque("object", own.shape) if is_object else found


def _of_xarray(value: Foreign, name: str) -> Reading:
    found = read(_read_only(data) if type(data := value.data) is np.ndarray else data, name)
    return found if isinstance(found, Column) else chunked_data(value)


def chunked_data(value: Foreign) -> Foreign:
    """Return the Dask array of an xarray that has one, and any other value as it is."""
    is_chunked = _reader_of(value.__class__) is _of_xarray and value.chunks is not None
    return value.data if is_chunked and frames.library_of(value.data) == "dask" else value


def _of_dataset(value: Foreign, name: str) -> Reading:
    fix = "pass its variables, as in ds['t'], or dict(ds) to a fused function"
    raise DTypeError(f"{name} is an xarray {type(value).__name__}, which is no one array; {fix}")


def _of_dask(value: Foreign, _: str) -> Reading:
    is_time = value.dtype.kind in "mM"
    return Column([Chunk(value.view("i8"))], Time(value.dtype)) if is_time else value


def _of_arrow_scalar(value: Foreign, name: str) -> Reading:
    found = arrow.read(sys.modules["pyarrow"].repeat(value, 1), name)
    if not isinstance(found, Column):
        return found[0]
    number = np.array(found.at((0,)) if value.is_valid else 0, found.chunks[0].values.dtype)
    return Column([Chunk(number, None, None if value.is_valid else np.array(True))], found.meaning)


_READERS: dict[tuple[str, str], Callable[[Foreign, str], Reading]] = {
    ("builtins", "list"): _sequence,
    ("builtins", "tuple"): _sequence,
    ("numpy", "ndarray"): _array,
    ("numpy", "MaskedArray"): _masked,
    ("numpy", "MaskedConstant"): lambda *_: _NULL,
    ("pandas", "NAType"): lambda *_: _NULL,
    **{("pandas", kind): _of_pandas for kind in ("Series", "Index", "ExtensionArray")},
    ("pyarrow", "Scalar"): _of_arrow_scalar,
    **{("xarray", kind): _of_xarray for kind in ("DataArray", "Variable")},
    **{("xarray", kind): _of_dataset for kind in ("Dataset", "DataTree")},
    ("dask", "Array"): _of_dask,
    ("pint", "PlainQuantity"): lambda value, name: _quantity(value.magnitude, value.units, name),
    **{("astropy", kind): _of_astropy for kind in ("Quantity", "Masked", "BaseColumn")},
}


def numbers_of(value: Foreign, name: str, depth: int = 2) -> Any:
    """Return an operand for what takes numbers alone, such as a compiled kernel or a list."""
    is_list = depth and isinstance(value, list | tuple)
    if is_list and not set(map(type, value)) <= {*dtypes.WEAK_TYPES}:
        for each in filter(may_be_annotated, value):
            numbers_of(each, f"an item of {name}", depth - 1)
    is_mixed = frames.is_frame(value) and not frames.is_one_array(value)
    for each in frames.columns_of(value) if is_mixed else ():
        numbers_of(each, name)
    if not isinstance(found := read(value, name), Column):
        # NumPy would first ask a series for attributes that it is slow to deny.
        return found.to_numpy() if _reader_of(found.__class__) is _of_pandas else found
    meaning, _, nulls = found.form
    if nulls is not Nulls.NONE:
        fix = "fill them first, as with .filled(value), or pass it alone to an operator"
        raise DTypeError(f"{name} is masked or has nulls, which would be lost here; {fix}")
    if isinstance(meaning, Time):
        raise DTypeError(f"{name} is {meaning}, which only operators and fused functions take")
    if isinstance(meaning, Opaque) and not meaning.has_values:
        raise DTypeError(f"{name} is a {meaning.name} column; pass numbers, or a mask made of it")
    return np.asarray(value) if found.form.is_packed else found.joined().values
