"""The highest or lowest elements of each line, in order."""

import operator
from collections.abc import Sequence
from typing import Protocol

from akg_compare import dtypes
from akg_compare.errors import BoundsError, DTypeError, ShapeError, TraceError
from akg_compare.ir import faults, lookups
from akg_compare.ir.nodes import (
    Node,
    Nodes,
    blank,
    checked,
    expand,
    literal,
    position,
    select,
    size,
    spread,
    together,
    view,
)
from akg_compare.ir.ops import Fault, Op
from akg_compare.ir.ranks import keys_of, ranked, values_of
from akg_compare.ir.reductions import highest, lowest, reduce, reduction
from akg_compare.ir.shapes.dims import Shape, Size
from akg_compare.ir.shapes.rules import normalise_axis
from akg_compare.ir.shapes.sizes import is_positive, minus, plus, times
from akg_compare.ir.shapes.views import WHOLE, Indexed, Permuted, Reshaped, Slice, Windows

# One task takes up to so many elements from a line of up to so many, by insertion alone. On a
# rising line, each element moves all the others.
_INSERTED, _SHORT_LINE, _MOST_MOVES = 32, 4096, 1 << 15
# A block of a longer line is sized for about so many winners, between these bounds.
_WINNERS_A_BLOCK, _LEAST_BLOCK, _BLOCK_BYTES = 4, 32, 1024
# The items that a task sorts by insertion, and the most that it writes of a merge.
_FIRST_RUN, _MERGED = 16, 64
_LOW_HALF = 2**32 - 1
_ZERO, _ONE, _END = (literal(each, "int64") for each in (0, 1, highest("int64")))


class Sizes(Protocol):
    """What a trace knows of sizes. Asking for a value records a guard."""

    def shape_of(self, node: Node) -> Shape: ...
    def is_found(self, size: Size) -> bool: ...
    def value_of(self, size: Size, assumed: Size | None = None) -> int: ...
    def likely(self, size: Size, assumed: int) -> int: ...


def at_rank(x: Node, rank: Size, axis: int) -> Node:
    """Return the element at a rank of each line. The axis stays, with size 1."""
    return values_of(_key_at(x, rank, axis), x.dtype)


def _key_at(x: Node, rank: Size, axis: int) -> Node:
    ranks = spread(size(rank), blank((1,) * (x.rank + 1)))
    return view(ranked(keys_of(x), ranks, (axis,)), Indexed((0, *[WHOLE] * x.rank)))


def leading(x: Node, k: Size, axis: int) -> Node:
    """Return the first `k` of each line. Unlike a slice, it needs the line to have so many."""
    first = Indexed(tuple(0 if each == axis else WHOLE for each in range(x.rank + 1)))
    return _from_last(view(view(x, Windows(axis, k)), first), axis)


def _from_last(node: Node, axis: int) -> Node:
    return view(node, Permuted((*range(axis), node.rank - 1, *range(axis, node.rank - 1))))


def topk(x: Node, sizes: Sizes, k: int, axis: int = -1, largest: bool = True) -> Nodes:
    """Return the best `k` of each line, best first, and their indices."""
    if x.dtype in dtypes.COMPLEX:
        raise DTypeError("x is complex, which has no order; pass its .real, or its ac.abs")
    if not x.rank:
        raise ShapeError("x is a scalar, which has no line to choose from; give it an axis")
    k, axis = operator.index(k), normalise_axis(axis, x.rank)
    if any(map(sizes.is_found, shape := sizes.shape_of(x))):
        fix = "return the selection, and call topk on that"
        raise TraceError(f"topk cannot be traced on a length that the data decides; {fix}")
    if not 0 <= k <= highest("int64") or sizes.value_of(is_positive(minus(k, shape[axis])), 0):
        cause = f"k is {k}, and the axis has {sizes.value_of(shape[axis], shape[axis])} elements"
        raise BoundsError(f"{cause}; give a k from 0 to that size")
    # A fault's mask would be as large as all the tasks' lines together.
    own = faults.unchecked(x, [*Fault])
    found = _Choice(own, shape, axis, k, largest, sizes).results()
    for fault in Fault:
        for flag in faults.flags([x], fault):
            found = tuple(checked(each, flag, fault) for each in found)
    return tuple(spread(each, leading(own, k, axis)) for each in found)


