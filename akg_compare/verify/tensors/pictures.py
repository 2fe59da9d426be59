"""Where the error of one tensor lies and how large it is, counted by a kernel, block by block."""

import functools
import math
import operator
import struct
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from akg_compare import dtypes
from akg_compare.api.extension import (
    Array,
    ColumnPair,
    Node,
    Op,
    convert,
    frames,
    position,
    read,
    reduce,
    reduction,
    select,
    size,
    spread,
    to_host,
)
from akg_compare.errors import DTypeError, ShapeError
from akg_compare.verify.tensors import blockwise, differences
from akg_compare.verify.tensors.extras import PairKernel
from akg_compare.verify.tensors.operands import common_shape, extras_of, tensor
from akg_compare.verify.tensors.report import DiffReport, Index, shifted

# Its start, its two sides, and then any baseline and mask, of which either may be None.
Block = tuple[Index, *tuple[Array, ...]]
Counts = NDArray[np.int64]

_MOST_ROWS, _MOST_COLUMNS, _MOST_IN_A_LINE = 64, 128, 2048
# A pair's grade is 0 if it is equal, then one of `LEVELS` within the tolerance, one of `LEVELS`
# outside it, or `NO_NUMBER`. A `Palette` says which errors the levels stand for.
LEVELS = 31
NO_NUMBER = 2 * LEVELS + 1
_GRADES = NO_NUMBER + 1
_EXPONENT_SHIFT, _EXPONENTS = 52, 2048


class Palette(NamedTuple):
    """How errors are graded. The levels end at the tensor's largest error."""

    marks_tolerance: bool = True
    """If not, every finite error is graded as if it were within the tolerance."""
    shift: int = 51
    """A level is the bits of a float64 above these; 51 gives two to an octave."""

    def level(self, error: float) -> int:
        return int(struct.unpack("Q", struct.pack("d", error))[0]) >> self.shift

    def bounds(self, report: DiffReport) -> list[float]:
        """Return the errors between which the levels lie. The lowest takes all that is smaller."""
        top, infinite = self.level(report.max_abs), self.level(math.inf)
        levels = (min(max(top - LEVELS + 1 + n, 0), infinite) for n in range(1, LEVELS + 1))
        return [0.0, *(struct.unpack("d", struct.pack("Q", n << self.shift))[0] for n in levels)]


