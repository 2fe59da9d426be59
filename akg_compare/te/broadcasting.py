"""Broadcasting of TE tensors. TOPI's reads out of bounds when two symbolic sizes differ."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import te, tirx

Size = Any


def size_of(extent: Any) -> Size:
    """Return a TIR size as an int if it is one."""
    return int(extent) if isinstance(extent, int | tirx.IntImm) else extent


def compute(shape: Sequence[Size], element: Any, name: str, **options: Any) -> te.Tensor:
    """Return `te.compute` with 64-bit fixed sizes, for an `element` that takes a tuple."""
    extents = [tirx.const(n, "int64") if isinstance(n, int) else n for n in map(size_of, shape)]
    return te.compute(extents, lambda *index: element(index), name=name, **options)


def common_shape(shapes: Sequence[Sequence[Any]]) -> list[Size]:
    """Return the shape that these broadcast to. Fixed sizes are known to fit already."""
    rank = max(map(len, shapes), default=0)
    padded = ([1] * (rank - len(shape)) + [size_of(n) for n in shape] for shape in shapes)
    return [functools.reduce(_common_size, sizes) for sizes in zip(*padded, strict=True)]


def broadcast_to(operand: Any, shape: Sequence[Size]) -> Any:
    """Return a tensor, or a scalar expression, with this shape."""
    if not isinstance(operand, te.Tensor):
        return operand
    own = [size_of(n) for n in operand.shape]
    full = shape[len(shape) - len(own) :]
    if len(own) == len(shape) and all(map(_same, own, full)):
        return operand

    def element(index: Sequence[Any]) -> Any:
        return operand(*map(_follow, index[len(shape) - len(own) :], own, full))

    return compute(shape, element, "broadcast")


def elementwise(name: str, rule: Callable[..., Any], *inputs: Any) -> te.Tensor:
    """Broadcast tensors and scalar expressions against each other, and apply `rule` to each."""
    shape = common_shape([each.shape for each in inputs if isinstance(each, te.Tensor)])
    spread = [broadcast_to(each, shape) for each in inputs]

    def element(index: Sequence[Any]) -> Any:
        return rule(*(each(*index) if isinstance(each, te.Tensor) else each for each in spread))

    return compute(shape, element, name)


def _follow(index: Any, size: Size, full: Size) -> Any:
    if _same(size, 1):
        return tirx.const(0, "int64")
    if isinstance(size, int) or _same(size, full):
        return index
    return tirx.Select(size == 1, tirx.const(0, index.ty.dtype), index)


def _same(one: Size, other: Size) -> bool:
    if isinstance(one, int) or isinstance(other, int):
        return isinstance(one, int) and isinstance(other, int) and one == other
    return tvm_ffi.structural_equal(one, other)


def _common_size(one: Size, other: Size) -> Size:
    if _same(one, other) or _same(other, 1):
        return one
    if _same(one, 1):
        return other
    pair = one, other
    one, other = (tirx.const(n, "int64") if isinstance(n, int) else n.astype("int64") for n in pair)
    # No tensor has a size of -1, so TVM's check of the output refuses sizes that clash.
    fitting = tirx.Select(tirx.any(other == 1, other == one), one, tirx.const(-1, "int64"))
    return tirx.Select(one == 1, other, fitting)
