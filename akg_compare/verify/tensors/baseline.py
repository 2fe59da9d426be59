"""The error of a run that is known to be right, and the limits that it sets for another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

# How many times the baseline's RMSE, and its largest error, a tensor may have.
RMSE_TIMES, MAX_TIMES = 2, 4


class Baseline(NamedTuple):
    """The norm and the largest of its errors, over the pairs that the report's means are of.

    `peak` is the largest magnitude in `expected` there, but for fill values. `gaps` counts its
    NaNs, infinities and nulls there. They add no error, so they can only tighten the limits.
    `fills` counts the fill values that it and `actual` both round, which are in neither's error.
    """

    norm: float
    largest: float
    peak: float
    gaps: int
    fills: int

    @classmethod
    def merged(cls, blocks: Sequence[Baseline]) -> Baseline:
        norms, largest, peaks, gaps, fills = zip(*blocks, strict=True)
        return cls(math.hypot(*sorted(norms)), max(largest), max(peaks), sum(gaps), sum(fills))

    def is_too_far(self, expected_norm: float) -> bool:
        """Say whether its error is half of the values or more, so that zeros could pass."""
        return not (2 * self.norm < expected_norm and 2 * self.largest < self.peak)


def ratio(error: float, baseline: float) -> float:
    return error / baseline if baseline else math.inf if error else 0.0
