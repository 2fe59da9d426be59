"""What is wrong with a case that fails, and where. All of it is read from the rule's own mask."""

import math
from typing import NamedTuple

from akg_compare.api.extension import Node, Rule, read, read_all, reduce, select
from akg_compare.ir.comparing import isfinite, isinf, isnan
from akg_compare.testing.rules import Closeness
from akg_compare.testing.verdict import OPERANDS, Case
from akg_compare.verify.tensors.differences import distance
from akg_compare.verify.tensors.locating import true_indices
from akg_compare.verify.tensors.measure import diff
from akg_compare.verify.tensors.operands import unravel
from akg_compare.verify.tensors.report import Index

_PAIRS_SHOWN = 5
_HIGHEST_KEY = 2**63 - 1


def _survey(rule: Closeness, *operands: Node) -> list[Node]:
    fails, (actual, expected) = rule.apply(*operands).fails, operands[:2]
    gap, size = distance(actual, expected)
    is_finite = isfinite(actual) & isfinite(expected)
    # Floats that are not negative are in the order of their bits, and a key of 0 is no pair.
    keys = (
        select(fails, select(is_finite, abs(each).bitcast("uint64") + 1, _HIGHEST_KEY), 0)
        for each in (gap, gap / size)
    )
    one, other = isinf(actual), isinf(expected)
    odd = isnan(actual) ^ isnan(expected), one ^ other, one & other
    counts = (reduce("count", each) for each in (fails, *(fails & each for each in odd)))
    return [fails, *counts, *(reduce("_argmax", each) for each in keys)]


_run = Rule(OPERANDS, _survey).call


class Pair(NamedTuple):
    """Two elements, as Python numbers."""

    at: Index
    actual: complex
    expected: complex

    @property
    def absolute(self) -> float:
        gap = self.actual - self.expected
        return abs(gap) if isinstance(gap, int) else _length(gap)

    @property
    def relative(self) -> float:
        return self.absolute / size if (size := _length(self.expected)) else math.inf

    def __str__(self) -> str:
        return f"{list(self.at)}: {self.actual} (ACTUAL), {self.expected} (DESIRED)"


class Failure:
    """The failing pairs of a case that has some."""

    def __init__(self, case: Case) -> None:
        mask, *figures = _run(case.rule, None, *case[1:])
        # `non_finite` counts a NaN on one side, an infinity on one side, and two infinities.
        self.mismatches, *self.non_finite, by_absolute, by_relative = read_all(figures)
        pair, shape = (case.actual, case.expected), tuple(mask.shape)

        def pair_at(at: Index) -> Pair:
            return Pair(at, *(read(each, at if len(each.shape) else ()) for each in pair))

        # A NaN or an infinity is worse than any distance.
        self.by_absolute = pair_at(unravel(by_absolute[1], shape))
        self.by_relative = pair_at(unravel(by_relative[1], shape))
        first, self.ranges, _ = true_indices(mask, shape, self.mismatches)
        self.size, self.first = math.prod(shape), [*map(pair_at, first[:_PAIRS_SHOWN])]
        # A single number stands for every element, and has no SNR.
        is_whole = bool(shape) and all(len(each.shape) for each in pair)
        # With this tolerance it looks for no failures of its own.
        self.snr_db = diff(*pair, 0, math.inf).snr_db if is_whole else None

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


def _length(number: complex) -> float:
    """Python's `abs` raises where this overflows."""
    return math.hypot(number.real, number.imag)
