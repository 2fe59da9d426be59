"""Where the pairs that fail are. Only tensors that have some are read for this."""

import math
from typing import NamedTuple

from akg_compare.api.extension import Array, Node, Rule, convert, first_true, position, read
from akg_compare.verify.formats.blocks import Block, Blocks
from akg_compare.verify.tensors import surveys
from akg_compare.verify.tensors.differences import NOT_FINITE
from akg_compare.verify.tensors.operands import Operands, unravel
from akg_compare.verify.tensors.report import (
    MISMATCHES_LISTED,
    Index,
    Ranges,
    hull,
    shifted,
    shifted_ranges,
    worst_rank,
)

# The mask of a block stays in the cache.
BLOCK = 1 << 18


def _first_after(_: None, mask: Node, after: Node) -> list[Node]:
    is_later = position(mask, range(mask.rank)) > convert(after, "int64")
    return [first_true(mask & is_later)]


_next = Rule("mask after", _first_after)
_extent = Rule("mask", lambda _, mask: surveys.extent(mask, mask.rank))


class Located(NamedTuple):
    """The first mismatches, the range of all on each axis, and the worst with its two keys."""

    first: list[Index]
    ranges: Ranges
    key: tuple[int, int]
    worst: Index


def true_indices(
    mask: Array, shape: Index, count: int = -1
) -> tuple[list[Index], Ranges | None, int]:
    """Return a mask's first true indices, their range on each axis, and how many there are."""
    if not shape:
        return ([()], (), 1) if read(mask) else ([], None, 0)
    if count == math.prod(shape):
        first = [unravel(flat, shape) for flat in range(min(count, MISMATCHES_LISTED))]
        return first, tuple((0, size - 1) for size in shape), count
    first, flat = [], -1
    while len(first) not in (count, MISMATCHES_LISTED):
        if (flat := read(_next.call(None, None, mask, flat)[0])) < 0:
            count = len(first)
        else:
            first.append(unravel(flat, shape))
    if count == len(first):
        return first, hull(tuple(zip(n, n, strict=True)) for n in first) or None, count
    count, *ends = map(read, _extent.call(None, None, mask))
    return first, tuple(zip(ends[::2], ends[1::2], strict=True)), count


def locate(pair: Operands, mismatches: int, largest: Index | None) -> Located:
    """Find where a pair fails. `largest` is where the largest error is, if all are finite."""
    search = _Search(pair)
    if pair.are_arrays and pair.actual.size > BLOCK:
        search.visit_blocks(mismatches, largest)
    else:
        search.visit(pair, (0,) * len(search.shape), mismatches)
    return Located(search.first, search.ranges, *search.worst)


class _Search:
    """What the blocks that have been visited hold."""

    def __init__(self, pair: Operands) -> None:
        self.pair, self.shape = pair, tuple(pair.actual.shape)
        self.count = 0
        self.first: list[Index] = []
        self.ranges: Ranges = ()
        self.worst: tuple[tuple[int, int], Index] = (0, 0), ()

    def visit_blocks(self, mismatches: int, largest: Index | None) -> None:
        """Visit the two ends first: where many pairs fail, the rest can then be skipped."""
        blocks = list(Blocks(self.shape, "C", BLOCK))
        starts = [tuple(side.start for side in block) for block in blocks]
        likely = sum(start <= largest for start in starts[1:]) if largest else 0
        ends = dict.fromkeys([likely, 0, len(blocks) - 1])
        middle = (slice(starts[1][0], blocks[-2][0].stop), *(slice(0, n) for n in self.shape[1:]))
        for turn, number in enumerate(ends | dict.fromkeys(range(len(blocks)))):
            is_done = turn == len(ends) and self._can_skip(middle, starts[1], largest)
            if is_done or self.count == mismatches:
                return
            if not self._can_skip(blocks[number], starts[number], largest):
                self.visit(self.pair.cut(blocks[number]), starts[number])

    def visit(self, block: Operands, offset: Index, count: int = -1) -> None:
        mask, *records = block.run("failures")
        severe, largest = map(read, records)
        shape = tuple(block.actual.shape)
        first, ranges, count = true_indices(mask, shape, count)
        if ranges is None:
            return
        key, flat = (severe[0], largest[0]), (severe if severe[0] else largest)[1]
        worst = key, unravel(flat, shape) if any(key) else first[0]
        if any(offset):
            worst, ranges = (key, shifted(worst[1], offset)), shifted_ranges(ranges, offset)
            first = [shifted(index, offset) for index in first]
        if self.count:
            worst = min(self.worst, worst, key=lambda each: worst_rank(*each))
            first = sorted(self.first + first)[:MISMATCHES_LISTED]
            ranges = hull([self.ranges, ranges])
        self.count, self.worst, self.first, self.ranges = self.count + count, worst, first, ranges

    def _can_skip(self, block: Block, start: Index, largest: Index | None) -> bool:
        (severe, _), worst = self.worst
        return (
            len(self.first) == MISMATCHES_LISTED
            and self.first[-1] < start
            and (worst == largest or (severe == NOT_FINITE and worst < start))
            and all(
                low <= side.start and side.stop <= high + 1
                for (low, high), side in zip(self.ranges, block, strict=True)
            )
        )
