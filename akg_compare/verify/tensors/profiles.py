"""Counting the mismatches along each axis of a box, by kernels and block by block."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from akg_compare.api.extension import (
    Array,
    Node,
    Op,
    Rule,
    block_of,
    convert,
    frames,
    position,
    read,
    read_all,
    reduce,
    reduction,
    select,
    size,
)
from akg_compare.errors import DTypeError, FormatError, ShapeError
from akg_compare.verify.formats.blocks import Blocks
from akg_compare.verify.tensors import blockwise
from akg_compare.verify.tensors.operands import Operands, mask_of, tensor
from akg_compare.verify.tensors.regions import (
    Index,
    Line,
    Numbers,
    Period,
    Profile,
    Ranges,
    pattern_of,
)
from akg_compare.verify.tensors.report import DiffReport, hull, may_have_pattern

T = TypeVar("T")
# Gives each block again: its start, `actual` and `expected`, and then any `baseline` and `where`.
Reader = Callable[[], Iterable[tuple[Index, *tuple[Array, ...]]]]
# For each axis of a box, the counts and sums of `Line`; and the range on each axis that is binned.
Tally = tuple[list[Numbers], list[Ranges]]

# A side of a box that is longer than `LONG` is counted in `_BINS`, and a shorter one by index.
LONG, _BINS = 1 << 18, 4096
# The most pairs whose mask is held at once.
ON_HOST, ON_GPU = 1 << 20, 1 << 25


def _by_index(axes: tuple[int, ...], mask: Node) -> list[Node]:
    every = range(mask.rank)
    weight = select(mask, functools.reduce(operator.add, (position(mask, [n]) for n in every)), 0)
    others = [tuple(n for n in every if n != axis) for axis in axes]
    return [each for n in others for each in (reduce("count", mask, n), reduce("sum", weight, n))]


def _by_bin(axes: tuple[int], mask: Node, start: Node, shift: Node) -> list[Node]:
    at = position(mask, axes) + convert(start, "int64")
    bins = select(mask, at.apply(Op.SHIFT_RIGHT, convert(shift, "int64")), -1)
    return [
        reduction("_bins", bins, "int64", length=size(_BINS)),
        reduce("_lowest", select(mask, at, 2**63 - 1)),
        reduce("_highest", select(mask, at, -1)),
    ]


def _in_step(axes: tuple[int], mask: Node, start: Node, step: Node) -> list[Node]:
    at = position(mask, axes) + convert(start, "int64")
    step = convert(step, "int64")
    return [reduce("count", mask & (at / step * step).equals(at))]


by_index = Rule("mask", _by_index)
by_bin, in_step = Rule("mask start shift", _by_bin), Rule("mask start step", _in_step)


def with_pattern(report: DiffReport, blocks: Reader) -> DiffReport:
    """Return a whole tensor's report with its regions and periods, if it may have any."""
    if report.mismatches <= len(report.first_mismatches) or not may_have_pattern(report):
        return report
    search = _Search(report, blocks)
    try:
        (whole,) = search.profiles([report.mismatch_ranges or ()])
        pattern = pattern_of(whole, search.profiles)
        long = [search.period(whole, n) for n, line in enumerate(whole.lines) if line.width > 1]
    except (DTypeError, ShapeError, FormatError):
        # A stream is used up, or a file has gone. The one box of the ranges is still right.
        return report
    if sum(pattern.counts) != report.mismatches:
        return report
    periods = tuple(sorted([*pattern.periods, *filter(None, long)]))
    return dataclasses.replace(report, _pattern=pattern._replace(periods=periods))


