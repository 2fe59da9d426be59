"""The jobs as Numba loops on all cores. A selection counts its blocks, and then copies them."""

from __future__ import annotations

import numpy as np
from numba import njit, prange
from numpy import float32, int32, ndarray

parallel = njit(parallel=True, cache=True)
_BLOCK, _LANES = 1 << 14, 256


@parallel
def _starts(x: ndarray, bound: float32) -> ndarray:
    counts = np.zeros(-(-x.size // _BLOCK) + 1, np.int64)
    for block in prange(counts.size - 1):
        part, count = x[block * _BLOCK : (block + 1) * _BLOCK], int32(0)
        for i in range(part.size):
            count = int32(count + (part[i] < bound))
        counts[block + 1] = count
    return np.cumsum(counts)


@parallel
def _copy(x: ndarray, bound: float32, starts: ndarray, out: ndarray, positions: bool) -> ndarray:
    for block in prange(starts.size - 1):
        i, at, end = block * _BLOCK, starts[block], starts[block + 1]
        # With no branch on the data, which would be mispredicted.
        while at < end:
            out[at] = i if positions else x[i]
            at += x[i] < bound
            i += 1
    return out


def select(x: ndarray, bound: float32) -> ndarray:
    starts = _starts(x, bound)
    return _copy(x, bound, starts, np.empty(starts[-1], x.dtype), False)


def positions(x: ndarray, bound: float32) -> ndarray:
    starts = _starts(x, bound)
    return _copy(x, bound, starts, np.empty(starts[-1], np.int64), True)


@njit(inline="always")
def _is_near(points: ndarray, i: int, radius: float32) -> bool:
    x, y, z = points[i, 0], points[i, 1], points[i, 2]
    return float32(np.float64(x * x) + y * y + z * z) < radius * radius


@parallel
def _near_starts(points: ndarray, radius: float32) -> ndarray:
    counts = np.zeros(-(-len(points) // _BLOCK) + 1, np.int64)
    for block in prange(counts.size - 1):
        part, count = points[block * _BLOCK : (block + 1) * _BLOCK], 0
        for i in range(len(part)):
            count += _is_near(part, i, radius)
        counts[block + 1] = count
    return np.cumsum(counts)


@parallel
def _copy_near(points: ndarray, radius: float32, starts: ndarray, out: ndarray) -> ndarray:
    for block in prange(starts.size - 1):
        i, at, end = block * _BLOCK, starts[block], starts[block + 1]
        while at < end:
            out[at, 0], out[at, 1], out[at, 2] = points[i, 0], points[i, 1], points[i, 2]
            at += _is_near(points, i, radius)
            i += 1
    return out


def crop(points: ndarray, radius: float32) -> ndarray:
    starts = _near_starts(points, radius)
    return _copy_near(points, radius, starts, np.empty((starts[-1], 3), points.dtype))


@njit(parallel=True, cache=True, fastmath={"reassoc"})
def revenue(day, discount, quantity, price, start, stop, low, high, most):  # type: ignore[no-untyped-def]
    total = 0.0
    for i in prange(day.size):
        kept = (day[i] >= start) & (day[i] < stop) & (discount[i] >= low) & (discount[i] <= high)
        product = price[i] * discount[i]
        total += product if kept & (quantity[i] < most) else float32(0)
    return total


@parallel
def highest(x: ndarray, bound: float32) -> float32:
    # A row of running maxima vectorises, where a single one does not.
    best = np.full((-(-x.size // _BLOCK), _LANES), -np.inf, np.float32)
    for block in prange(len(best)):
        own = best[block]
        for first in range(block * _BLOCK, min((block + 1) * _BLOCK, x.size), _LANES):
            part = x[first : first + _LANES]
            for i in range(part.size):
                own[i] = part[i] if (part[i] < bound) & (part[i] > own[i]) else own[i]
    return best.max()


@parallel
def correct(logits: ndarray, labels: ndarray) -> int:
    count = 0
    for row in prange(len(logits)):
        count += np.argmax(logits[row]) == labels[row]
    return count


@parallel
def _search(edges: ndarray, x: ndarray, out: ndarray) -> ndarray:
    # Each step goes over a block of elements, so that it vectorises and has no branch.
    for block in prange(-(-x.size // _LANES)):
        part, found = x[block * _LANES :][:_LANES], np.zeros(_LANES, np.uint32)
        left = edges.size if edges.size > 32 else 0
        for edge in edges[: edges.size - left]:
            for i in range(part.size):
                found[i] += edge < part[i]
        while left:
            half = np.uint32(max(left // 2, 1))
            for i in range(part.size):
                found[i] += half * (edges[np.uint32(found[i] + half - 1)] < part[i])
            left -= half
        own = out[block * _LANES :]
        for i in range(part.size):
            own[i] = found[i]
    return out


def search(edges: ndarray, x: ndarray) -> ndarray:
    return _search(edges, x, np.empty(x.size, np.int64))


@parallel
def confusion(truth: ndarray, guess: ndarray) -> ndarray:
    counts, step = np.zeros((16, 21 * 21), np.int64), -(-truth.size // 16)
    for part in prange(len(counts)):
        own, a, b = counts[part], truth[part * step :][:step], guess[part * step :][:step]
        for i in range(a.size):
            own[np.uint32(a[i] * 21 + b[i])] += 1
    return counts.sum(axis=0)
