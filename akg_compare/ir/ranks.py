"""The element at a rank, from which medians, quantiles and `topk` are built."""

from collections.abc import Sequence

from akg_compare import dtypes
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.nodes import Node, select, spread, together
from akg_compare.ir.ops import Op
from akg_compare.ir.reductions import highest, lowest, reduction

# The bits of the largest number that is not NaN, so that narrow floats need no widening.
_LARGEST = {"float16": 0x7C00, "bfloat16": 0x7F80, "float8_e5m2": 0x7C, "float8_e4m3fn": 0x7E}


def keys_of(node: Node) -> Node:
    """Return signed keys of the values' width, in their order. NaN is highest, and -0.0 < 0.0."""
    node = widen(node) if node.is_weak else node
    signed = f"int{8 * dtypes.itemsize(node.dtype)}"
    if dtypes.is_inexact(node.dtype):
        bits = node.bitcast(signed)
        largest = _LARGEST.get(node.dtype)
        is_nan = (bits & highest(signed)) > largest if largest else node.apply(Op.ISNAN)
        return select(is_nan, highest(signed), _mirrored(bits))
    is_unsigned = node.dtype == f"u{signed}"
    return node.bitcast(signed) ^ lowest(signed) if is_unsigned else node.cast(signed)


def values_of(keys: Node, dtype: str) -> Node:
    """Return the values that have these keys."""
    keys = keys.cast(f"int{8 * dtypes.itemsize(dtype)}")
    if dtypes.is_inexact(dtype):
        return _mirrored(keys).bitcast(dtype)
    is_unsigned = dtype == f"u{keys.dtype}"
    return (keys ^ lowest(keys.dtype)).bitcast(dtype) if is_unsigned else convert(keys, dtype)


def _mirrored(bits: Node) -> Node:
    """Reverse the order of the negative numbers."""
    sign = bits.apply(Op.SHIFT_RIGHT, 8 * dtypes.itemsize(bits.dtype) - 1)
    return bits ^ (sign & highest(bits.dtype))


def ranked(keys: Node, ranks: Node, axes: Sequence[int]) -> Node:
    """Return the keys that would stand at `ranks` if each line along `axes` were sorted.

    `ranks` is int64, with one more axis in front that lists them. Its others have size 1 along
    `axes`, and broadcast along the rest, as the result's do. A rank past either end is that end.
    """
    if not axes:
        return spread(keys, ranks)
    along = tuple(sorted(axis + 1 for axis in axes))
    return reduction("_ranked", together(keys, ranks), keys.dtype, along, True)


def by_network(keys: Sequence[Node]) -> list[Node]:
    """Return a few keys in order, by the minima and maxima of Batcher's merge exchange."""
    ordered, top = list(keys), (len(keys) - 1).bit_length() - 1
    for bit in range(top, -1, -1):
        gaps = ((1 << higher) - (1 << bit) for higher in range(top, bit, -1))
        for turn, gap in enumerate((1 << bit, *gaps)):
            for at in (n for n in range(len(keys) - gap) if n >> bit & 1 == bool(turn)):
                one, other = ordered[at], ordered[at + gap]
                ordered[at], ordered[at + gap] = one.minimum(other), one.maximum(other)
    return ordered


def picked(ordered: Sequence[Node], rank: Node) -> Node:
    """Return one of a few keys that are in order."""
    found, *rest = ordered
    rank = rank.maximum(0).minimum(len(rest)).cast(found.dtype)
    for at, key in enumerate(rest):
        found = select(rank > at, key, found)
    return found
