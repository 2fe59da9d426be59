"""The TE reducer of each row of the reduction table, and a stage for each of its forms."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from akg_compare import dtypes
from akg_compare.ir.nodes import in_order
from akg_compare.ir.operands import argument
from akg_compare.ir.ops import COMPARISONS, Op, Reduce
from akg_compare.ir.reductions import REDUCTIONS
from akg_compare.shapes.rules import surviving_axes
from akg_compare.te import elements
from akg_compare.te.broadcasting import compute, size_of
from akg_compare.te.elements import Expr

# The attributes of a stage that may stop at its first total other than the identity, and of one
# that reduces each eight elements of its operand's flat order.
STOPS_EARLY, PACKS = "akg.stops_early", "akg.packs"
# The attribute of a stage that only gives an empty axis an element, for a reduction to start from.
PADS = "akg.pads"

# TVM's schedules, and ours, do more with a reducer that is one bare node. These are right as they
# are for integers, and a sum is too if it counts, since that cannot wrap.
_BARE = {Op.MAXIMUM: tirx.Max, Op.MINIMUM: tirx.Min, Op.ADD: tirx.Add}


def totals(reduce: Reduce, dtype: str, operand: te.Tensor) -> te.Tensor:
    """Return a reduction over some axes. A bool total is a uint8."""
    attributes = {STOPS_EARLY: 1} if REDUCTIONS[reduce.name].stops_early else {}
    dtype = "uint8" if dtype == "bool" else dtype
    return along(reduce, dtype, operand, _reducer(reduce.name, operand), attributes)


def along(reduce: Reduce, dtype: str, operand: te.Tensor, reducer: Any, attrs: Any) -> te.Tensor:
    """Return the stage that applies a TE reducer over some axes."""
    (name, axes, keepdims), rank = reduce, len(operand.shape)
    swept = {axis: _reduce_axis(operand.shape[axis]) for axis in axes}
    kept = surviving_axes(rank, axes, keepdims)

    def element(index: Sequence[Any]) -> Expr:
        at = dict(zip(kept, index, strict=True)) | swept
        value = tirx.Cast(dtype, operand(*(at[axis] for axis in range(rank))))
        return reducer(value, axis=list(swept.values())) if swept else value

    shape = [1 if axis in axes else operand.shape[axis] for axis in kept]
    return compute(shape, element, name, attrs=attrs)


def bits(name: str, dtype: str, mask: te.Tensor) -> te.Tensor:
    """Return a mask's elements in C order, eight to a byte, the first in the lowest bit."""
    sizes = [n if isinstance(n, int) else n.astype("int64") for n in map(size_of, mask.shape)]
    total = math.prod(sizes, start=tirx.const(1, "int64"))
    bit = _reduce_axis(8)

    def element(index: Sequence[Any]) -> Expr:
        flat = rest = index[0] * 8 + bit.var
        at = []
        for size in reversed(sizes[1:]):
            # An empty tensor is never read, but a division by its size is still refused.
            divisor = max(size, 1) if isinstance(size, int) else size
            at.append(tirx.truncmod(rest, divisor))
            rest = tirx.truncdiv(rest, divisor)
        value = _weighted(tirx.Cast("int64", mask(*[rest, *reversed(at)][: len(sizes)])), bit.var)
        return _reducer(name, mask)(tirx.if_then_else(flat < total, value, 0).astype(dtype), bit)

    return compute([(total + 7) // 8], element, name, attrs={PACKS: 1})


def place(name: str, dtype: str, keys: te.Tensor, strides: Sequence[Any]) -> te.Tensor:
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


def _reducer(name: str, operand: te.Tensor) -> Any:
    return te.comm_reducer(
        lambda one, other: _combine(name, operand, one, other),
        lambda dtype: elements.literal(REDUCTIONS[name].identity(str(dtype)), str(dtype)),
    )


def _combine(name: str, operand: te.Tensor, one: Expr, other: Expr) -> Expr:
    dtype = str(one.ty.dtype)
    pair = argument(0, (dtype, 0)), argument(1, (dtype, 0))
    result = REDUCTIONS[name].combine(*pair)
    is_bare = dtype in dtypes.INTEGERS and (result.op is not Op.ADD or str(operand.dtype) == "bool")
    if is_bare and result.op in _BARE and result.operands == pair:
        return _BARE[result.op](one, other)
    values = dict(zip(pair, (one, other), strict=True))
    for node in in_order([result]):
        operands = [values[each] for each in node.operands]
        if node.op is Op.LITERAL and isinstance(node.detail, int | float):
            values[node] = elements.literal(node.detail, node.dtype)
        elif node.op in COMPARISONS:
            values[node] = elements.holds(node.op, node.operands[0].dtype, *operands)
        elif operands:
            values[node] = elements.evaluate(node.op, node.operands[0].dtype, node.dtype, *operands)
    return values[result]


def _weighted(value: Expr, bit: Expr) -> Expr:
    return value << bit


def _first(index: Expr, other: Expr) -> Expr:
    return tirx.Min(index, other)


def _reduce_axis(size: Any) -> Any:
    size = size_of(size)
    extent = tirx.const(size, "int64") if isinstance(size, int) else size
    return te.reduce_axis((tirx.const(0, extent.ty.dtype), extent), "k")
