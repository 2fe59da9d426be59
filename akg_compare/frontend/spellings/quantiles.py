"""NumPy's and torch's medians and quantiles."""

from __future__ import annotations

import math
import sys
from functools import partial

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import TraceError
from akg_compare.frontend.spellings import dry_run, sorting
from akg_compare.frontend.spellings.common import cast, dtype_of, failing, only, rank_of
from akg_compare.frontend.spellings.shape_checks import is_empty
from akg_compare.frontend.table import spelled
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import (
    AxisLike,
    Integer,
    Operand,
    Traced,
    array,
    fresh,
    is_python,
    lift,
    plain,
    refusal_of,
)
from akg_compare.ir import nodes, quantiles, ranks, selections
from akg_compare.ir.conversions import convert
from akg_compare.ir.nodes import Node
from akg_compare.ir.ops import Fault, Op
from akg_compare.ir.quantiles import Lines
from akg_compare.ir.reductions import highest
from akg_compare.ir.scalars import python_node
from akg_compare.ir.shapes import sizes
from akg_compare.ir.shapes.views import WHOLE

# Along a shorter axis, `np.nanmedian` goes through `np.ma`, which rounds otherwise.
_MASKED_BELOW = 600
# torch refuses a quantile of more.
_MOST_OF_TORCH = 2**24


def _refuse(name: str, case: str) -> None:
    raise TraceError(refusal_of(name).replace(" cannot", f" {case} cannot", 1))


def has_none(name: str, a: Traced, is_copied: bool = False) -> bool:
    """Say whether an operand is empty. Only a selection that is not copied may turn out to be."""
    found = None if is_copied else selections.as_selection(a._node)
    rows = fresh(found.values) if found else a
    if any(map(trace().is_found, trace().shape_of(rows._node))):
        _refuse(name, "of a length that the data decides")
    return is_empty(rows)


def _taken(name: str, a: Operand, out: object, overwrite_input: object) -> Traced:
    only("out", out, None, fix="write out[...] = result")
    only("overwrite_input", plain(overwrite_input), False)
    if dtype_of(a := array(a)) not in sorting.OF_NUMPY:
        _refuse(name, f"of {dtype_of(a)}")
    return a


