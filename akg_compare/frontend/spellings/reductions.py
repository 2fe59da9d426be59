"""NumPy's reductions, and the functions that are made of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from inspect import Parameter, Signature
from typing import NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import OptionError, ShapeError, TraceError
from akg_compare.frontend.spellings import common
from akg_compare.frontend.spellings.common import cast, dtype_of, failing, only, typed
from akg_compare.frontend.spellings.shape_checks import differ, exactly, for_out
from akg_compare.frontend.table import spelled
from akg_compare.frontend.values import (
    AxisLike,
    DTypeLike,
    Number,
    Operand,
    Traced,
    apply,
    array,
    fresh,
    lift,
    operate,
    plain,
    type_of,
)
from akg_compare.ir import aggregates
from akg_compare.ir.conversions import convert
from akg_compare.ir.nodes import Node, select
from akg_compare.ir.operators import OPERATORS
from akg_compare.ir.ops import Fault
from akg_compare.ir.shapes.rules import normalise_axes, normalise_axis

# A ufunc with no reduction of its own is unrolled along an axis of up to this size.
_SHORT_AXIS = 16
_ROWS = {"multiply": "_product", "bitwise_and": "_and", "bitwise_or": "_or", "bitwise_xor": "_xor"}
_Rule = Callable[..., Traced]


class ReductionOptions(NamedTuple):
    """Every option of a reduction, with NumPy's default."""

    axis: AxisLike = None
    dtype: DTypeLike = None
    out: Operand | None = None
    keepdims: bool = False
    initial: Operand | None = None
    where: Operand = True
    ddof: float = 0
    correction: float | None = None
    weights: Operand | None = None

    def dtype_for(self, a: Operand) -> DTypeLike:
        """Return the `dtype=` of a total. An `out=` that can hold the elements stands for one."""
        out = self.out[0] if isinstance(self.out, tuple) else self.out
        is_wider = out is not None and common.can_cast(dtype_of(a), dtype_of(out), "safe")
        return dtype_of(out) if self.dtype is None and is_wider else self.dtype


def reduction(
    names: str, parameters: str, may_widen: bool = False, group: str = "Reductions"
) -> Callable[[_Rule], _Rule]:
    """Enter a rule that takes its operands and then its options, and write its result to `out=`.

    The `parameters` are NumPy's, with a `*` before those that are keywords only. With `may_widen`,
    an `out=` of a wider dtype does not change how NumPy computes.
    """
    first, _, last = parameters.partition("*")
    kinds = dict.fromkeys(first.split(), Parameter.POSITIONAL_OR_KEYWORD)
    kinds |= dict.fromkeys(last.split(), Parameter.KEYWORD_ONLY)
    defaults = ReductionOptions._field_defaults
    signature = Signature(
        [Parameter(n, kind, default=defaults.get(n, Parameter.empty)) for n, kind in kinds.items()]
    )

    def enter(rule: _Rule) -> _Rule:
        def spelling(*arguments: object, **keywords: object) -> Traced:
            given = signature.bind(*arguments, **keywords).arguments
            operands = [given.pop(name) for name in kinds if name not in defaults]
            result = rule(*operands, options := ReductionOptions(**given))
            result = for_out(options.out, result, may_widen and options.initial is None)
            return result if options.out is None else common.into(options.out, result)

        vars(spelling)["__signature__"] = signature
        spelled(group, names)(spelling)
        return rule

    return enter


def _reduce(name: str, a: Operand, options: ReductionOptions) -> Traced:
    """Apply a reduction of the operator table."""
    where = None if options.where is True else options.where
    given = {OPERATORS[name].parameters[0]: array(a), "initial": options.initial, "where": where}
    operands = {key: each for key, each in given.items() if each is not None}
    return apply(name, operands, axis=options.axis, keepdims=options.keepdims)


def _aggregate(
    rule: Callable[..., Node], a: Operand, options: ReductionOptions, **rest: Node
) -> Traced:
    mask = None if options.where is True else lift(options.where)
    axis, keepdims = plain(options.axis), plain(options.keepdims)
    return fresh(aggregates.aggregate(rule, lift(a), axis, keepdims, mask, **rest))


def _by_row(row: str, a: Operand, options: ReductionOptions) -> Traced:
    """Apply a row of the reduction table to the elements that `where=` keeps."""
    return _aggregate(lambda node, over: over.reduce(row, node), a, options)


def _as(a: Operand, dtype: DTypeLike) -> Traced:
    return array(a) if dtype is None else cast(a, dtype)


def _sum(a: Operand, options: ReductionOptions) -> Traced:
    a = _as(a, dtype := options.dtype_for(a))
    name = "count" if dtype_of(a) == "bool" and options.where is True else "sum"
    total = _as(_reduce(name, a, options._replace(initial=None)), dtype)
    return total if options.initial is None else total + typed(options.initial, dtype_of(total))


