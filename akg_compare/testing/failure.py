"""What is wrong with a case that fails, and where. All of it is read from the rule's own mask."""

import math
from typing import Any, NamedTuple

from akg_compare import dtypes
from akg_compare.frontend.dispatch.function import Results
from akg_compare.interop.session import read, read_all
from akg_compare.ir.arithmetic import absolute, combine
from akg_compare.ir.comparing import isfinite, isinf, isnan
from akg_compare.ir.conversions import convert
from akg_compare.ir.integer_gap import IntegerGap
from akg_compare.ir.nodes import Node, select
from akg_compare.ir.ops import Op
from akg_compare.ir.reductions import reduce
from akg_compare.testing.verdict import Case, OfCase
from akg_compare.verify.tensors.locating import locate_in
from akg_compare.verify.tensors.measure import diff
from akg_compare.verify.tensors.operands import unravel
from akg_compare.verify.tensors.report import Index

_PAIRS_SHOWN = 5
_HIGHEST_KEY = 2**63 - 1


class _Survey(OfCase):
    """Its one option is a rule."""

    def trace(self, options: Any, operands: list[Node], shapes: Any) -> Results:
        fails, (actual, expected) = options.apply(*operands).fails, operands[:2]
        exact = dtypes.promote(actual.dtype, expected.dtype, "float64")
        if dtypes.is_inexact(actual.dtype) or dtypes.is_inexact(expected.dtype):
            gap = absolute(combine(Op.SUBTRACT, convert(actual, exact), convert(expected, exact)))
        else:
            low, carry = IntegerGap.between(actual, expected)
            gap = select(carry, low.cast("float64") + 2.0**64, low.cast("float64"))
        is_finite = isfinite(actual) & isfinite(expected)
        # Floats that are not negative are in the order of their bits, and a key of 0 is no pair.
        keys = (
            select(fails, select(is_finite, abs(each).bitcast("uint64") + 1, _HIGHEST_KEY), 0)
            for each in (gap, gap / absolute(convert(expected, exact)))
        )
        odd = (
            isnan(actual) ^ isnan(expected),
            isinf(actual) ^ isinf(expected),
            isinf(actual) & isinf(expected),
        )
        counts = (reduce("count", each) for each in (fails, *(fails & each for each in odd)))
        return Results([fails, *counts, *(reduce("_argmax", each) for each in keys)], True)


_survey = _Survey().call


class Pair(NamedTuple):
    """Two elements, as Python numbers."""

    at: Index
    actual: Any
    expected: Any

    @property
    def absolute(self) -> float:
        gap = self.actual - self.expected
        return abs(gap) if isinstance(gap, int) else _length(gap)

    @property
    def relative(self) -> float:
        return self.absolute / size if (size := _length(self.expected)) else math.inf

    def __str__(self) -> str:
        return f"{list(self.at)}: {self.actual} (ACTUAL), {self.expected} (DESIRED)"


class Failure(NamedTuple):
    """The failing pairs of a case."""

    size: int
    mismatches: int
    # Pairs with a NaN on one side, an infinity on one side, and two infinities.
    lone_nans: int
    lone_infinities: int
    unlike_infinities: int
    # A NaN or an infinity is worse than any distance.
    by_absolute: Pair
    by_relative: Pair
    first: list[Pair]
    ranges: tuple[tuple[int, int], ...]
    # None where one side is a single number, which stands for every element.
    snr_db: float | None

    def whereabouts(self) -> list[str]:
        """Return the lines that say where the tensors differ, and how much that matters."""
        if not self.ranges:
            return []
        lines = [f"Worst pair: {self.by_absolute}"] if self.mismatches > 1 else []
        if self.mismatches > len(self.first):
            lines.append(f"First {len(self.first)} mismatches are at indices:")
        else:
            lines.append(f"Mismatch at {'indices' if self.mismatches > 1 else 'index'}:")
        lines += (f" {each}" for each in self.first)
        box = ", ".join(f"{low}:{high + 1}" for low, high in self.ranges)
        lines.append(f"Every mismatch is within [{box}]")
        return lines if self.snr_db is None else [*lines, f"SNR: {self.snr_db:.1f} dB"]


def examine(case: Case) -> Failure:
    """Find the failing pairs of a case that has some."""
    rule, *operands = case
    mask, *figures = _survey(rule, None, *operands)
    mismatches, nans, lone, unlike, *records = read_all(figures)
    pair, shape = (case.actual, case.expected), tuple(mask.shape)

    def pair_at(at: Index) -> Pair:
        return Pair(at, *(read(each, at if len(each.shape) else ()) for each in pair))

    by_absolute, by_relative = (pair_at(unravel(flat, shape)) for _, flat, _ in records)
    first, ranges = locate_in(mask)
    is_whole = bool(shape) and all(len(each.shape) for each in pair)
    return Failure(
        size=math.prod(shape),
        mismatches=mismatches,
        lone_nans=nans,
        lone_infinities=lone,
        unlike_infinities=unlike,
        by_absolute=by_absolute,
        by_relative=by_relative,
        first=[*map(pair_at, first[:_PAIRS_SHOWN])],
        ranges=ranges or (),
        # With this tolerance it looks for no failures of its own.
        snr_db=diff(*pair, 0, math.inf).snr_db if is_whole else None,
    )


def _length(number: complex) -> float:
    """Python's `abs` raises where this overflows."""
    return math.hypot(number.real, number.imag)
