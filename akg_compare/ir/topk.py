"""The highest or lowest elements of each line."""

from akg_compare.ir.nodes import Node, blank, size, spread, view
from akg_compare.ir.ranks import keys_of, ranked, values_of
from akg_compare.ir.shapes.dims import Size
from akg_compare.ir.shapes.views import WHOLE, Indexed, Permuted, Windows


def at_rank(x: Node, rank: Size, axis: int) -> Node:
    """Return the element at a rank of each line. The axis stays, with size 1."""
    ranks = spread(size(rank), blank((1,) * (x.rank + 1)))
    keys = view(ranked(keys_of(x), ranks, (axis,)), Indexed((0, *[WHOLE] * x.rank)))
    return values_of(keys, x.dtype)


def leading(x: Node, k: Size, axis: int) -> Node:
    """Return the first `k` of each line. Unlike a slice, it needs the line to have so many."""
    first = Indexed(tuple(0 if each == axis else WHOLE for each in range(x.rank + 1)))
    order = (*range(axis), x.rank - 1, *range(axis, x.rank - 1))
    return view(view(view(x, Windows(axis, k)), first), Permuted(order))
