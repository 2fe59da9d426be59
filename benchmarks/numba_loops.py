"""The rows as Numba loops, written so that LLVM can vectorise them."""

from __future__ import annotations

import numpy as np
from numba import njit, prange
from numpy import float32, int32, ndarray

parallel = njit(parallel=True, cache=True)
_TILE = 64
_FIRST_BLOCK = 2**14
_BLOCK = 4096


@parallel
def less_equal(a: ndarray, b: ndarray, out: ndarray) -> ndarray:
    for i in prange(a.size):
        out[i] = a[i] <= b[i]
    return out


@parallel
def equal(a: ndarray, b: ndarray, out: ndarray) -> ndarray:
    x, y = a.view(float32), b.view(float32)
    for block in prange((a.size + _BLOCK - 1) // _BLOCK):
        first = block * _BLOCK
        p, q, part = x[2 * first :], y[2 * first :], out[first : first + _BLOCK]
        # Two plain loops vectorise, where one over real and imaginary parts does not.
        same = np.empty(2 * _BLOCK, np.uint8)
        for i in range(2 * part.size):
            same[i] = p[i] == q[i]
        pairs = same.view(np.uint16)
        for i in range(part.size):
            part[i] = pairs[i] == 0x0101
    return out


@parallel
def add(a: ndarray, b: ndarray, out: ndarray) -> ndarray:
    for i in prange(a.size):
        out[i] = a[i] + b[i]
    return out


@parallel
def with_channels(image: ndarray, bound: ndarray, out: ndarray) -> ndarray:
    height, width, _ = image.shape
    repeated = np.empty(3 * width, bound.dtype)
    for j in range(3 * width):
        repeated[j] = bound[j % 3]
    lines, out_lines = image.reshape(height, 3 * width), out.reshape(height, 3 * width)
    for i in prange(height):
        for j in range(3 * width):
            out_lines[i, j] = lines[i, j] <= repeated[j]
    return out


@parallel
def with_row(a: ndarray, row: ndarray, out: ndarray) -> ndarray:
    for i in prange(a.shape[0]):
        for j in range(a.shape[1]):
            out[i, j] = a[i, j] <= row[j]
    return out


@parallel
def with_column(a: ndarray, column: ndarray, out: ndarray) -> ndarray:
    for i in prange(a.shape[0]):
        value = column[i, 0]
        for j in range(a.shape[1]):
            out[i, j] = a[i, j] > value
    return out


@parallel
def by_channel(a: ndarray, bounds: ndarray, out: ndarray) -> ndarray:
    channels, area = a.shape[1], a.shape[2] * a.shape[3]
    planes, out_planes = a.reshape(-1, area), out.reshape(-1, area)
    for i in prange(planes.shape[0]):
        value = bounds[i % channels, 0, 0]
        for j in range(area):
            out_planes[i, j] = planes[i, j] > value
    return out


@njit(parallel=True, cache=True, error_model="numpy")
def overlaps(
    left: ndarray,
    top: ndarray,
    right: ndarray,
    bottom: ndarray,
    x1: ndarray,
    y1: ndarray,
    x2: ndarray,
    y2: ndarray,
    least: float32,
    out: ndarray,
) -> ndarray:
    a, b, c, d = x1.copy(), y1.copy(), x2.copy(), y2.copy()
    areas, zero = (c - a) * (d - b), float32(0)
    for i in prange(left.shape[0]):
        p, q, r, s = left[i, 0], top[i, 0], right[i, 0], bottom[i, 0]
        area = (r - p) * (s - q)
        for j in range(a.size):
            width = np.maximum(np.minimum(r, c[j]) - np.maximum(p, a[j]), zero)
            height = np.maximum(np.minimum(s, d[j]) - np.maximum(q, b[j]), zero)
            shared = width * height
            out[i, j] = shared / (area + areas[j] - shared) > least
    return out


@parallel
def outer(column: ndarray, row: ndarray, out: ndarray) -> ndarray:
    for i in prange(column.shape[0]):
        value = column[i, 0]
        for j in range(row.size):
            out[i, j] = value <= row[j]
    return out


@parallel
def with_transposed(a: ndarray, b: ndarray, out: ndarray) -> ndarray:
    rows, columns = a.shape
    for band in prange((rows + _TILE - 1) // _TILE):
        top = band * _TILE
        height = min(_TILE, rows - top)
        tile = np.empty((_TILE, _TILE), b.dtype)
        for left in range(0, columns, _TILE):
            width = min(_TILE, columns - left)
            for j in range(width):
                source = b.T[left + j, top:]
                for i in range(height):
                    tile[i, j] = source[i]
            for i in range(height):
                line, out_line = a[top + i, left:], out[top + i, left:]
                for j in range(width):
                    out_line[j] = line[j] <= tile[i, j]
    return out


@njit(inline="always")
def _close(a: float32, b: float32, atol: float32, rtol: float32) -> bool:
    return (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)


@parallel
def isclose(a: ndarray, b: ndarray, atol: float32, rtol: float32, out: ndarray) -> ndarray:
    for i in prange(a.size):
        out[i] = _close(a[i], b[i], atol, rtol)
    return out


# A parallel loop cannot be left, so these two stop between blocks that double in size.
@parallel
def allclose(a: ndarray, b: ndarray, atol: float32, rtol: float32) -> bool:
    start, mismatches = 0, 0
    while start < a.size and not mismatches:
        stop = 2 * start + _FIRST_BLOCK
        x, y = a[start:stop], b[start:stop]
        for i in prange(x.size):
            mismatches += not _close(x[i], y[i], atol, rtol)
        start = stop
    return not mismatches


@parallel
def array_equal(a: ndarray, b: ndarray) -> bool:
    start, mismatches = 0, 0
    while start < a.size and not mismatches:
        stop = 2 * start + _FIRST_BLOCK
        x, y = a[start:stop], b[start:stop]
        for i in prange(x.size):
            mismatches += x[i] != y[i]
        start = stop
    return not mismatches


@parallel
def count_in_range(x: ndarray, low: float32, high: float32) -> int:
    count = 0
    for i in prange(x.size):
        count += (x[i] >= low) & (x[i] < high)
    return count


@parallel
def pixels_in_range(image: ndarray, low: ndarray, high: ndarray, out: ndarray) -> ndarray:
    values, pixels = image.reshape(-1), out.reshape(-1)
    low0, low1, low2, high0, high1, high2 = low[0], low[1], low[2], high[0], high[1], high[2]
    for block in prange(image.shape[0]):
        width = image.shape[1]
        line, out_line = values[3 * width * block :], pixels[width * block :]
        for j in range(width):
            r, g, b = line[3 * j], line[3 * j + 1], line[3 * j + 2]
            above = (r >= low0) & (g >= low1) & (b >= low2)
            out_line[j] = above & (r <= high0) & (g <= high1) & (b <= high2)
    return out


@parallel
def query6(
    day: ndarray,
    discount: ndarray,
    quantity: ndarray,
    start: int32,
    stop: int32,
    low: float32,
    high: float32,
    most: float32,
    out: ndarray,
) -> ndarray:
    for i in prange(day.size):
        in_year = (day[i] >= start) & (day[i] < stop)
        out[i] = in_year & (discount[i] >= low) & (discount[i] <= high) & (quantity[i] < most)
    return out


@parallel
def query6_bits(
    day: ndarray,
    discount: ndarray,
    quantity: ndarray,
    start: int32,
    stop: int32,
    low: float32,
    high: float32,
    most: float32,
    out: ndarray,
) -> ndarray:
    for block in prange((day.size + _BLOCK - 1) // _BLOCK):
        first = block * _BLOCK
        d, r, q = day[first : first + _BLOCK], discount[first:], quantity[first:]
        mask = np.empty(_BLOCK, np.uint8)
        for i in range(d.size):
            in_year = (d[i] >= start) & (d[i] < stop)
            mask[i] = in_year & (r[i] >= low) & (r[i] <= high) & (q[i] < most)
        words, packed = mask.view(np.uint64), out[first // 8 :]
        for i in range(d.size // 8):
            # The product gathers the low bit of each of eight bytes in its top byte.
            packed[i] = (words[i] * np.uint64(0x0102040810204080)) >> np.uint64(56)
    return out


@parallel
def attention(
    query: ndarray, key: ndarray, length: ndarray, window: int32, out: ndarray
) -> ndarray:
    queries = query.shape[0]
    lines = out.reshape(-1, key.size)
    for line in prange(lines.shape[0]):
        position, stop = query[line % queries, 0], length[line // queries, 0, 0]
        oldest = int32(position - window)
        for j in range(key.size):
            lines[line, j] = (key[j] <= position) & (key[j] > oldest) & (key[j] < stop)
    return out