def _mean(a: Operand, options: ReductionOptions) -> Traced:
    if (dtype := options.dtype) is not None and not dtypes.is_inexact(dtypes.name_of(dtype)):
        raise TraceError("a mean is traced in floats only; write x.sum(dtype=dtype) // x.size")
    a = _as(a, dtype if dtypes.is_inexact(dtype_of(a)) else None)
    return _as(_reduce("mean", a, options), dtype)


def _test(name: str, a: Operand, options: ReductionOptions) -> Traced:
    if options.where is True:
        return _reduce(name, a, options)
    return _by_row(name, cast(a, bool), options)


@reduction("np.count_nonzero", "a axis * keepdims")
def _count_nonzero(a: Operand, options: ReductionOptions) -> Traced:
    count = _reduce("count", a, options)
    # NumPy gave a Python integer until 2.3.
    is_whole = options.axis is None and not plain(options.keepdims)
    is_python = is_whole and np.lib.NumpyVersion(np.__version__) < "2.3.0"
    return Number(lift(count)) if is_python else count


def _variance(is_root: bool, skips_nan: bool, a: Operand, options: ReductionOptions) -> Traced:
    least, correction = dtypes.promote(dtype_of(a), "float16"), options.correction
    if options.dtype is not None and not common.can_cast(least, dtypes.name_of(options.dtype)):
        raise TraceError(f"a variance of {dtype_of(a)} is not traced in that dtype; omit dtype=")
    if correction is not None and plain(options.ddof):
        raise OptionError("ddof and correction mean the same; give one of them")
    a = _as(a, options.dtype)
    skips_nan = skips_nan and dtypes.is_inexact(dtype_of(a))
    lost = convert(lift(options.ddof if correction is None else correction), "float64")
    rule = partial(_aggregate, partial(aggregates.variance, is_root, skips_nan), lost=lost)
    return _skipping_nan(rule, a, options) if skips_nan else rule(a, options)


def _skipping_nan(rule: _Rule, a: Operand, options: ReductionOptions) -> Traced:
    if not dtypes.is_inexact(dtype_of(a := array(a))):
        return rule(a, options)
    kept = ~np.isnan(a)
    return rule(a, options._replace(where=kept if options.where is True else kept & options.where))


def _nan_extreme(name: str, a: Operand, options: ReductionOptions) -> Traced:
    if (dtype := dtype_of(a := array(a))) not in dtypes.FLOATS:
        only("dtype", dtype, *dtypes.INTEGERS, "bool", fix="pass .real or abs(z)")
        return _reduce(name, a, options)
    is_nan, last, initial = np.isnan(a), -math.inf if name == "max" else math.inf, options.initial
    own = options if initial is None else options._replace(initial=last)
    best = _reduce(name, np.where(is_nan, last, a), own)
    # Unlike `where`, `select` does not hide the fault of a reduction of no elements.
    has_none = _test("all", is_nan, options._replace(initial=None))
    best = common.by_element(select, has_none, typed(math.nan, dtype), best)
    return best if initial is None else operate(f"f{name}", best, typed(initial, dtype))


def _nan_position(name: str, a: Operand, options: ReductionOptions) -> Traced:
    if not dtypes.is_inexact(dtype_of(a := array(a))):
        return _reduce(name, a, options)
    filled = np.where(np.isnan(a), -math.inf if name == "argmax" else math.inf, a)
    has_none = _reduce("all", np.isnan(a), options)
    return for_out(options.out, failing(_reduce(name, filled, options), has_none, Fault.EMPTY))


_SUM, _MEAN = "a axis dtype out keepdims initial where", "a axis dtype out keepdims * where"
_EXTREME, _POSITION = "a axis out keepdims initial where", "a axis out * keepdims"
_VARIANCE = "a axis dtype out ddof keepdims * where correction"
for _name, _parameters, _rule in (("sum", _SUM, _sum), ("mean", _MEAN, _mean)):
    reduction(f"np.{_name} .{_name}", _parameters)(_rule)
    reduction(f"np.nan{_name}", _parameters)(partial(_skipping_nan, _rule))
for _name, _arg in (("max", "argmax"), ("min", "argmin")):
    reduction(f"np.{_name} np.a{_name} .{_name}", _EXTREME, True)(partial(_reduce, _name))
    reduction(f"np.{_arg} .{_arg}", _POSITION, True)(partial(_reduce, _arg))
    reduction(f"np.nan{_name}", _EXTREME, True)(partial(_nan_extreme, _name))
    reduction(f"np.nan{_arg}", _POSITION, True)(partial(_nan_position, _arg))
for _name in ("any", "all"):
    reduction(f"np.{_name} .{_name}", "a axis out keepdims * where", True)(partial(_test, _name))
for _name, _is_root in (("std", True), ("var", False)):
    reduction(f"np.{_name} .{_name}", _VARIANCE)(partial(_variance, _is_root, False))
    reduction(f"np.nan{_name}", _VARIANCE)(partial(_variance, _is_root, True))


@reduction("np.ptp", "a axis out keepdims")
def _ptp(a: Operand, options: ReductionOptions) -> Traced:
    return _reduce("max", a := array(a), options) - _reduce("min", a, options)