def _median(
    name: str,
    a: Operand,
    axis: AxisLike = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Traced:
    a, axis, keepdims = _taken(name, a, out, overwrite_input), plain(axis), plain(keepdims)
    if has_none(name, a, keepdims and axis is not None):
        return np.mean(a, axis, keepdims=keepdims)
    skips_nan, keeps_some = "nan" in name, axis is not None and np.size(axis) < a.ndim
    rest = {"skips_nan": skips_nan, "doubles_below": _MASKED_BELOW * (skips_nan and keeps_some)}
    return fresh(quantiles.median(a._node, axis=axis, keepdims=keepdims, if_empty=None, **rest))


def _shares(name: str, q: Operand, dtype: str) -> tuple[Node, bool]:
    """Return `q` as this release of NumPy computes with it, and whether it is weak."""
    version, is_weak, is_percent = np.lib.NumpyVersion(np.__version__), is_python(q), "cent" in name
    if rank_of(q) > 1 or dtype_of(q) not in sorting.OF_NUMPY or version == "2.4.0":
        _refuse(name, "with this q")
    if version < "2.4.0" and dtype in dtypes.FLOATS:
        if is_percent:
            return lift(np.divide(q, np.dtype(dtype).type(100))), False
        is_number = is_weak or (dtype_of(q) == "float64" and dry_run.is_scalar(q))
        return lift(cast(q, dtype) if is_number else array(q)), False
    if is_percent and lift(q).is_weak:
        return python_node("divide", lift(q), nodes.constant(100)), dtype_of(q) != "bool"
    return lift(np.divide(q, 100) if is_percent else q), is_weak and dtype_of(q) != "bool"


def _quantile(
    name: str,
    a: Operand,
    q: Operand,
    axis: AxisLike = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: None = None,
) -> Traced:
    a, axis, keepdims = _taken(name, a, out, overwrite_input), plain(axis), plain(keepdims)
    only("method", method, *quantiles.METHODS, fix="compute it before or after the call")
    only("weights", weights, None, fix="compute it before or after the call")
    if not isinstance(q, Traced) and not is_python(q):
        q = array(q)
    shares, is_weak = _shares(name, q, dtype_of(a))
    if (skips_nan := "nan" in name) and has_none(name, a, keepdims):
        _refuse(name, "of no elements")
    rest = {"method": method, "is_weak": is_weak, "skips_nan": skips_nan}
    rest["if_empty"] = Fault.NAN_QUANTILE if skips_nan else Fault.EMPTY
    rest["overflows"] = "float16" in (dtype_of(a), shares.dtype)
    result = fresh(quantiles.quantile(a._node, shares, axis=axis, keepdims=keepdims, **rest))
    is_one = not shares.rank and (axis is None or np.size(axis) == a.ndim)
    if dtype_of(a) in (dtype_of(result), "bool", *dtypes.INTEGERS) or not (skips_nan or is_one):
        return result
    # If the first result is NaN, NumPy may give them all in the dtype of `a`.
    return failing(result, np.isnan(result[(slice(1),) * result.ndim]).any(), Fault.NAN_QUANTILE)


for _nan in ("np.", "np.nan"):
    for _name, _rule in (("median", _median), ("quantile", _quantile), ("percentile", _quantile)):
        spelled("Order statistics", _nan + _name)(partial(_rule, _nan + _name))


def _lower_middle(lines: Lines) -> Node:
    return quantiles.middles(lines, 1)[0]


def _index_of_median(x: Traced, dim: int) -> Traced:
    """On the CPU, torch gives the first NaN, or else the place that a stable sort would."""
    own = fresh(quantiles.of_lines(_lower_middle, x._node, axis=dim, keepdims=True))
    is_same = (x == own) | np.isnan(x)
    among = (x.shape[dim] - 1) // 2 - np.sum(x < own, dim, keepdims=True)
    wanted = np.where(np.isnan(own), 0, among)[None]
    places = nodes.select(lift(is_same), nodes.position(x._node, [dim]), highest("int64"))
    return fresh(ranks.ranked(places, lift(wanted), [dim]))[0]


def _torch_median(
    name: str, input: Traced, dim: Integer | None = None, keepdim: bool = False
) -> object:
    x, dim, keepdim, skips_nan = array(input), plain(dim), plain(keepdim), "nan" in name
    if dim is None and has_none(name, x):
        _refuse(name, "of no elements")
    rest = {"axis": dim if x.ndim else None, "keepdims": keepdim, "skips_nan": skips_nan}
    rest["if_empty"] = None if dim is None else Fault.EMPTY
    values = fresh(quantiles.of_lines(_lower_middle, x._node, **rest))
    if dim is None:
        return values
    if skips_nan or not x.ndim or trace().facts.device.startswith("cuda"):
        return sorting.pair(name.removeprefix("torch."), values, values._node)
    indices = _index_of_median(x, dim % x.ndim)
    pair = values, (indices if keepdim else indices.squeeze(dim)).copy()
    return sys.modules["torch"].return_types.median(pair)


def _lerped(lines: Lines, q: Node, method: str) -> Node:
    """torch's index has the dtype of the values, and its `lerp` rounds once."""
    q, zero = quantiles.shares(q)
    q = convert(q, lines.values.dtype)
    if op := quantiles.ROUNDINGS.get(method):
        return quantiles.nearby(lines, q, zero, op)[0]
    low, high = quantiles.nearby(lines, q, zero, Op.FLOOR, Op.CEIL)
    index = lines.dropped(quantiles.virtual_index(lines, q), WHOLE if q.rank else 0)
    weight = index - index.apply(Op.FLOOR) if method == "linear" else nodes.literal(0.5, q.dtype)
    part = nodes.select(weight < 0.5, weight, weight - 1)
    return part.apply(Op.FMA, high - low, nodes.select(weight < 0.5, low, high))


def _torch_quantile(
    name: str,
    input: Traced,
    q: Operand,
    dim: Integer | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Traced:
    x, dim = array(input), plain(dim)
    only("interpolation", interpolation, *quantiles.METHODS, fix="give one of torch's five")
    if dtype_of(x) not in ("float32", "float64") or has_none(name, x):
        _refuse(name, "of this operand")
    found = selections.as_selection(x._node)
    shape = trace().shape_of(found.values if found else x._node)
    length = math.prod(shape) if found or dim is None or not shape else shape[dim]
    if trace().value_of(sizes.is_positive(length - _MOST_OF_TORCH), 0):
        _refuse(name, "of over 2**24 elements")
    rest = {"axis": dim if x.ndim else None, "keepdims": plain(keepdim), "skips_nan": "nan" in name}
    return fresh(quantiles.of_lines(_lerped, x._node, lift(q), method=interpolation, **rest))


for _nan in ("", "nan"):
    for _name, _own in ((f"{_nan}median", _torch_median), (f"{_nan}quantile", _torch_quantile)):
        spelled("torch", f"torch.{_name} tensor.{_name}")(partial(_own, f"torch.{_name}"))
