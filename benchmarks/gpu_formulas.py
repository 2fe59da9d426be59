"""The GPU's own expressions, for torch, CuPy or NumPy (`xp` is the module)."""

from __future__ import annotations

import math
from typing import Any

from benchmarks import formulas

# What `ac.diff` and `ac.assert_close` take by default for float32.
RTOL, ATOL = 1.3e-6, 1e-5


def local_maxima(xp: Any, heat: Any, threshold: float) -> Any:
    centre = heat[1:-1, 1:-1]
    is_peak = (centre > threshold) & (centre > heat[:-2, 1:-1]) & (centre > heat[2:, 1:-1])
    peaks = xp.zeros_like(heat, dtype=bool)
    peaks[1:-1, 1:-1] = is_peak & (centre > heat[1:-1, :-2]) & (centre > heat[1:-1, 2:])
    return peaks


def attention(xp: Any, documents: Any, positions: Any, window: int) -> Any:
    """A causal sliding window within each of a sequence's packed documents."""
    query, key = positions[:, None], positions[None, :]
    same = documents[:, :, None] == documents[:, None, :]
    return same & (query >= key) & (query - key < window)


def overlapping(xp: Any, boxes: Any, others: Any, threshold: float) -> Any:
    left, top, right, bottom = (boxes[:, None, n] for n in range(4))
    x1, y1, x2, y2 = (others[None, :, n] for n in range(4))
    width = xp.clip(xp.minimum(right, x2) - xp.maximum(left, x1), 0, None)
    height = xp.clip(xp.minimum(bottom, y2) - xp.maximum(top, y1), 0, None)
    shared = width * height
    return shared > threshold * ((right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - shared)


def scatter(xp: Any, indices: Any, values: Any) -> Any:
    result = xp.zeros_like(values)
    result[indices] = values
    return result


def min_p(xp: Any, logits: Any, log_p: float) -> Any:
    return xp.where(logits < xp.amax(logits, axis=-1, keepdims=True) + log_p, -math.inf, logits)


def revenue(xp: Any, day: Any, discount: Any, quantity: Any, price: Any, *bounds: Any) -> Any:
    kept = formulas.query6(xp, day, discount, quantity, *bounds)
    return xp.where(kept, price * discount, 0).sum()


def confusion(xp: Any, truth: Any, guess: Any) -> Any:
    return xp.bincount(xp.asarray(truth, dtype=xp.int32) * 21 + guess)


def figures(xp: Any, actual: Any, expected: Any) -> Any:
    """Four of a diff's figures, as one array so that one read fetches them."""
    error, magnitude = abs(actual - expected), abs(expected)
    mismatches = xp.count_nonzero(error > ATOL + RTOL * magnitude)
    rel_l2 = xp.sqrt((error * error).sum() / (magnitude * magnitude).sum())
    found = mismatches, error.max(), (error / magnitude).max(), rel_l2
    return xp.stack([xp.asarray(each, dtype=xp.float64) for each in found])


def figures_of(report: Any) -> list[float]:
    return [report.mismatches, report.max_abs, report.max_rel, report.rel_l2]
