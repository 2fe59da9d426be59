"""Broadcasting of TE tensors. TOPI's reads out of bounds when two symbolic sizes differ."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import te, tirx

from akg_compare.ir.shapes.dims import SizeExpr
from akg_compare.te.tir.expressions import ZERO, Expr, int64

# A tensor, a scalar expression, or a tuple of those: a complex number's parts, or a total's words.
Value = Any
# An element's index on each axis.
Indices = Sequence[Expr]


def size_of(extent: SizeExpr) -> SizeExpr:
    """Return a TIR size as an int if it is one."""
    return int(extent) if isinstance(extent, int | tirx.IntImm) else extent


def compute(
    shape: Sequence[SizeExpr], element: Callable[[Indices], Expr], name: str, **options: object
) -> te.Tensor:
    """Return `te.compute` with 64-bit fixed sizes, for an `element` that takes a tuple."""
    extents = [int64(size_of(size)) for size in shape]
    return te.compute(extents, lambda *index: element(index), name=name, **options)


def common_shape(shapes: Sequence[Sequence[SizeExpr]]) -> list[SizeExpr]:
    """Return the shape that these broadcast to. Fixed sizes are known to fit already."""
    rank = max(map(len, shapes), default=0)
    padded = ([1] * (rank - len(shape)) + [size_of(n) for n in shape] for shape in shapes)
    return [functools.reduce(_common_size, sizes) for sizes in zip(*padded, strict=True)]


def broadcast_to(operand: Value, shape: Sequence[SizeExpr]) -> te.Tensor:
    """Return a tensor, or a scalar expression, as a tensor of this shape."""
    if not isinstance(operand, te.Tensor):
        return compute(shape, lambda _: operand, "constant")
    own = [size_of(n) for n in operand.shape]
    full = shape[len(shape) - len(own) :]
    if len(own) == len(shape) and all(map(_same, own, full)):
        return operand

    def element(index: Indices) -> Expr:
        return operand(*map(_follow, index[len(shape) - len(own) :], own, full))

    return compute(shape, element, "broadcast")


def elementwise(name: str, rule: Callable[..., Expr], *inputs: Value) -> te.Tensor:
    """Broadcast tensors and scalar expressions against each other, and apply `rule` to each."""
    shape = common_shape([each.shape for each in inputs if isinstance(each, te.Tensor)])
    spread = [broadcast_to(n, shape) if isinstance(n, te.Tensor) else n for n in inputs]

    def element(index: Indices) -> Expr:
        return rule(*(each(*index) if isinstance(each, te.Tensor) else each for each in spread))

    return compute(shape, element, name)


def copy(tensor: Value, name: str) -> te.Tensor:
    """Return a copy, since an extern stage cannot take one tensor twice."""
    return elementwise(name, lambda element: element, tensor)


def parts_of(value: Value) -> Sequence[Value]:
    return value if isinstance(value, tuple) else (value,)


def unravel(index: Expr, shape: Sequence[SizeExpr]) -> list[Expr]:
    """Return the indices of the element at a flat index, in C order."""
    indices = []
    for size in shape[:0:-1]:
        indices.append(tirx.truncmod(index, int64(size)))
        index = tirx.truncdiv(index, int64(size))
    return [index, *indices[::-1]][: len(shape)]


def _follow(index: Expr, size: SizeExpr, full: SizeExpr) -> Expr:
    if _same(size, 1):
        return ZERO
    if isinstance(size, int) or _same(size, full):
        return index
    return tirx.Select(size == 1, tirx.const(0, index.ty.dtype), index)


def _same(one: SizeExpr, other: SizeExpr) -> bool:
    if isinstance(one, int) or isinstance(other, int):
        return isinstance(one, int) and isinstance(other, int) and one == other
    return tvm_ffi.structural_equal(one, other)


def _pair_of(size: Expr) -> tuple[Expr, Expr] | None:
    """Return the two sizes that this one is the common size of, if it is one."""
    fitting: Expr = getattr(size, "false_value", None)
    is_common = isinstance(fitting, tirx.Select) and _same(size_of(fitting.false_value), -1)
    return (fitting.true_value, size.true_value) if is_common else None


def _broadcast(size: Expr) -> list[Expr]:
    pair = _pair_of(size)
    return [part for each in pair for part in _broadcast(each)] if pair else [size]


def _common_size(one: SizeExpr, other: SizeExpr) -> SizeExpr:
    if _same(one, other) or _same(other, 1):
        return one
    if _same(one, 1):
        return other
    one, other = (int64(size).astype("int64") for size in (one, other))
    for whole, part in (one, other), (other, one):
        # Or the size would grow at each stage, and TVM's time with it, exponentially.
        if all(any(_same(n, each) for each in _broadcast(whole)) for n in _broadcast(part)):
            return whole
    # No tensor has a size of -1, so TVM's check of the output refuses sizes that clash.
    fitting = tirx.Select(tirx.any(other == 1, other == one), one, tirx.const(-1, "int64"))
    return tirx.Select(one == 1, other, fitting)
