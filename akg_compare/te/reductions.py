"""The TE reducer of each row of the reduction table, and a stage for each of its forms."""

import math
from collections.abc import Callable, Mapping, Sequence

from tvm import te, tirx

from akg_compare import dtypes
from akg_compare.ir.operands import argument
from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.reductions import REDUCTIONS, Fold
from akg_compare.ir.shapes.dims import SizeExpr
from akg_compare.ir.shapes.rules import surviving_axes
from akg_compare.te import elements
from akg_compare.te.broadcasting import Indices, Value, compute, parts_of, size_of, unravel
from akg_compare.te.rules import applied, typed
from akg_compare.te.tir.expressions import Expr, int64

# The attributes of a stage that may stop at its first total other than the identity, and of one
# that reduces each eight elements of its operand's flat order.
STOPS_EARLY, PACKS = "akg.stops_early", "akg.packs"
# The attribute of a stage that only gives an empty axis an element, for a reduction to start from.
PADS = "akg.pads"
# The attribute of a stage that finishes the words of a `Fold`; and that of a stage that stops only
# for the elements after its total, which holds the kernel's slot of their position.
FINISHES, BOUND = "akg.finishes", "akg.bound"
# The attribute of a stage that is a ceiling on the next one's keys.
CEILING = "akg.ceiling"

# TVM's schedules, and ours, do more with a reducer that is one bare node. These are right as they
# are for integers, and a sum is too if it is wider than its elements.
_BARE = (Op.MAXIMUM, Op.MINIMUM, Op.ADD)

Attributes = Mapping[str, int]
# What `te.comm_reducer` returns: it takes a value and the axes to reduce.
Reducer = Callable[..., Value]


def totals(reduce: Reduce, dtype: str, *words: te.Tensor, bound: int | None = None) -> te.Tensor:
    """Return a reduction over some axes. A bool total is a uint8."""
    row = REDUCTIONS[reduce.name]
    if row.fold:
        return _folded(reduce, dtype, row.fold, words)
    attributes = {STOPS_EARLY: 1} if row.stops_early and not row.is_bounded else {}
    attributes |= {} if bound is None else {BOUND: bound}
    attributes |= {CEILING: 1} if row.is_ceiling else {}
    dtype = "uint8" if dtype == "bool" else dtype
    return along(reduce, dtype, words[0], _reducer(reduce.name, words[0]), attributes)


def along(
    reduce: Reduce, dtype: str, operand: te.Tensor, reducer: Reducer, attrs: Attributes
) -> te.Tensor:
    """Return the stage that applies a TE reducer over some axes."""

    def total(at: Indices, swept: list[tirx.IterVar]) -> Expr:
        value = tirx.Cast(dtype, operand(*at))
        return reducer(value, axis=swept) if swept else value

    return _stage(reduce, operand.shape, total, attrs)


def _folded(reduce: Reduce, dtype: str, fold: Fold, words: Sequence[te.Tensor]) -> te.Tensor:
    count, types = len(words), [str(each.dtype) for each in words]

    def merge(one: Sequence[Expr], other: Sequence[Expr]) -> Value:
        return applied(lambda *n: fold.merge(n[:count], n[count:]), *typed(*one, *other))

    def total(at: Indices, swept: list[tirx.IterVar]) -> Value:
        starts = tuple(map(elements.literal, fold.init(types[0]), types))
        values = tuple(each(*at) for each in words)
        return te.comm_reducer(merge, lambda *_: starts)(values, axis=swept or [_reduce_axis(1)])

    def finished(index: Indices) -> Expr:
        values = typed(*(each(*index) for each in found))
        return applied(lambda *own: fold.finalize(*own).cast(dtype), *values)

    found = parts_of(_stage(reduce, words[0].shape, total, {}))
    return compute(found[0].shape, finished, "finished", attrs={FINISHES: 1})


def _stage(
    reduce: Reduce, shape: Sequence[SizeExpr], total: Callable[..., Value], attrs: Attributes
) -> Value:
    (name, axes, keepdims), rank = reduce, len(shape)
    swept = {axis: _reduce_axis(shape[axis]) for axis in axes}
    kept = surviving_axes(rank, axes, keepdims)

    def element(index: Indices) -> Expr:
        at = dict(zip(kept, index, strict=True)) | swept
        return total([at[axis] for axis in range(rank)], list(swept.values()))

    result = [1 if axis in axes else shape[axis] for axis in kept]
    return compute(result, element, name, attrs=attrs)


def bits(name: str, dtype: str, mask: te.Tensor) -> te.Tensor:
    """Return a mask's elements in C order, eight to a byte, the first in the lowest bit."""
    sizes = [n if isinstance(n, int) else n.astype("int64") for n in map(size_of, mask.shape)]
    total = math.prod(sizes, start=tirx.const(1, "int64"))
    # An empty tensor is never read, but a division by its size is still refused.
    divisors = [max(size, 1) if isinstance(size, int) else size for size in sizes]
    bit = _reduce_axis(8)

    def element(index: Indices) -> Expr:
        flat = index[0] * 8 + bit.var
        value = _weighted(tirx.Cast("int64", mask(*unravel(flat, divisors))), bit.var)
        return _reducer(name, mask)(tirx.if_then_else(flat < total, value, 0).astype(dtype), bit)

    return compute([(total + 7) // 8], element, name, attrs={PACKS: 1})


def place(name: str, dtype: str, keys: te.Tensor, strides: Sequence[SizeExpr]) -> te.Tensor:
    """Return the total of all the keys. The stage's second tensor is its lowest flat index."""

    def pair(one: Sequence[Expr], other: Sequence[Expr]) -> tuple[Expr, Expr]:
        key = _combine(name, keys, one[0], other[0])
        winner = tirx.Select(key == one[0], one[1], other[1])
        return key, tirx.Select(one[0] == other[0], _first(one[1], other[1]), winner)

    def identity(*_: str) -> tuple[Expr, Expr]:
        return elements.literal(REDUCTIONS[name].identity(dtype), dtype), tirx.const(0, "int64")

    swept = [_reduce_axis(size) for size in keys.shape]
    index = sum(axis.var * stride for axis, stride in zip(swept, strides, strict=True))
    values = tirx.Cast(dtype, keys(*swept)), index
    return compute((), lambda _: te.comm_reducer(pair, identity)(values, axis=swept), name)[0]


def _reducer(name: str, operand: te.Tensor) -> Reducer:
    return te.comm_reducer(
        lambda one, other: _combine(name, operand, one, other),
        lambda dtype: elements.literal(REDUCTIONS[name].identity(str(dtype)), str(dtype)),
    )


def _combine(name: str, operand: te.Tensor, one: Expr, other: Expr) -> Expr:
    dtype, combine = str(one.ty.dtype), REDUCTIONS[name].combine
    pair = argument(0, (dtype, 0)), argument(1, (dtype, 0))
    result = combine(*pair)
    may_wrap = result.op is Op.ADD and str(operand.dtype) == dtype
    if dtype in dtypes.INTEGERS and not may_wrap and result.op in _BARE and result.operands == pair:
        return elements.BARE[result.op](one, other)
    return applied(combine, *typed(one, other))


def _weighted(value: Expr, bit: Expr) -> Expr:
    return value << bit


def _first(index: Expr, other: Expr) -> Expr:
    return tirx.Min(index, other)


def _reduce_axis(size: SizeExpr) -> tirx.IterVar:
    extent = int64(size_of(size))
    return te.reduce_axis((tirx.const(0, extent.ty.dtype), extent), "k")