@reduction("np.average", "a axis weights * keepdims")
def _average(a: Operand, options: ReductionOptions) -> Traced:
    if options.weights is None:
        return _mean(a, options)
    a, weights = array(a), array(options.weights)
    least = [] if dtypes.is_inexact(dtype_of(a)) else ["float64"]
    dtype = dtypes.promote(dtype_of(a), dtype_of(weights), *least)
    axes = [normalise_axis(each, a.ndim) for each in common.axes_in(options.axis, 0)]
    if axes and differ(weights, a):
        # They then have the sizes of the axes that are reduced, in the order of `axis`.
        if weights.ndim != len(axes):
            raise ShapeError("weights differs from a in shape; give it the sizes along axis")
        weights = exactly(weights, np.zeros_like(a, shape=[a.shape[n] for n in axes]), "weights")
        weights = np.moveaxis(common.padded(weights, a.ndim - len(axes)), range(len(axes)), axes)
    else:
        weights = exactly(weights, a, "weights")
    weights = common.spread(cast(weights, dtype), a)
    total = _sum(weights, options)
    total = failing(total, total == 0, Fault.DIVISION_BY_ZERO)
    return _sum(cast(a, dtype) * weights, options) / total


@spelled("Reductions", "np.linalg.norm")
def norm(x: Operand, ord: object = None, axis: AxisLike = None, keepdims: bool = False) -> Traced:
    x, ord = array(x), plain(ord)
    is_matrix = len(normalise_axes(plain(axis), x.ndim)) > 1
    if ord not in ((None, "fro") if is_matrix else (None, *_NORMS)):
        raise TraceError(
            f"a norm with ord={ord!r} over these axes cannot be traced; compute it before the call"
        )
    return vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord in (None, "fro") else ord)


_NORMS: dict[float, Callable[[Traced, ReductionOptions], Operand]] = {
    2: lambda x, options: np.sqrt(_sum((x.conj() * x).real, options)),
    1: lambda x, options: _sum(abs(x), options),
    0: lambda x, options: cast(_sum(x != 0, options), dtypes.part_of(dtype_of(x))),
    math.inf: lambda x, options: _reduce("max", abs(x), options._replace(initial=0)),
    -math.inf: lambda x, options: _reduce("min", abs(x), options),
}


@spelled("Reductions", "np.linalg.vector_norm")
def vector_norm(
    x: Operand, *, axis: AxisLike = None, keepdims: bool = False, ord: float = 2
) -> Traced:
    if (ord := plain(ord)) not in _NORMS:
        raise TraceError(f"a norm with ord={ord!r} needs a power; compute it before the call")
    return _NORMS[ord](common.inexact(x), ReductionOptions(axis, keepdims=keepdims))


@reduction("._reduce", "function a axis dtype keepdims where out", group="")
def _by_ufunc(function: np.ufunc, a: Operand, options: ReductionOptions) -> Traced:
    a, name = _as(a, dtype := options.dtype_for(a)), function.__name__
    if name == "logical_xor":
        return _sum(cast(a, bool), options._replace(dtype=None, out=None)) % 2 == 1
    own = dtype_of(a)
    if name in _ROWS and not dtypes.is_inexact(own):
        wide = common.accumulator_of(own) if name == "multiply" else own
        total = _by_row(_ROWS[name], cast(a, "uint8" if wide == "bool" else wide), options)
        return cast(total, wide if dtype is None else dtype) if wide != "bool" else total % 2 == 1
    axes = normalise_axes(plain(options.axis), a.ndim)
    rows = plain(a.shape[axes[0]]) if len(axes) == 1 and options.where is True else 0
    if not 0 < rows <= _SHORT_AXIS:
        cause = f"np.{name}.reduce of {own} is traced along one axis of up to {_SHORT_AXIS}"
        raise TraceError(f"{cause}, since its order matters; compute it before or after the call")
    # NumPy has other loops for these along the axis that is innermost in memory.
    is_widened = own == "float16" and name in ("subtract", "multiply", "divide")
    if (is_widened and a.ndim > 1 and rows > 2) or (name == "multiply" and "complex" in own):
        cause = f"np.{name}.reduce of {own} rounds according to the layout in memory"
        raise TraceError(f"{cause}; write it out, as in x[0] * x[1] * x[2]")
    first, *rest = np.moveaxis(a, axes[0], 0)
    first = cast(first, "float32") if is_widened else first
    total = reduce(function, rest, first.copy())
    total = cast(total, own) if own == "float16" else total
    return np.expand_dims(total, axes) if plain(options.keepdims) else total


@reduction("np.prod .prod", _MEAN)
def _prod(a: Operand, options: ReductionOptions) -> Traced:
    is_shape = isinstance(a, tuple) and a and all(type_of(each) == "weak_int" for each in a)
    if is_shape and all(map(operator.is_, options, ReductionOptions())):
        return array(math.prod(a))
    return _by_ufunc(np.multiply, a, options)
