"""Whether a contender's result is NumPy's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

_CHUNK = 2**20


@dataclass(frozen=True)
class DiffFacts:
    """What a report on two flat arrays of finite, non-zero values must say."""

    size: int
    mismatches: int
    max_abs: float
    max_rel: float
    rel_l2: float

    @classmethod
    def of(cls, actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float) -> DiffFacts:
        """Work the facts out in float64, in chunks so that large rows fit in memory."""
        mismatches, max_abs, max_rel, noise, signal = 0, 0.0, 0.0, 0.0, 0.0
        for start in range(0, actual.size, _CHUNK):
            a, b = (x[start : start + _CHUNK].astype(np.float64) for x in (actual, expected))
            error, magnitude = np.abs(a - b), np.abs(b)
            mismatches += int(np.count_nonzero(error > atol + rtol * magnitude))
            max_abs = max(max_abs, float(error.max()))
            max_rel = max(max_rel, float((error / magnitude).max()))
            noise, signal = noise + np.sum(error**2), signal + np.sum(magnitude**2)
        return cls(actual.size, mismatches, max_abs, max_rel, math.sqrt(noise / signal))

    def agree_with(self, report: Any) -> bool:
        """Say whether a report gives these facts."""
        return (
            (report.size, report.mismatches) == (self.size, self.mismatches)
            and math.isclose(report.max_abs, self.max_abs, rel_tol=1e-6)
            and math.isclose(report.max_rel, self.max_rel, rel_tol=1e-6)
            and math.isclose(report.rel_l2, self.rel_l2, rel_tol=1e-9)
        )


def matches(result: Any, expected: Any, *, ours: bool) -> bool:
    """Compare exactly. A peer may differ in dtype, and gives only a verdict for a diff."""
    if isinstance(expected, DiffFacts):
        ok = expected.mismatches == 0
        return bool(result.ok) == ok and expected.agree_with(result) if ours else result is ok
    # NumPy cannot take such a tensor.
    is_bfloat16 = str(getattr(result, "dtype", "")) == "torch.bfloat16"
    result = np.asarray(result.float() if is_bfloat16 else result)
    if ours and result.dtype != np.asarray(expected).dtype:
        return False
    return bool(np.array_equal(result, expected))
