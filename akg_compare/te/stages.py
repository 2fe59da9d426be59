"""The TE stages of each term. Users' TE tensors and our own kernels are both built from these."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from akg_compare.ir.nodes import COMPARISONS
from akg_compare.ir.program import Term
from akg_compare.schedules.definition import SINK
from akg_compare.shapes.rules import surviving_axes
from akg_compare.te import elements
from akg_compare.te.broadcasting import broadcast_to, common_shape, compute, size_of

# A tensor, a scalar expression, or a pair of those for a complex number.
Value = Any


def compare(op: str, dtype: str, input1: Value, input2: Value) -> te.Tensor:
    """Broadcast both inputs, select 1 or 0, and cast to bool."""
    ones = elementwise(op, lambda a, b: elements.one_or_zero(op, dtype, a, b), input1, input2)
    return as_bool(ones)


def as_bool(numbers: te.Tensor) -> te.Tensor:
    """Cast a tensor of integers to bool."""
    return elementwise("as_bool", lambda number: tirx.Cast("bool", number), numbers)


def elementwise(name: str, rule: Callable[..., Any], *inputs: Value) -> te.Tensor:
    """Broadcast the inputs against each other and apply `rule` to each element."""
    shape = common_shape([each.shape for each in inputs if isinstance(each, te.Tensor)])
    spread = [broadcast_to(each, shape) for each in inputs]

    def element(index: Sequence[Any]) -> Any:
        return rule(*(each(*index) if isinstance(each, te.Tensor) else each for each in spread))

    return compute(shape, element, name)


def of_term(terms: Sequence[Term], position: int, values: dict[int, Value]) -> Value:
    """Return the value of an elementwise term, given those of its operands."""
    op, positions, dtype, detail = terms[position]
    operands = [values[each] for each in positions]
    if op == "literal":
        return elements.literal(detail, dtype)
    if op == "complex":
        return tuple(operands)
    if op == "spread":
        return elementwise(op, lambda value, _: value, *operands)
    if op == "part":
        return operands[0][detail]
    source = terms[positions[0]].dtype
    if op in COMPARISONS:
        return compare(op, source, *operands)
    if op == "cast" and not isinstance(operands[0], te.Tensor):
        return elements.evaluate(op, source, dtype, *operands)
    return elementwise(op, functools.partial(elements.evaluate, op, source, dtype), *operands)


def reduce(op: str, source: te.Tensor, axes: Sequence[int], keepdims: bool) -> te.Tensor:
    """Return `any`, `all`, `count` or `max` over these axes. A mask comes back as uint8."""
    dtype = {"count": "int64", "max": "uint64"}.get(op, "uint8")
    combine = {"count": tirx.Add, "all": tirx.Min}.get(op, tirx.Max)
    reducer = te.comm_reducer(lambda a, b: combine(a, b), lambda t: tirx.const(int(op == "all"), t))
    swept = {axis: _reduce_axis(source.shape[axis]) for axis in axes}
    rank = len(source.shape)
    kept = surviving_axes(rank, axes, keepdims)

    def element(index: Sequence[Any]) -> Any:
        at = dict(zip(kept, index, strict=True)) | swept
        value = tirx.Cast(dtype, source(*(at[axis] for axis in range(rank))))
        return reducer(value, axis=list(swept.values())) if swept else value

    shape = [1 if axis in axes else source.shape[axis] for axis in kept]
    return compute(shape, element, op, attrs={SINK: op})


def packbits(mask: te.Tensor) -> te.Tensor:
    """Return a mask's elements in C order, eight to a byte, the first in the lowest bit."""
    sizes = [n if isinstance(n, int) else n.astype("int64") for n in map(size_of, mask.shape)]
    total = math.prod(sizes, start=tirx.const(1, "int64"))
    bit = _reduce_axis(8)

    def element(index: Sequence[Any]) -> Any:
        flat = rest = index[0] * 8 + bit.var
        at = []
        for size in reversed(sizes[1:]):
            # An empty tensor is never read, but a division by its size is still refused.
            divisor = max(size, 1) if isinstance(size, int) else size
            at.append(tirx.truncmod(rest, divisor))
            rest = tirx.truncdiv(rest, divisor)
        value = tirx.Cast("uint8", mask(*[rest, *reversed(at)][: len(sizes)]))
        shifted = value << tirx.Cast("uint8", bit.var)
        return te.sum(tirx.if_then_else(flat < total, shifted, tirx.const(0, "uint8")), axis=bit)

    return compute([(total + 7) // 8], element, "packbits", attrs={SINK: "packbits"})


def argmax(keys: te.Tensor, strides: Sequence[Any]) -> tuple[te.Tensor, te.Tensor]:
    """Return the largest key, and `2**63 - 1` less the lowest flat index that has it."""

    def better(one: Sequence[Any], other: Sequence[Any]) -> tuple[Any, ...]:
        keep = tirx.any(one[0] > other[0], tirx.all(one[0] == other[0], one[1] > other[1]))
        return tuple(tirx.Select(keep, a, b) for a, b in zip(one, other, strict=True))

    reducer = te.comm_reducer(better, lambda *types: tuple(tirx.const(0, t) for t in types))
    swept = [_reduce_axis(size) for size in keys.shape]
    index = sum(axis.var * stride for axis, stride in zip(swept, strides, strict=True))
    rank = tirx.Cast("uint64", tirx.const(2**63 - 1, "int64") - index)
    return compute(
        (), lambda _: reducer((keys(*swept), rank), axis=swept), "argmax", attrs={SINK: "argmax"}
    )


def _reduce_axis(size: Any) -> Any:
    size = size_of(size)
    extent = tirx.const(size, "int64") if isinstance(size, int) else size
    return te.reduce_axis((tirx.const(0, extent.ty.dtype), extent), "k")