class MapAxis(NamedTuple):
    """The axes that run along one side of a map, in C order, cut into cells of `2**shift`."""

    axes: tuple[int, ...]
    shift: int
    cells: int

    @classmethod
    def of(cls, shape: Index, axes: Iterable[int], most: int) -> "MapAxis":
        # Cells of a power of two line up with a kernel's tiles, and need no division.
        axes = tuple(axes)
        last = max(math.prod(shape[axis] for axis in axes) - 1, 0)
        shift = (last // most).bit_length()
        return cls(axes, shift, (last >> shift) + 1)

    def steps(self, shape: Index) -> list[int]:
        """Return how far a step on each axis of the tensor goes along this side."""
        return [
            math.prod(shape[later] for later in self.axes if later > axis) * (axis in self.axes)
            for axis in range(len(shape))
        ]


class Map(NamedTuple):
    """For each cell, in C order: its highest grade, and how many of its pairs fail."""

    down: MapAxis
    across: MapAxis
    grades: Counts
    failures: Counts


class Picture(NamedTuple):
    """The first map is of the whole tensor. Over two axes, a map of each axis alone follows."""

    maps: list[Map]
    sizes: Counts
    """Finite errors but 0, by float64's exponent field: those that pass, and those that fail."""
    no_number: int
    """Pairs that fail for a NaN, an infinity or a null."""
    largest: float
    palette: Palette

    def merged(self, other: "Picture") -> "Picture":
        maps = [
            a._replace(grades=np.maximum(a.grades, b.grades), failures=a.failures + b.failures)
            for a, b in zip(self.maps, other.maps, strict=True)
        ]
        counts = self.sizes + other.sizes, self.no_number + other.no_number
        return Picture(maps, *counts, max(self.largest, other.largest), self.palette)

    @property
    def levels_used(self) -> int:
        """How many the cells span, but for the lowest twentieth; all, if half have no error."""
        grades = self.maps[0].grades
        levels = (grades[(grades > 0) & (grades < NO_NUMBER)] - 1) % LEVELS
        is_sparse = len(levels) <= max(len(grades) // 2, 1)
        return LEVELS if is_sparse else LEVELS - int(np.sort(levels)[len(levels) // 20])

    def agrees_with(self, report: DiffReport) -> bool:
        """Whether the tensors still give the counts and the largest error that they gave."""
        passing, failing = self.sizes.sum(axis=1).tolist()
        failing += self.no_number
        fills = report._baseline.fills if report._baseline else 0
        has_counts = (failing, passing + failing + fills) == (report.mismatches, report.unequal)
        return has_counts and math.isclose(self.largest, report.max_abs, rel_tol=1e-12)


def picture_of(report: DiffReport, blocks: Iterable[Block], palette: Palette) -> Picture:
    """Return the picture of the two tensors that gave a report, from blocks that cover them."""
    pictures = (_of_pair(report, palette, start, *sides) for start, *sides in blocks)
    return functools.reduce(Picture.merged, pictures)


def sharp_picture_of(
    report: DiffReport, blocks: Callable[[], Iterable[Block]], marks_tolerance: bool
) -> Picture:
    """Fit the levels to the cells. Rounding to a grid gives all of them nearly one worst error."""

    def drawn(shift: int) -> Picture:
        return picture_of(report, blocks(), Palette(marks_tolerance, shift))

    picture = drawn(Palette().shift)
    # The largest of n evenly spread errors is within 3/n of their bound, 19 times in 20.
    down, across, *_ = picture.maps[0]
    guess = _EXPONENT_SHIFT - 2 - down.shift - across.shift
    is_flat = picture.levels_used <= 2 and guess < picture.palette.shift - 4
    if is_flat and (close := drawn(guess)).levels_used < LEVELS:
        picture = close
    finer = (LEVELS // picture.levels_used).bit_length() - 1
    return drawn(picture.palette.shift - finer) if finer > 1 else picture


def _folds(shape: Index) -> list[tuple[MapAxis, MapAxis]]:
    """Lay the axes out as the matrix that is nearest to a square."""
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    nothing = MapAxis.of(shape, (), 1)
    if len(axes) < 2:
        return [(nothing, MapAxis.of(shape, axes, _MOST_IN_A_LINE))]
    cut = min(
        range(1, len(axes)), key=lambda n: math.prod(shape[: axes[n]]) + math.prod(shape[axes[n] :])
    )
    whole = MapAxis.of(shape, axes[:cut], _MOST_ROWS), MapAxis.of(shape, axes[cut:], _MOST_COLUMNS)
    # Folding can put one wrong channel into every cell.
    alone = [(nothing, MapAxis.of(shape, [axis], _MOST_COLUMNS)) for axis in axes if axes[2:]]
    return [whole, *alone]


def _of_pair(
    report: DiffReport,
    palette: Palette,
    offset: Index,
    actual: Array,
    expected: Array,
    baseline: Array = None,
    where: Array = None,
) -> Picture:
    """Cut a block into what one kernel can take."""
    if any(frames.is_frame(each) and not frames.is_one_array(each) for each in (actual, expected)):
        raise DTypeError("each column of a frame has its own tolerance; give both sides as frames")
    pair = tensor(actual, "actual"), tensor(expected, "expected")
    shape = common_shape(*pair)
    extras = extras_of(pair[1], baseline, where)
    offset = (*offset, *[0] * len(shape))[: len(shape)]
    ends = map(operator.add, offset, shape)
    if len(shape) != len(report.shape) or any(map(operator.gt, ends, report.shape)):
        raise ShapeError(f"a block of shape {shape} at {offset} is not within {report.shape}")
    of_part = functools.partial(_of_part, report, palette, offset)
    return blockwise.fold(of_part, Picture.merged, *pair, **extras) or _of_block(
        report, palette, offset, *pair, **extras
    )


def _of_part(
    report: DiffReport, palette: Palette, offset: Index, at: Index, *pair: Array, **extras: Array
) -> Picture:
    return _of_pair(report, palette, shifted(at, offset), *pair, **extras)


def _of_block(
    report: DiffReport,
    palette: Palette,
    offset: Index,
    actual: Array,
    expected: Array,
    **extras: Array,
) -> Picture:
    compared = report.equal_nan, actual, expected, report.rtol, report.atol
    grading = palette.shift, palette.level(report.max_abs), LEVELS * palette.marks_tolerance
    maps = []
    for down, across in _folds(report.shape):
        grid: list[int] = []
        for side in (down, across):
            steps = side.steps(report.shape)
            start = sum(at * step for at, step in zip(offset, steps, strict=True))
            grid += [side.shift, start, *steps]
        cells, sizes, largest = _counts(
            *compared, *grading, down.cells, across.cells, *grid, **extras
        )
        by_grade = to_host(cells).reshape(-1, _GRADES)
        grades = ((by_grade > 0) * np.arange(_GRADES)).max(axis=1)
        maps.append(Map(down, across, grades, by_grade[:, LEVELS + 1 :].sum(axis=1)))
    (error,) = struct.unpack("d", struct.pack("Q", read(largest)))
    no_number = int(by_grade[:, NO_NUMBER].sum())
    return Picture(maps, to_host(sizes).reshape(2, -1), no_number, error, palette)


@PairKernel
def _counts(own: ColumnPair, rtol: Node, atol: Node, *numbers: Node) -> list[Node]:
    """Return the count of each grade in each cell, that of each exponent, and the largest error.

    Every map of a tensor has the same kernel, as its grid is made of run-time numbers.
    """
    like = own.actual
    terms = differences.terms_of(*own[:2], rtol, atol, own.equal_nan, own.compared)
    fails, bits = terms.mismatches, terms.absolute
    has_size = terms.unequal & ~terms.non_finite_mismatches
    has_none = terms.non_finite_mismatches | (own.null_mismatch | own.nat_mismatch)
    if not any(dtypes.is_inexact(each.dtype) for each in own[:2]):
        huge = (terms.huge - 1).cast("float64") + 2.0**64
        bits = select(terms.huge > 0, huge, bits.cast("float64")).bitcast("uint64")

    shift, top, outside, rows, width, *sides = (convert(each, "int64") for each in numbers)
    level = bits.apply(Op.SHIFT_RIGHT, shift.cast("uint64")).cast("int64") - top
    grade = (level + LEVELS).maximum(1).minimum(LEVELS).cast("int32")
    grade += fails.cast("int32") * outside.cast("int32")
    row, column = _cell(like, *sides[: len(sides) // 2]), _cell(like, *sides[len(sides) // 2 :])
    graded = (row * width + column).cast("int32") * _GRADES + select(has_none, NO_NUMBER, grade)
    exponent = bits.apply(Op.SHIFT_RIGHT, _EXPONENT_SHIFT).cast("int32")
    exponent += fails.cast("int32") * _EXPONENTS

    def bins(index: Node, where: Node, length: Node) -> Node:
        return reduction("_bins", spread(select(where, index, -1), like), "int64", length=length)

    return [
        bins(graded, has_size | has_none, rows * width * _GRADES),
        bins(exponent, has_size, size(2 * _EXPONENTS)),
        reduce("_max", spread(bits, like)),
    ]


def _cell(like: Node, shift: Node, start: Node, *steps: Node) -> Node:
    along = sum((position(like, [axis]) * step for axis, step in enumerate(steps)), start)
    return along.apply(Op.SHIFT_RIGHT, shift)
