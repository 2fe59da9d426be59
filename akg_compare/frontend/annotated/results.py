"""Puts a call's plain results together again as times, masked arrays or another library's rows."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from akg_compare.errors import DTypeError
from akg_compare.frontend.annotated.value import AnnotatedArray, NullableScalar
from akg_compare.frontend.dispatch.function import Function, Results, Shapes
from akg_compare.interop.adapter import Place
from akg_compare.interop.columns import frames, libraries
from akg_compare.interop.columns.column import Meaning, Time, Unit
from akg_compare.interop.columns.libraries import QUANTITIES, Label
from akg_compare.interop.kinds import place_of
from akg_compare.ir.nodes import Node

_HOLDING_ZONES = {Label.SERIES, Label.INDEX, Label.ARROW_BACKED, Label.POLARS}
_HOLDING_ZONES |= {Label.ARROW, Label.ARROW_CHUNKS}
# What a reduction of no elements gives. For the other kinds of pandas it is NA.
_NULLS: dict[str, Callable[[], object]] = {
    Label.POLARS: lambda: None,
    **dict.fromkeys((Label.MASKED, Label.NO_MASK), lambda: np.ma.masked),
    **dict.fromkeys((Label.SERIES, Label.INDEX, Label.XARRAY), lambda: math.nan),
}


class _Copy(Function):
    def names(self, options: object, count: int) -> Sequence[str]:
        return ["the result"]

    def trace(self, options: object, operands: list[Node], shapes: Shapes) -> Results:
        return Results(operands)


copy = _Copy().call


class Kind(NamedTuple):
    """What a result's numbers mean. With a label, it comes back as that library's own."""

    meaning: Meaning = None
    label: str = ""
    is_python: bool = False


def kind_of(value: AnnotatedArray) -> Kind:
    """A plain array could not hold a unit or a zone, and each library has its own null scalar."""
    meaning, label = value._meaning, value._label
    if isinstance(meaning, Unit):
        return Kind(meaning, label) if label in QUANTITIES else Kind()
    is_zoned = isinstance(meaning, Time) and meaning.zone and label in _HOLDING_ZONES
    if is_zoned or isinstance(value, NullableScalar) or label in (Label.DATETIME, Label.TIMESTAMP):
        return Kind(meaning, label, getattr(value, "_is_python", False))
    return Kind(meaning)


def made(values: Any, is_null: Any = None, kind: Kind = Kind()) -> Any:  # noqa: B008
    """Put a result's values, and its mask of nulls if it has one, together."""
    dtype = kind.meaning.dtype if isinstance(kind.meaning, Time) else None
    if place_of(values) is Place.DASK:
        values = values if dtype is None else values.view(dtype)
        masked = sys.modules["dask.array"].ma.masked_array
        return values if is_null is None else masked(values, is_null)
    if place_of(values) is not Place.HOST:
        raise DTypeError(
            "a result with nulls, times or text is NumPy's or its column's, so it cannot be "
            "traced, distributed or on a GPU; return a total, or fill nulls with x.filled(value)"
        )
    values = np.asarray(values) if dtype is None else np.asarray(values).view(dtype)
    if kind.meaning and kind.label not in ("", Label.MASKED):
        own = libraries.made(kind.label, values, is_null, kind.meaning)
        # The index of a new Series would not be the caller's.
        return own.array if frames.library_of(own) == "pandas" and values.ndim else own
    if kind.label and is_null:
        return _NULLS.get(kind.label, lambda: sys.modules["pandas"].NA)()
    if kind.is_python:
        return values.item()
    if is_null is None or not values.ndim:
        return np.ma.masked if is_null else values[()]
    return np.ma.MaskedArray(values, np.asarray(is_null), copy=False)


def is_masked(value: object) -> bool:
    """`numpy.ma` is slow to import, so this first looks for a mask."""
    return hasattr(type(value), "mask") and np.ma.isMaskedArray(value)


def write(out: Any, result: Any) -> Any:
    """Write any result to `out`."""
    if type(result) is np.ndarray and type(out) is np.ndarray and result.dtype.kind not in "mM":
        return copy(None, out, result)
    if np.ma.isMaskedArray(result) and not np.ma.isMaskedArray(out):
        raise DTypeError("the result has nulls, which out cannot hold; pass a NumPy masked array")
    if not isinstance(out, np.ndarray):
        return copy(None, out, result)
    target, values = np.ma.getdata(out), np.ma.getdata(result)
    if values.dtype.kind in "mM":
        if values.dtype != target.dtype:
            cause = f"out has dtype {target.dtype}, but the result has {values.dtype}"
            raise DTypeError(f"{cause}; pass an array of that dtype")
        target, values = target.view(np.int64), values.view(np.int64)
    copy(None, target, values)
    if np.ma.isMaskedArray(out):
        out.mask = np.ma.getmask(result)
    return out
