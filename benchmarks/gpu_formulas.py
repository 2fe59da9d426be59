"""The GPU's own expressions, for torch, CuPy or NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from benchmarks import formulas

# Stands for the array module; see `written_for`.
xp: Any = np
is_torch = False
# What `ac.diff` and `ac.assert_close` take by default for float32.
RTOL, ATOL = 1.3e-6, 1e-5


def written_for(module: Any, formula: Any) -> Callable[..., Any]:
    """Return a copy of a function in which the global `xp` is that module.

    As an argument, a module would make `ac.fuse` trace the function at every call.
    """
    own = {"xp": module, "is_torch": module.__name__ == "torch"}
    return FunctionType(formula.__code__, formula.__globals__ | own)


def local_maxima(heat: Any, threshold: float) -> Any:
    centre = heat[1:-1, 1:-1]
    is_peak = (centre > threshold) & (centre > heat[:-2, 1:-1]) & (centre > heat[2:, 1:-1])
    peaks = xp.zeros_like(heat, dtype=bool)
    peaks[1:-1, 1:-1] = is_peak & (centre > heat[1:-1, :-2]) & (centre > heat[1:-1, 2:])
    return peaks


def attention(documents: Any, positions: Any, window: int) -> Any:
    """A causal sliding window within each of a sequence's packed documents."""
    query, key = positions[:, None], positions[None, :]
    same = documents[:, :, None] == documents[:, None, :]
    return same & (query >= key) & (query - key < window)


def overlapping(boxes: Any, others: Any, threshold: float) -> Any:
    left, top, right, bottom = (boxes[:, None, n] for n in range(4))
    x1, y1, x2, y2 = (others[None, :, n] for n in range(4))
    width = xp.clip(xp.minimum(right, x2) - xp.maximum(left, x1), 0, None)
    height = xp.clip(xp.minimum(bottom, y2) - xp.maximum(top, y1), 0, None)
    shared = width * height
    return shared > threshold * ((right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - shared)


def scatter(indices: Any, values: Any) -> Any:
    result = xp.zeros_like(values)
    result[indices] = values
    return result


def min_p(logits: Any, log_p: float) -> Any:
    return xp.where(logits < xp.amax(logits, axis=-1, keepdims=True) + log_p, -math.inf, logits)


def top_k_mask(logits: Any) -> Any:
    if is_torch:
        least = logits.topk(50).values[:, -1:]
    else:
        least = xp.partition(logits, -50, axis=-1)[:, -50, None]
    return xp.where(logits < least, -math.inf, logits)


def top_k(logits: Any) -> Any:
    return logits.topk(50).values if is_torch else xp.sort(logits)[:, :-51:-1]


def revenue(day: Any, discount: Any, quantity: Any, price: Any, *bounds: Any) -> Any:
    kept = formulas.query6(xp, day, discount, quantity, *bounds)
    return xp.where(kept, price * discount, 0).sum()


def confusion(truth: Any, guess: Any) -> Any:
    return xp.bincount(xp.asarray(truth, dtype=xp.int32) * 21 + guess)


def figures(actual: Any, expected: Any) -> Any:
    """Four of a diff's figures, as one array so that one read fetches them."""
    error, magnitude = abs(actual - expected), abs(expected)
    mismatches = xp.count_nonzero(error > ATOL + RTOL * magnitude)
    rel_l2 = xp.sqrt((error * error).sum() / (magnitude * magnitude).sum())
    found = mismatches, error.max(), (error / magnitude).max(), rel_l2
    return xp.stack([xp.asarray(each, dtype=xp.float64) for each in found])


def figures_of(report: Any) -> list[float]:
    return [report.mismatches, report.max_abs, report.max_rel, report.rel_l2]