class _Choice:
    """An item is a key with its index: one word where both fit it, and else two."""

    def __init__(
        self, x: Node, shape: Shape, axis: int, k: int, largest: bool, sizes: Sizes
    ) -> None:
        self._x, self._axis, self._k, self._largest, self._sizes = x, axis, k, largest, sizes
        self._lines, self._count = (*shape[:axis], *shape[axis + 1 :]), shape[axis]
        self._keys = self._ordered(keys_of(x))
        is_long = is_positive(minus(self._count, _LOW_HALF + 1))
        self._is_packed = dtypes.itemsize(x.dtype) < 8 and not sizes.value_of(is_long, 1)

    def results(self) -> Nodes:
        x, k = self._x, self._k
        keys, index = self._keys.cast("int64"), position(x, [self._axis])
        pair = (_shifted(keys, 32) | (index ^ _LOW_HALF),) if self._is_packed else (keys, index)
        line = tuple(map(self._to_last, pair))
        if k <= _INSERTED and (not k or self._has_up_to(min(_SHORT_LINE, _MOST_MOVES // k))):
            _, first = self._tasks(1)
            items = self._best(line, _ZERO, _END, size(k), first)
        else:
            items = self._sorted(self._winners(line))
        index = ~items[0] & _LOW_HALF if self._is_packed else items[1]
        # A key has lost a NaN's bits and the sign of a zero, so each element is read again.
        is_bool, at = x.dtype == "bool", expand(index, x.rank + 1)
        bits = x.cast("int8") if is_bool else x.bitcast(self._keys.dtype)
        place, first = self._tasks(k)
        (bits,) = self._best([self._to_last(bits)], at, at + 1, _ONE, first + place)
        values = bits.differs(0) if is_bool else bits.bitcast(x.dtype)
        return _from_last(values, self._axis), _from_last(index, self._axis)

    def _has_up_to(self, count: int) -> bool:
        return not self._sizes.likely(is_positive(minus(self._count, count)), 1)

    def _ordered(self, keys: Node) -> Node:
        """Return keys that are highest for the best element, and equal for 0.0 and -0.0."""
        keys = select(keys.equals(-1), 0, keys) if dtypes.is_inexact(self._x.dtype) else keys
        return keys if self._largest else ~keys

    def _winners(self, line: Nodes) -> Nodes:
        """Return the `k` items of each line that win. Equal keys are in the line's order.

        The last of them gives a threshold. Counts then say which of them each block has.
        """
        k, axis, block = self._k, self._axis, _LEAST_BLOCK
        most = _BLOCK_BYTES // dtypes.itemsize(self._x.dtype)
        while block < most and not self._has_up_to(block * k // _WINNERS_A_BLOCK):
            block *= 2
        rank = minus(self._count, k) if self._largest else k - 1
        bar = self._ordered(_key_at(self._x, rank, axis))
        blocks, rows = self._count // block, [WHOLE] * len(self._lines)
        keys, cut = self._to_last(self._keys), times(blocks, block)
        whole = view(keys, Indexed((*rows, Slice(None, cut))))
        whole = view(whole, Reshaped((*self._lines, blocks, block)))
        rest = view(keys, Indexed((*rows, None, Slice(cut))))
        # One word counts the keys above the threshold, and in its higher bits the ties.
        shift = size(k.bit_length())

        def counted(part: Node) -> Node:
            order = (*range(axis), part.rank - 2, part.rank - 1, *range(axis, part.rank - 2))
            part = view(part, Permuted(order))
            own = view(bar, Indexed((*rows[:axis], WHOLE, None, *rows[axis:])))
            above, ties = (reduce("count", n, (axis + 1,)) for n in (part > own, part.equals(own)))
            return above + _shifted(ties, shift)

        counts = Node(Op.JOINED, (counted(whole), counted(rest)), "int64", axis)
        running = lookups.running("add", counts, axis)
        mask = _shifted(_ONE, shift) - 1
        total = view(running, Indexed((*rows[:axis], Slice(blocks), *rows[axis:])))
        wanted = size(k) - (total & mask)

        def kept(word: Node) -> Node:
            found = (word & mask) + word.apply(Op.SHIFT_RIGHT, shift).minimum(wanted)
            return expand(self._to_last(found), word.rank + 1)

        before, least = kept(running - counts), expand(self._to_last(bar), bar.rank + 1)
        least = least.cast("int64")
        least = _shifted(least, 32) if self._is_packed else least
        number, first = self._tasks(plus(blocks, 1))
        start = number * (step := size(block))
        return self._best(line, start, start + step, kept(running) - before, first + before, least)

    def _sorted(self, items: Nodes) -> Nodes:
        """Sort short runs by insertion, and then merge them in pairs."""
        k, run = size(self._k), _FIRST_RUN
        number, first = self._tasks(-(-self._k // run))
        start = number * run
        items = self._best(items, start, start + run, (k - start).minimum(run), first + start)
        while run < self._k:
            number, first = self._tasks(-(-self._k // min(2 * run, _MERGED)))
            own, both = size(run), size(run) * 2
            begin = number * both.minimum(_MERGED)
            start, end = begin & -both, (begin + both.minimum(_MERGED)).minimum(k)
            ends = (start + own).minimum(k), (start + both).minimum(k)
            items, run = self._runs("_merged_runs", items, start, *ends, begin, end, first), 2 * run
        return items

    def _tasks(self, count: Size) -> Nodes:
        """Return the number of each of a line's tasks, and where the line's results start."""
        tasks, rank = blank((*self._lines, count, 1)), len(self._lines)
        first = position(tasks, range(rank)) * size(self._k) if rank else _ZERO
        return position(tasks, [rank]), spread(first, tasks)

    def _best(self, line: Sequence[Node], *numbers: Node) -> Nodes:
        least = literal(lowest(line[0].dtype), line[0].dtype)
        return self._runs("_best_of_runs", line, *(*numbers, least)[:5])

    def _runs(self, name: str, line: Sequence[Node], *numbers: Node) -> Nodes:
        """Return the words of the `k` items that each line's tasks write. See `te/runs.py`."""
        rows = [WHOLE] * len(self._lines)
        line = [view(each, Indexed((*rows, None, WHOLE))) for each in line]
        words = together(position(line[0], [len(rows) + 1]), *numbers, *line)
        shape = (*self._lines, self._k, len(line))
        flat = reduction(name, words, line[0].dtype, length=size(times(*shape)))
        items = view(flat, Reshaped(shape))
        return tuple(view(items, Indexed((*rows, WHOLE, n))) for n in range(len(line)))

    def _to_last(self, node: Node) -> Node:
        others = (each for each in range(node.rank) if each != self._axis)
        return view(node, Permuted((*others, self._axis)))


def _shifted(node: Node, bits: Node | int) -> Node:
    return node.apply(Op.SHIFT_LEFT, bits)
