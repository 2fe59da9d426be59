"""`diff` on two GPU tensors: one call finds what the report needs, and one wait brings it back."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

from akg_compare import dtypes
from akg_compare.api.extension import is_in_c_order, read
from akg_compare.verify.tensors import fast_paths, kernels, surveys
from akg_compare.verify.tensors.differences import NOT_FINITE, Figures, Sums, Totals, has_ceiling
from akg_compare.verify.tensors.locating import BLOCK, Located
from akg_compare.verify.tensors.operands import Operands, unravel
from akg_compare.verify.tensors.report import Index, Ranges, Values, hull, shifted_ranges
from akg_compare.verify.tensors.surveys import (
    FILLED,
    FINITE,
    GENERAL,
    LISTED,
    NO_FIGURES,
    ROW,
    Corner,
    Coverage,
)

# Up to this many elements, the first call locates mismatches among all of them.
# Beyond, it looks at the two ends, each a block or a 128th of the tensor.
WHOLE = 1 << 20
_COLUMNS = surveys.WORST, surveys.MAX_ABS, surveys.MAX_REL
# The dtype in which kernels get these.
_DECODED = dict.fromkeys(dtypes.FNUZ, "float16")
_COMPLEX = frozenset(dtypes.COMPLEX)
_CODES = {**dict.fromkeys(dtypes.FLOATS, "d"), **dict.fromkeys(dtypes.SIGNED, "q"), "bool": "?7x"}


class Survey:
    """The figures of a pair that has an axis and an element, and where it fails."""

    def __init__(self, pair: Operands, shape: Index) -> None:
        self._pair, self._shape, self._size = pair, shape, math.prod(shape)
        self._types = [*map(_DECODED.get, pair.dtypes, pair.dtypes)]
        is_real = _COMPLEX.isdisjoint(pair.dtypes)
        is_flat = len(shape) == 1 or (is_in_c_order(pair[0]) and is_in_c_order(pair[1]))
        self._is_real, self._takes_values = is_real, is_real and is_flat
        self._corner = corner_of(shape)
        self._values: dict[Index, Values] = {}
        self.figures, self.sums = self._measured()

    def _measured(self) -> Totals:
        """Sampling GPU memory costs a wait, so the cheapest kernel is tried without a sample."""
        pair, size = self._pair, self._size
        is_tried = fast_paths.assumes_finite(size, pair.dtypes) and pair.rtol < math.inf
        if is_tried and (both := fast_paths.retried_for_fill(pair, self._if_finite)):
            return both
        own = self._run(GENERAL, "15Q" + "d" * (7 - self._is_real))
        found: Any = *own[:5], own[5:7], own[7:9], own[9:11], own[11:13], own[13]
        return Figures(*found), Sums(*own[14:])

    def _if_finite(self, has_fill: bool) -> Totals | None:
        ceiling = "8x" * has_ceiling(*self._types)
        own = self._run(FILLED if has_fill else FINITE, ceiling + "8Q" + "d" * (7 - self._is_real))
        return fast_paths.if_finite([own[:2], *own[2:5], own[5:7], *own[7:]], self._size)

    def _run(self, figures: int, codes: str) -> tuple[Any, ...]:
        """Make one call, and return the figures, which `codes` describe as `struct` does."""
        pair = self._pair
        scope = Coverage(figures, pair.equal_nan, self._corner, self._takes_values)
        words = read(kernels.survey.call(scope, None, *pair[:4])[0])
        content = struct.pack(f"{len(words)}Q", *words)
        self._locations = words[struct.calcsize(codes) // 8 :]
        rows = len(words) - ROW * (1 + 2 * self._takes_values)
        # Columns past the last mismatch hold nothing, and neither does the worst's with none.
        count = min(self._locations[4], LISTED)
        columns = [*range(count), *_COLUMNS[not count : 3 if figures else 1]]
        self._indices = {n: unravel(words[rows + n], self._shape) for n in columns}
        if self._takes_values:
            taken = _values_of(*self._types).unpack_from(content, 8 * (rows + ROW))
            for column, index in self._indices.items():
                self._values[index] = taken[column], taken[ROW + column]
        return struct.unpack_from(codes, content)

    def at(self, index: Index) -> Values:
        """Return a pair that the report names, as Python's numbers."""
        if index not in self._values:
            indices = [*self._indices.values()]
            self._values.update(zip(indices, self._pair.at_each(indices), strict=True))
        return self._values[index]

    def locate(self, mismatches: int, largest: Index | None) -> Located:
        """As `locating.locate`. The pair is read again only if its two ends do not suffice."""
        if found := self._located(mismatches, largest):
            return found
        self._corner = None
        self._run(NO_FIGURES, "")
        found = self._located(mismatches, largest)
        assert found
        return found

    def _located(self, mismatches: int, largest: Index | None) -> Located | None:
        shape, (severe, _, gap, _, count, *ends) = self._shape, self._locations
        first = [self._indices[column] for column in range(min(count, LISTED))]
        ranges, key = _ranges(ends, len(shape)), (severe, gap)
        worst = self._indices.get(surveys.WORST if any(key) else 0, ())
        if count == mismatches or not self._corner:
            return Located(first, ranges, key, worst)
        if largest is not None and self._surely_fails(largest):
            key, worst = (self.figures.huge[0], self.figures.absolute[0]), largest
            if mismatches == 1:
                return Located([worst], tuple(zip(worst, worst, strict=True)), key, worst)
        elif severe != NOT_FINITE:
            return None
        last_count, *last_ends = ends[2 * len(shape) :]
        if count < LISTED or not last_count:
            return None
        axis, length = self._corner
        start = (*(size - 1 for size in shape[:axis]), shape[axis] - length)
        ranges = hull([ranges, shifted_ranges(_ranges(last_ends, len(shape)), start)])
        # On the outermost axis that moves, all else lies between the two ends.
        inner = [(own, size) for own, size in zip(ranges, shape, strict=True) if size > 1][1:]
        is_known = all(own == (0, size - 1) for own, size in inner)
        return Located(first, ranges, key, worst) if is_known else None

    def _surely_fails(self, index: Index) -> bool:
        """Python rounds differently from a kernel, so a pair near the tolerance is not sure."""
        (actual, expected), pair = self.at(index), self._pair
        gap, size = (math.hypot(n.real, n.imag) for n in (actual - expected, expected))
        return gap > (pair.atol + pair.rtol * size) * (1 + 1e-9) + 1e-300


def _ranges(ends: Sequence[int], rank: int) -> Ranges:
    return tuple(zip(ends[: 2 * rank : 2], ends[1 : 2 * rank : 2], strict=True))


def corner_of(shape: Index) -> Corner | None:
    """Its length is a power of two, so that few shapes need a trace of their own."""
    if (size := math.prod(shape)) <= WHOLE:
        return None
    elements = max(BLOCK, size >> 7)
    axis = next(n for n in range(len(shape)) if math.prod(shape[n + 1 :]) <= elements)
    length = min(elements // math.prod(shape[axis + 1 :]), shape[axis])
    return axis, 1 << length.bit_length() - 1


@functools.cache
def _values_of(*types: str) -> struct.Struct:
    return struct.Struct("".join(_CODES.get(each, "Q") * ROW for each in types))
