"""Scans and scatters. They take their elements one by one in C order, as NumPy does."""

from __future__ import annotations

import functools

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import TraceError
from akg_compare.frontend.spellings import common
from akg_compare.frontend.spellings.common import cast, dtype_of
from akg_compare.frontend.spellings.reductions import ReductionOptions, reduction
from akg_compare.frontend.values import (
    Operand,
    Traced,
    array,
    fresh,
    is_python,
    lift,
    plain,
    refusal_of,
    type_of,
)
from akg_compare.ir import lookups, nodes
from akg_compare.ir.reductions import IN_ORDER
from akg_compare.ir.shapes.rules import normalise_axis

_running = functools.partial(reduction, parameters="a axis dtype out", group="Running totals")
_EXTREMES = ("maximum", "minimum", "fmax", "fmin")


def _row_for(name: str, dtype: str) -> str:
    """Return the key of `IN_ORDER` that does a ufunc on this dtype."""
    name = lookups.ON_BOOL.get(name, name) if dtype == "bool" else name
    if not dtypes.is_inexact(dtype):
        name = {"fmax": "maximum", "fmin": "minimum"}.get(name, name)
    mixes_parts = dtype in dtypes.COMPLEX and name not in ("add", "subtract")
    if name not in IN_ORDER or mixes_parts or ("bitwise" in name and "float" in dtype):
        raise TraceError(refusal_of(f"np.{name} of {dtype}, one element after another,"))
    return name


def in_order(name: str, target: Operand, source: Operand, values: Operand, base: Operand) -> Traced:
    """Do `result[target] = ufunc(result[source], value)` for each value, with flat indices.

    A `source` of -1 stores the value itself. The result starts as `base`.
    """
    given = (lift(array(each)) for each in (target, source, values, base))
    return fresh(lookups.in_order(_row_for(name, dtype_of(values)), *given), True)


@reduction("._accumulate", "function a axis dtype out", group="")
def _accumulate(function: np.ufunc, a: Operand, options: ReductionOptions) -> Traced:
    name, dtype = function.__name__, options.dtype_for(a)
    a = cast(a, bool if name.startswith("logical") else dtype or dtype_of(a))
    widens, axis = dtype is None and name in ("add", "multiply"), plain(options.axis)
    row = name if widens and dtype_of(a) == "bool" else _row_for(name, dtype_of(a))
    return fresh(lookups.running(row, lift(a), normalise_axis(axis, a.ndim), widens), True)


def _running_total(
    function: np.ufunc, skips_nan: bool, a: Operand, options: ReductionOptions
) -> Traced:
    a, axis = common.along(a, options.axis)
    if skips_nan and dtypes.is_inexact(dtype_of(a)):
        a = np.where(np.isnan(a), function.identity, a)
    return _accumulate(function, a, options._replace(axis=axis))


for _name, _function in (("cumsum", np.add), ("cumprod", np.multiply)):
    _running(f"np.{_name} .{_name}")(functools.partial(_running_total, _function, False))
    _running(f"np.nan{_name}")(functools.partial(_running_total, _function, True))


def scatter(view: Traced, index: Traced, value: Operand, name: str | None = None) -> None:
    """Assign at flat indices, or with the name of a ufunc, apply that there."""
    dtype = dtype_of(view)
    wide = dtypes.promote(dtype, type_of(value))
    if name and is_python(value) and dtypes.is_inexact(wide) and dtypes.part_of(wide) != "float64":
        # Here a Python number is not weak. That changes nothing if the dtype holds it.
        with np.errstate(over="ignore"):
            is_held = dtypes.to_numpy(wide).type(known := plain(value)).item() == known
        wide = wide if is_held or known != known else dtypes.promote(wide, "float64")
    wraps = dtype in dtypes.INTEGERS and wide in dtypes.INTEGERS and name not in _EXTREMES
    if name and wide != dtype and not wraps:
        fix = f"convert the values with .astype(np.{dtype}) if another rounding will do"
        raise TraceError(f"np.{name}.at would convert each {wide} step to {dtype}; {fix}")
    values = common.typed(value, dtype)
    while values.ndim > index.ndim:
        values = values.squeeze(0)
    target = fresh(nodes.fitting(index._node, values._node, "value"))
    common.assign(view, in_order(name or "add", target, target if name else -1, values, view))
