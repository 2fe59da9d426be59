"""NumPy's reductions, and the functions that are made of them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import OptionError, ShapeError, TraceError
from akg_compare.frontend.spellings import common
from akg_compare.frontend.spellings.common import cast, dtype_of, failing, only
from akg_compare.frontend.spellings.fitting import differ, exactly, widened, written
from akg_compare.frontend.table import spelled
from akg_compare.frontend.values import Number, apply, array, fresh, lift, operate, plain, type_of
from akg_compare.ir import aggregates
from akg_compare.ir.conversions import convert
from akg_compare.ir.nodes import Node, select
from akg_compare.ir.ops import Fault
from akg_compare.ir.shapes.rules import normalise_axes, normalise_axis

_reductions = functools.partial(spelled, "Reductions")
# A ufunc with no reduction of its own is written out along an axis of up to this size.
_SHORT_AXIS = 16


def _reduce(name: str, a: Any, axis: Any, keepdims: Any, out: Any = None, **rest: Any) -> Any:
    given = {key: each for key, each in rest.items() if each is not None}
    if given.get("where") is True:
        del given["where"]
    result = apply(name, {"x": array(a), **given}, axis=axis, keepdims=keepdims)
    return written(result, out, name not in ("sum", "mean") and "initial" not in given)


def _as(a: Any, dtype: Any) -> Any:
    return array(a) if dtype is None else cast(a, dtype)


@_reductions("np.sum .sum")
def sum_(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    a = _as(a, dtype := widened(a, dtype, out))
    if dtype_of(a) == "bool" and where is True:
        total = operate("count", a, axis=axis, keepdims=keepdims)
    else:
        total = _reduce("sum", a, axis, keepdims, where=where)
    total = _as(total, dtype)
    return written(
        total if initial is None else total + common.typed(initial, dtype_of(total)), out
    )


@_reductions("np.mean .mean")
def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    if dtype is not None and not dtypes.is_inexact(dtypes.name_of(dtype)):
        raise TraceError("a mean is traced in floats only; write x.sum(dtype=dtype) // x.size")
    a = array(a) if dtype is None or not dtypes.is_inexact(dtype_of(a)) else cast(a, dtype)
    return written(_as(_reduce("mean", a, axis, keepdims, where=where), dtype), out)


def _extreme(
    name: str,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    return _reduce(name, a, axis, keepdims, out, initial=initial, where=where)


def _place(name: str, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    return _reduce(name, a, axis, keepdims, out)


def _test(
    name: str,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    if where is not True:
        return written(
            _aggregate(_only_where(name), cast(a, bool), axis, keepdims, where), out, True
        )
    return written(operate(name, array(a), axis=axis, keepdims=keepdims), out, True)


def _only_where(row: str) -> Callable[..., Node]:
    return lambda node, over: over.reduce(row, node)


@_reductions("np.count_nonzero")
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    count = operate("count", array(a), axis=axis, keepdims=keepdims)
    # NumPy gave a Python integer until 2.3.
    is_python = (
        axis is None and not plain(keepdims) and np.lib.NumpyVersion(np.__version__) < "2.3.0"
    )
    return Number(lift(count)) if is_python else count


def _spread(
    is_root: bool,
    skips_nan: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    correction: Any = None,
) -> Any:
    least = dtypes.promote(dtype_of(a), "float16")
    if dtype is not None and not common.can_cast(least, dtypes.name_of(dtype)):
        raise TraceError(f"a variance of {dtype_of(a)} is not traced in that dtype; omit dtype=")
    if correction is not None and plain(ddof):
        raise OptionError("ddof and correction mean the same; give one of them")
    a = _as(a, dtype)
    skips_nan = skips_nan and dtypes.is_inexact(dtype_of(a))
    where = _numbers(a, where) if skips_nan else where
    lost = convert(lift(ddof if correction is None else correction), "float64")
    rule = functools.partial(aggregates.variance, is_root, skips_nan)
    return written(_aggregate(rule, a, axis, keepdims, where, lost=lost), out)


def _aggregate(
    rule: Callable[..., Node], a: Any, axis: Any, keepdims: Any, where: Any, **rest: Node
) -> Any:
    mask = None if where is True else lift(where)
    return fresh(aggregates.aggregate(rule, lift(a), plain(axis), plain(keepdims), mask, **rest))


def _numbers(a: Any, where: Any) -> Any:
    """Return the mask of the elements that a `nan` function takes."""
    if not dtypes.is_inexact(dtype_of(a)):
        return where
    return ~np.isnan(array(a)) if where is True else ~np.isnan(array(a)) & where


def _without_nan(rule: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(rule)
    def spelling(a: Any, *rest: Any, where: Any = True, **keywords: Any) -> Any:
        return rule(a, *rest, where=_numbers(a := array(a), where), **keywords)

    return spelling


def _extreme_number(
    name: str,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    if dtype_of(a := array(a)) not in dtypes.FLOATS:
        only("dtype", dtype_of(a), *dtypes.INTEGERS, "bool", fix="pass .real or abs(z)")
        return _extreme(name, a, axis, out, keepdims, initial, where)
    is_nan, last = np.isnan(a), -math.inf if name == "max" else math.inf
    filled = np.where(is_nan, last, a)
    best = _extreme(name, filled, axis, None, keepdims, None if initial is None else last, where)
    # Unlike `where`, `select` does not hide the fault of a total with no elements.
    has_none = _test("all", is_nan, axis, None, keepdims, where=where)
    pair = common.typed(math.nan, dtype_of(a)), best
    best = common.by_element(select, has_none, *pair)
    if initial is not None:
        best = operate(f"f{name}", best, common.typed(initial, dtype_of(a)))
    return written(best, out, initial is None)


def _place_of_number(
    name: str, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False
) -> Any:
    if not dtypes.is_inexact(dtype_of(a := array(a))):
        return _place(name, a, axis, out, keepdims=keepdims)
    filled = np.where(np.isnan(a), -math.inf if name == "argmax" else math.inf, a)
    has_none = np.isnan(a).all(axis, keepdims=keepdims)
    return written(failing(_reduce(name, filled, axis, keepdims), has_none, Fault.EMPTY), out)


for _name in ("max", "min"):
    _reductions(f"np.{_name} np.a{_name} .{_name}")(functools.partial(_extreme, _name))
    _reductions(f"np.arg{_name} .arg{_name}")(functools.partial(_place, f"arg{_name}"))
    _reductions(f"np.nan{_name}")(functools.partial(_extreme_number, _name))
    _reductions(f"np.nanarg{_name}")(functools.partial(_place_of_number, f"arg{_name}"))
for _name in ("any", "all"):
    _reductions(f"np.{_name} .{_name}")(functools.partial(_test, _name))
for _name in ("std", "var"):
    _reductions(f"np.{_name} .{_name}")(functools.partial(_spread, _name == "std", False))
    _reductions(f"np.nan{_name}")(functools.partial(_spread, _name == "std", True))
_reductions("np.nansum")(_without_nan(sum_))
_reductions("np.nanmean")(_without_nan(mean))


@_reductions("np.ptp")
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    a = array(a)
    return written(a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims), out)


@_reductions("np.average")
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Any:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    a, weights = array(a), array(weights)
    least = [] if dtypes.is_inexact(dtype_of(a)) else ["float64"]
    dtype = dtypes.promote(dtype_of(a), dtype_of(weights), *least)
    given = () if (axis := plain(axis)) is None else axis if isinstance(axis, tuple) else (axis,)
    if (axes := [normalise_axis(each, a.ndim) for each in given]) and differ(weights, a):
        # They then have the sizes of the axes that are reduced, in the order of `axis`.
        if weights.ndim != len(axes):
            raise ShapeError("weights differs from a in shape; give it the sizes along axis")
        weights = exactly(weights, np.zeros_like(a, shape=[a.shape[n] for n in axes]), "weights")
        weights = np.moveaxis(
            weights[(..., *[None] * (a.ndim - len(axes)))], range(len(axes)), axes
        )
    else:
        weights = exactly(weights, a, "weights")
    weights = common.spread(cast(weights, dtype), a)
    total = weights.sum(axis, keepdims=keepdims)
    total = failing(total, total == 0, Fault.DIVISION_BY_ZERO)
    return (cast(a, dtype) * weights).sum(axis, keepdims=keepdims) / total


@_reductions("np.linalg.norm")
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x, ord = array(x), plain(ord)
    is_matrix = len(normalise_axes(plain(axis), x.ndim)) > 1
    if ord not in ((None, "fro") if is_matrix else (None, 2, 1, 0, math.inf, -math.inf)):
        raise TraceError(
            f"a norm with ord={ord!r} over these axes cannot be traced; compute it before the call"
        )
    return vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord in (None, "fro") else ord)


@_reductions("np.linalg.vector_norm")
def vector_norm(x: Any, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    x, ord = array(x) if dtypes.is_inexact(dtype_of(x)) else cast(x, "float64"), plain(ord)
    over = {"axis": axis, "keepdims": keepdims}
    norms: dict[Any, Callable[[], Any]] = {
        2: lambda: np.sqrt((x.conj() * x).real.sum(**over)),
        1: lambda: abs(x).sum(**over),
        0: lambda: cast((x != 0).sum(**over), dtypes.part_of(dtype_of(x))),
        math.inf: lambda: abs(x).max(**over, initial=0),
        -math.inf: lambda: abs(x).min(**over),
    }
    if ord not in norms:
        raise TraceError(f"a norm with ord={ord!r} needs a power; compute it before the call")
    return norms[ord]()


_ROWS = {"multiply": "_product", "bitwise_and": "_and", "bitwise_or": "_or", "bitwise_xor": "_xor"}


@spelled("", "._reduce")
def _by_ufunc(
    function: Any,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    keepdims: Any = False,
    where: Any = True,
    out: Any = None,
) -> Any:
    if out is not None:
        return written(_by_ufunc(function, a, axis, widened(a, dtype, out), keepdims, where), out)
    a, name = _as(a, dtype), function.__name__
    if name == "logical_xor":
        return sum_(cast(a, bool), axis, keepdims=keepdims, where=where) % 2 == 1
    if name in _ROWS and not dtypes.is_inexact(own := dtype_of(a)):
        wide = own if name != "multiply" else "uint64" if own in dtypes.UNSIGNED else "int64"
        a = cast(a, "uint8" if wide == "bool" else wide)
        total = _aggregate(_only_where(_ROWS[name]), a, axis, keepdims, where)
        return cast(total, wide if dtype is None else dtype) if wide != "bool" else total % 2 == 1
    axes = normalise_axes(plain(axis), a.ndim)
    rows = plain(a.shape[axes[0]]) if len(axes) == 1 and where is True else 0
    if not 0 < rows <= _SHORT_AXIS:
        cause = f"np.{name}.reduce of {dtype_of(a)} is traced along one axis of up to {_SHORT_AXIS}"
        raise TraceError(f"{cause}, since its order matters; compute it before or after the call")
    # NumPy has other steps for these along the axis that is innermost in memory.
    is_widened = dtype_of(a) == "float16" and name in ("subtract", "multiply", "divide")
    if (is_widened and a.ndim > 1 and rows > 2) or (
        name == "multiply" and "complex" in dtype_of(a)
    ):
        cause = f"np.{name}.reduce of {dtype_of(a)} rounds according to the layout in memory"
        raise TraceError(f"{cause}; write it out, as in x[0] * x[1] * x[2]")
    first, *rest = np.moveaxis(a, axes[0], 0)
    first = cast(first, "float32") if is_widened else first
    total = functools.reduce(function, rest, first.copy())
    total = cast(total, dtype_of(a)) if dtype_of(a) == "float16" else total
    return np.expand_dims(total, axes) if plain(keepdims) else total


@_reductions("np.prod .prod")
def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    is_shape = isinstance(a, tuple) and a and all(type_of(each) == "weak_int" for each in a)
    if is_shape and where is True and not keepdims and all(n is None for n in (axis, dtype, out)):
        return array(math.prod(a))
    return _by_ufunc(np.multiply, a, axis, dtype, keepdims, where, out)