class _Search:
    def __init__(self, report: DiffReport, blocks: Reader) -> None:
        self._report, self._blocks = report, blocks

    def profiles(self, boxes: list[Ranges]) -> list[Profile]:
        def added(one: list[Tally], other: list[Tally]) -> list[Tally]:
            return [
                ([*map(operator.add, a[0], b[0])], [*map(_joined, a[1], b[1])])
                for a, b in zip(one, other, strict=True)
            ]

        tallies = self._fold(lambda at, pair: [_tally(at, pair, box) for box in boxes], added)
        return [*map(_profile, boxes, tallies)]

    def period(self, whole: Profile, axis: int) -> Period | None:
        """Bins hide a period, so that of the first mismatches is tried on all."""
        start, last = whole.ranges[axis]
        step = math.gcd(last - start, *(n[0][axis] - start for n in self._report.first_mismatches))
        if step < 2 or not 2 <= (last - start) // step < whole.mismatches:
            return None

        def count(offset: Index, pair: Operands) -> int:
            masks = _masks(offset, pair, whole.ranges)
            return sum(read(in_step.call((axis,), None, n, at[axis], step)[0]) for at, n in masks)

        holds = self._fold(count, operator.add) == whole.mismatches
        return Period(axis, start, last, step, 1) if holds else None

    def _fold(self, run: Callable[[Index, Operands], T], merge: Callable[[T, T], T]) -> T:
        report = self._report
        tolerance = report.rtol, report.atol, report.equal_nan

        def of_block(
            offset: Index,
            at: Index,
            actual: Array,
            expected: Array,
            baseline: Array = None,
            where: Array = None,
        ) -> T:
            if any(frames.is_frame(n) and not frames.is_one_array(n) for n in (actual, expected)):
                raise DTypeError("each column of a frame has a tolerance of its own")
            offset = tuple(map(operator.add, offset, [*at, *[0] * len(offset)]))
            pair = Operands.of(tensor(actual, "actual"), tensor(expected, "expected"), tolerance)
            pair = pair._replace(
                baseline=None if report.error_ratio is None else tensor(baseline, "baseline"),
                where=None if where is None else mask_of(where),
            )
            of_part = functools.partial(of_block, offset)
            found = blockwise.fold(
                lambda *n, **extras: [of_part(*n, **extras)],
                lambda one, other: [merge(one[0], other[0])],
                *pair[:2],
                **pair.extras,
            )
            return found[0] if found else run(offset, pair)

        origin = (0,) * len(report.shape)
        return functools.reduce(
            merge, (of_block(origin, at, *rest) for at, *rest in self._blocks())
        )


def _masks(offset: Index, pair: Operands, box: Ranges) -> Iterator[tuple[Index, Array]]:
    """Yield the mask of each piece of a block that is in a box, and its start in the box."""
    lows = [max(low - at, 0) for (low, _), at in zip(box, offset, strict=True)]
    sides = zip(box, offset, pair.actual.shape, lows, strict=True)
    shape = tuple(min(high + 1 - at, n) - low for (_, high), at, n, low in sides)
    if min(shape) <= 0:
        return
    whole = None if pair.can_be_cut else pair.run("failures")[0]
    for piece in Blocks(shape, "C", ON_HOST if isinstance(pair.actual, np.ndarray) else ON_GPU):
        block = tuple(slice(n.start + at, n.stop + at) for n, at in zip(piece, lows, strict=True))
        mask = pair.cut(block).run("failures")[0] if whole is None else block_of(whole, block)
        sides_in_box = zip(block, offset, box, strict=True)
        yield tuple(side.start + at - low for side, at, (low, _) in sides_in_box), mask


def _shifts(box: Ranges) -> list[int]:
    return [((high - low) // _BINS).bit_length() * (high - low >= LONG) for low, high in box]


def _tally(offset: Index, pair: Operands, box: Ranges) -> Tally:
    shifts = _shifts(box)
    lengths = (
        _BINS if shift else high - low + 1 for shift, (low, high) in zip(shifts, box, strict=True)
    )
    lines, ends = [np.zeros((2, n), "int64") for n in lengths], list[Ranges]([()] * len(box))
    short = tuple(axis for axis, shift in enumerate(shifts) if not shift)
    for start, mask in _masks(offset, pair, box):
        results = _on_host(by_index.call(short, None, mask) if short else ())
        for axis, counts, sums in zip(short, results[::2], results[1::2], strict=True):
            own = lines[axis][:, start[axis] : start[axis] + len(counts)]
            own[0] += counts
            own[1] += sums + counts * sum(start)
        for axis in (axis for axis, shift in enumerate(shifts) if shift):
            counts, low, high = _on_host(
                by_bin.call((axis,), None, mask, start[axis], shifts[axis])
            )
            lines[axis][0] += counts
            ends[axis] = _joined(ends[axis], ((int(low), int(high)),) * bool(high >= 0))
    return lines, ends


def _on_host(results: Sequence[Array]) -> Sequence[Array]:
    is_there = not results or isinstance(results[0], np.ndarray)
    return results if is_there else [*map(np.asarray, read_all(results))]


def _joined(one: Ranges, other: Ranges) -> Ranges:
    return hull(filter(None, (one, other)))


def _profile(box: Ranges, tally: Tally) -> Profile:
    lines, ranges = [], []
    for (low, _), shift, (counts, sums), ends in zip(box, _shifts(box), *tally, strict=True):
        (at,) = counts.nonzero()
        if not len(at):
            raise ShapeError("the tensors no longer fail where they did")
        first, last = ends[0] if shift else (int(at[0]), int(at[-1]))
        ranges.append((low + first, low + last))
        counts = counts[at]
        lines.append(Line((at << shift) + low, counts, sums[at] - at * counts, 1 << shift))
    return Profile(int(counts.sum()), tuple(ranges), lines)
