"""The element at a rank, from which medians, quantiles and `topk` are built."""

from collections.abc import Sequence

from akg_compare import dtypes
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.nodes import Node, expand, literal, select, view
from akg_compare.ir.ops import Op
from akg_compare.ir.reductions import highest, lowest, reduce
from akg_compare.ir.shapes.views import WHOLE, Indexed, Permuted


def keys_of(node: Node) -> Node:
    """Return int32 or int64 keys in the order of the values. NaN is highest; -0.0 is 0.0."""
    node, signed = widen(node), "int64" if dtypes.itemsize(node.dtype) == 8 else "int32"
    if node.dtype in dtypes.FLOATS:
        bits = node.bitcast(signed)
        ordered = select(bits < 0, literal(lowest(signed), signed) - bits, bits)
        return select(node.apply(Op.ISNAN), highest(signed), ordered)
    return (
        node.bitcast(signed) ^ lowest(signed) if node.dtype == f"u{signed}" else node.cast(signed)
    )


def values_of(keys: Node, dtype: str) -> Node:
    """Return the values that have these keys."""
    if dtypes.is_inexact(dtype):
        bits = select(keys < 0, literal(lowest(keys.dtype), keys.dtype) - keys, keys)
        return convert(bits.bitcast("float64" if dtype == "float64" else "float32"), dtype)
    is_unsigned = dtype == f"u{keys.dtype}"
    return (keys ^ lowest(keys.dtype)).bitcast(dtype) if is_unsigned else convert(keys, dtype)


def ranked(keys: Node, ranks: Node, axes: Sequence[int]) -> Node:
    """Return the keys that would stand at `ranks` if each line along `axes` were sorted.

    `ranks` is int64, with one more axis in front that lists them. Its others have size 1 along
    `axes`, and broadcast along the rest, as the result's do. A rank past either end is that end.
    """
    kept = [axis for axis in range(keys.rank) if axis not in axes]
    order = (*kept, *axes)
    lines = view(keys, Permuted(order))
    others = view(lines, Indexed((*[WHOLE] * len(kept), *[None] * len(axes), *[WHOLE] * len(axes))))
    is_below = others < expand(lines, others.rank)
    below = reduce("count", is_below, tuple(range(keys.rank, others.rank)))
    below = view(below, Permuted(tuple(order.index(axis) for axis in range(keys.rank))))
    candidates = select(below <= ranks.maximum(0), keys, lowest(keys.dtype))
    return reduce("_highest", candidates, tuple(axis + 1 for axis in axes), True)
