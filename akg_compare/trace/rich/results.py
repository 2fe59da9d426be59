"""Puts a call's plain results together again as times, masked arrays or another library's rows."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from akg_compare.dispatch.function import Function, Results, Shapes
from akg_compare.errors import DTypeError
from akg_compare.interop.adapter import Place
from akg_compare.interop.kinds import place_of
from akg_compare.ir.nodes import Node


class _Copy(Function):
    def names(self, options: Any, count: int) -> Sequence[str]:
        return ["the result"]

    def trace(self, options: Any, operands: list[Node], shapes: Shapes) -> Results:
        return Results(operands)


copy = _Copy().call


def made(values: Any, is_null: Any, dtype: Any) -> Any:
    """`is_null` and a time's `dtype` may be None."""
    if place_of(values) is Place.DASK:
        values = values if dtype is None else values.view(dtype)
        return (
            values
            if is_null is None
            else sys.modules["dask.array"].ma.masked_array(values, is_null)
        )
    if place_of(values) is not Place.HOST:
        raise DTypeError(
            "a result with nulls, times or text is NumPy's or its column's, so it cannot be "
            "traced, distributed or on a GPU; return a total, or fill nulls with x.filled(value)"
        )
    values = np.asarray(values) if dtype is None else np.asarray(values).view(dtype)
    if is_null is None or not values.ndim:
        return np.ma.masked if is_null else values[()]
    return np.ma.MaskedArray(values, np.asarray(is_null), copy=False)


def is_masked(value: Any) -> bool:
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
