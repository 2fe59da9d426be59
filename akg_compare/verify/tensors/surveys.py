"""All that `diff` reports as one array of 64-bit words, which a GPU's host reads with one wait."""

from collections.abc import Sequence
from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.api.extension import (
    Node,
    arange,
    convert,
    joined,
    literal,
    nth_true,
    position,
    reduce,
    select,
    sliced,
    spread,
    take_flat,
)
from akg_compare.verify.tensors import differences

# The array is rows of this many words, which one pass writes.
ROW = 16
# A row of flat indices has the first mismatches, and then these three.
LISTED = 10
WORST, MAX_ABS, MAX_REL = range(LISTED, LISTED + 3)
# The figures: none, `differences.figures`, or `finite_figures` without or with fill values.
NO_FIGURES, GENERAL, FINITE, FILLED = range(4)

# The first or the last elements in C order: this many indices of an axis, and one of each before.
Corner = tuple[int, int]


class Coverage(NamedTuple):
    """What `survey` works out, and in which elements it locates mismatches."""

    figures: int
    equal_nan: bool
    # If given, mismatches are located only at the two ends, so that the rest is read just once.
    corner: Corner | None
    # Whether a flat index can find an element with no copy being made: real, and in C order.
    takes_values: bool


def survey(scope: Coverage, actual: Node, expected: Node, rtol: Node, atol: Node) -> list[Node]:
    """Return all the numbers of a report, packed into one array.

    First come the figures, then the keys of `Failures` and the `extent` at the tensors' start, and
    with a corner the `extent` at their end. A result of `_argmax` takes two numbers. The last rows
    are the flat indices, and with `takes_values` the elements of `actual` and `expected` there.
    """
    found: list[Node] = []
    if scope.figures == GENERAL:
        found = differences.figures(actual, expected, rtol, atol, scope.equal_nan)
    elif scope.figures:
        has_fill = scope.figures == FILLED
        found = differences.finite_figures(actual, expected, rtol, atol, has_fill, on_gpu=True)

    def failures(is_last: bool) -> differences.Failures[Node]:
        pair = (_at_end(each, scope.corner, is_last) for each in (actual, expected))
        return differences.failures(next(pair), next(pair), rtol, atol, scope.equal_nan)

    head = failures(False)
    totals = [*found, head.severe, head.largest, *extent(head.mask, actual.rank)]
    totals += extent(failures(True).mask, actual.rank) if scope.corner else []
    words = [_word(n) for each in totals for n in (_key_and_index(each) if each.rank else [each])]
    column = arange(ROW)
    rows = [_row(words[n : n + ROW], column) for n in range(0, len(words), ROW)]

    # Where the errors are largest, with the records that `measure.py` falls back on.
    places = [each for each in found if each.rank]
    records = {WORST: [head.severe, head.largest]}
    if scope.figures == GENERAL:
        absolute, relative, huge, finite = places
        records |= {MAX_ABS: [huge, absolute, finite], MAX_REL: [relative, finite]}
    elif scope.figures:
        records |= {MAX_REL: places[:1], MAX_ABS: places[1:]}
    flat = nth_true(head.mask, column)
    for at, own in records.items():
        flat = select(column.equals(at), _first_found(own), flat)
    rows.append(_word(flat))
    for each in (actual, expected) if scope.takes_values else ():
        rows.append(_word(take_flat(each, flat)))
    return [joined(rows, 0)]


def extent(mask: Node, rank: int) -> list[Node]:
    """Return how often a mask holds, and on each of its first axes the lowest and highest index."""
    found = [reduce("count", mask)]
    for index in (position(mask, [axis]) for axis in range(rank)):
        found.append(reduce("_lowest", select(mask, index, 2**63 - 1)))
        found.append(reduce("_highest", select(mask, index, -1)))
    return found


def _at_end(node: Node, corner: Corner | None, is_last: bool) -> Node:
    # The new axis gives it a pass of its own, so the figures keep one kernel for all ranks.
    lengths = (*[1] * corner[0], corner[1]) if corner else ()
    cuts = (slice(-each, None) if is_last else slice(None, each) for each in lengths)
    return sliced(node, *cuts, *[slice(None)] * (node.rank - len(lengths)), None)


def _key_and_index(record: Node) -> list[Node]:
    return [sliced(record, at) for at in (0, 1)]


def _first_found(records: Sequence[Node]) -> Node:
    flat = literal(0, "uint64")
    for key, index in map(_key_and_index, reversed(records)):
        flat = select(key > 0, index, flat)
    return flat.bitcast("int64")


def _word(value: Node) -> Node:
    is_signed = value.dtype in dtypes.SIGNED
    wide = "float64" if value.dtype in dtypes.FLOATS else "int64" if is_signed else "uint64"
    return convert(value, wide).bitcast("uint64")


def _row(words: Sequence[Node], column: Node) -> Node:
    # The first word is outermost, so that a kernel's terms keep the order that its records name.
    row = literal(0, "uint64")
    for at, word in reversed([*enumerate(words)]):
        row = select(column.equals(at), word, row)
    return spread(row, column)
