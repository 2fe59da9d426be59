"""The idioms as Numba loops on all cores, with no branch on the data.

NumPy allocates the results, since it asks for huge pages and Numba does not.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit, prange
from numpy import float32, int16, int32, ndarray, uint8, uint16

# NumPy's error model, since a check for division by zero stops a loop from vectorising.
parallel = njit(parallel=True, cache=True, error_model="numpy")
inline = njit(inline="always", error_model="numpy")
# Without fastmath, a sum of floats vectorises only as a row of running sums.
_BLOCK, _LANES = 1 << 14, 256


@inline
def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


@inline
def _part(x: ndarray, block: int) -> ndarray:
    return x[block * _BLOCK : (block + 1) * _BLOCK]


@parallel
def _skin_mask(channels: ndarray, out: ndarray) -> None:
    for block in prange(_blocks(out.size)):
        part, own = channels[3 * block * _BLOCK :], _part(out, block)
        for i in range(own.size):
            r, g, b = part[3 * i], part[3 * i + 1], part[3 * i + 2]
            # Where red is the largest and 15 above green, the spread is above 15 too.
            own[i] = (r > 95) & (g > 40) & (b > 20) & (r > b) & (r > g) & (uint8(r - g) > 15)


def skin_mask(image: ndarray) -> ndarray:
    out = np.empty(image.shape[:2], bool)
    _skin_mask(image.ravel(), out.ravel())
    return out


@parallel
def _local_maxima(heat: ndarray, threshold: float32, out: ndarray) -> None:
    for y in prange(len(heat) - 2):
        above, row, below, own = heat[y], heat[y + 1], heat[y + 2], out[y + 1]
        for x in range(row.size - 2):
            centre = row[x + 1]
            across = (centre > row[x]) & (centre > row[x + 2])
            down = (centre > above[x + 1]) & (centre > below[x + 1])
            own[x + 1] = across & down & (centre > threshold)
        own[0] = own[-1] = False


def local_maxima(heat: ndarray, threshold: float32) -> ndarray:
    out = np.empty(heat.shape, bool)
    out[0] = out[-1] = False
    _local_maxima(heat, threshold, out)
    return out


@parallel
def _clear_ndvi(red: ndarray, nir: ndarray, qa: ndarray, out: ndarray) -> int:
    total = 0
    for y in prange(len(out)):
        count = int32(0)
        for x in range(out.shape[1]):
            clear = (uint16(qa[y, x] & 0b11001) == 0) & (qa[y, x] < uint16(3 << 14))
            r, n = float32(red[y, x]), float32(nir[y, x])
            ndvi = (n - r) / (n + r + float32(1e-6))
            out[y, x] = ndvi if clear else float32(np.nan)
            count = int32(count + clear)
        total += count
    return total


def clear_ndvi(red: ndarray, nir: ndarray, qa: ndarray) -> tuple[ndarray, float]:
    out = np.empty(red.shape, float32)
    return out, _clear_ndvi(red, nir, qa, out) / out.size


@parallel
def _land_cover(green: ndarray, red: ndarray, nir: ndarray, swir: ndarray, out: ndarray) -> None:
    for i in prange(out.size):
        g, r, n, s = green[i], red[i], nir[i], swir[i]
        ndvi = (n - r) / (n + r)
        kind = uint8(ndvi > float32(0.2))
        kind = uint8(2) if ndvi > float32(0.5) else kind
        kind = uint8(3) if (s > n) & (ndvi <= float32(0.2)) else kind
        kind = uint8(4) if (g - n) / (g + n) > float32(0.3) else kind
        out[i] = uint8(5) if ((g - s) / (g + s) > float32(0.4)) & (n > float32(0.11)) else kind


def land_cover(*bands: ndarray) -> ndarray:
    out = np.empty(bands[0].shape, uint8)
    _land_cover(*map(np.ravel, (*bands, out)))
    return out


@parallel
def _mark_points(flat: ndarray, box: Any, radius: float32, keep: ndarray) -> ndarray:
    x_min, x_max, y_min, y_max, z_min, z_max = box
    counts = np.zeros(_blocks(keep.size) + 1, np.int64)
    for block in prange(counts.size - 1):
        part, own, count = flat[4 * block * _BLOCK :], _part(keep, block), int32(0)
        for i in range(own.size):
            x, y, z = part[4 * i], part[4 * i + 1], part[4 * i + 2]
            kept = (x >= x_min) & (x <= x_max) & (y >= y_min) & (y <= y_max)
            kept &= (z >= z_min) & (z <= z_max) & (np.sqrt(x * x + y * y) < radius)
            own[i], count = kept, int32(count + kept)
        counts[block + 1] = count
    return counts


@parallel
def _copy_marked(rows: ndarray, keep: ndarray, starts: ndarray, out: ndarray) -> None:
    for block in prange(starts.size - 1):
        i, at, end = np.uint64(block * _BLOCK), np.uint64(starts[block]), starts[block + 1]
        while np.int64(at) < end:
            out[at] = rows[i]
            at += np.uint64(keep[i])
            i += np.uint64(1)


def crop_cloud(points: ndarray, box: dict[str, float32], radius: float32) -> tuple[ndarray, float]:
    bounds = tuple(box[f"{axis}_{end}"] for axis in "xyz" for end in ("min", "max"))
    keep = np.empty(len(points), bool)
    starts = _mark_points(points.ravel(), bounds, radius, keep).cumsum()
    out = np.empty((starts[-1], 4), float32)
    # A point moves as one element of 16 bytes.
    _copy_marked(points.ravel().view(complex), keep, starts, out.ravel().view(complex))
    return out, len(out) / len(points)


@parallel
def _overlapping(boxes: ndarray, columns: ndarray, threshold: float32, out: ndarray) -> None:
    for i in prange(len(boxes)):
        left, top, right, bottom = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]
        x1, y1, x2, y2, areas = columns[0], columns[1], columns[2], columns[3], columns[4]
        area, own = (right - left) * (bottom - top), out[i]
        for j in range(own.size):
            width = max(min(right, x2[j]) - max(left, x1[j]), float32(0))
            shared = width * max(min(bottom, y2[j]) - max(top, y1[j]), float32(0))
            own[j] = shared / (area + areas[j] - shared) > threshold


def overlapping(boxes: ndarray, others: ndarray, threshold: float32) -> ndarray:
    x1, y1, x2, y2 = others.T
    out = np.empty((len(boxes), len(others)), bool)
    _overlapping(boxes, np.array([x1, y1, x2, y2, (x2 - x1) * (y2 - y1)]), threshold, out)
    return out


@parallel
def _mark_spikes(signal: ndarray, height: float32, jump: float32, marks: ndarray) -> ndarray:
    counts = np.zeros(_blocks(marks.size) + 1, np.int64)
    for block in prange(counts.size - 1):
        part, own, count = signal[block * _BLOCK :], _part(marks, block), int32(0)
        for i in range(own.size):
            x = part[i + 1]
            spike = (x - part[i] > jump) & (part[i + 2] - x < -jump) & (x > height)
            own[i], count = spike, int32(count + spike)
        counts[block + 1] = count
    return counts


@parallel
def _list_spikes(words: ndarray, starts: ndarray, out: ndarray) -> None:
    for block in prange(starts.size - 1):
        word, at, end = block * _BLOCK // 8, starts[block], starts[block + 1]
        while at < end:
            # Spikes are rare, so it pays to skip eight marks at a time.
            marks = words[word]
            if marks != 0:
                for i in range(8):
                    if at < end:
                        out[at] = 8 * word + i + 1
                    at += (marks >> 8 * i) & 1
            word += 1


def find_spikes(signal: ndarray, height: float32, jump: float32) -> ndarray:
    size = max(signal.size - 2, 0)
    words = np.empty(size // 8 + 1, np.int64)
    words[-1] = 0
    starts = _mark_spikes(signal, height, jump, words.view(bool)[:size]).cumsum()
    out = np.empty(starts[-1], np.int64)
    _list_spikes(words, starts, out)
    return out


@parallel
def _moments(readings: ndarray) -> tuple[int, float, float]:
    count, total, squares = 0, 0.0, 0.0
    for block in prange(_blocks(readings.size)):
        sums, square_sums, known = np.zeros(_LANES), np.zeros(_LANES), int32(0)
        for first in range(block * _BLOCK, min((block + 1) * _BLOCK, readings.size), _LANES):
            part = readings[first : first + _LANES]
            for i in range(part.size):
                is_known = part[i] == part[i]
                # In float64, one pass gives the variance of float32 data well enough.
                x = np.float64(part[i] if is_known else float32(0))
                sums[i] += x
                square_sums[i] += x * x
                known = int32(known + is_known)
        count += known
        total += sums.sum()
        squares += square_sums.sum()
    return count, total, squares


@parallel
def _blank(readings: ndarray, mean: float32, std: float32, limit: float32, out: ndarray) -> int:
    total = 0
    for block in prange(_blocks(out.size)):
        part, own, count = _part(readings, block), _part(out, block), int32(0)
        for i in range(part.size):
            outlier = abs((part[i] - mean) / std) > limit
            own[i], count = float32(np.nan) if outlier else part[i], int32(count + outlier)
        total += count
    return total


def drop_outliers(readings: ndarray, limit: float32) -> tuple[ndarray, int]:
    count, total, squares = _moments(readings)
    mean, out = total / count, np.empty_like(readings)
    std = np.sqrt(squares / count - mean**2)
    return out, _blank(readings, float32(mean), float32(std), limit, out)


@parallel
def _sales(columns: Any, start: int32, stop: int32) -> tuple[int, int, float]:
    days, quantities, prices, discounts, returns = columns
    orders, units, revenue = 0, 0, 0.0
    for block in prange(_blocks(days.size)):
        sums, count, sold = np.zeros(_LANES, float32), int32(0), int32(0)
        for first in range(block * _BLOCK, min((block + 1) * _BLOCK, days.size), _LANES):
            day, quantity, price = days[first : first + _LANES], quantities[first:], prices[first:]
            discount, returned = discounts[first:], returns[first:]
            for i in range(day.size):
                promoted = (quantity[i] >= int16(10)) | (discount[i] > float32(0.05))
                selected = (day[i] >= start) & (day[i] < stop) & promoted & ~returned[i]
                amount = price[i] * float32(quantity[i]) * (float32(1) - discount[i])
                sums[i] += amount if selected else float32(0)
                count, sold = int32(count + selected), int32(sold + quantity[i] * selected)
        orders += count
        units += sold
        revenue += sums.sum()
    return orders, units, revenue


def sales_summary(orders: dict[str, ndarray], start: int32, stop: int32) -> dict[str, Any]:
    columns = tuple(orders[name] for name in ("day", "quantity", "price", "discount", "returned"))
    return dict(zip(("orders", "units", "revenue"), _sales(columns, start, stop), strict=True))


@parallel
def _tallies(scores: ndarray, labels: ndarray, threshold: float32, ignore: uint8) -> Any:
    all_hits, all_predicted, all_actual = 0, 0, 0
    for block in prange(_blocks(scores.size)):
        score, label = _part(scores, block), _part(labels, block)
        hits, predicted, actual = int32(0), int32(0), int32(0)
        for i in range(score.size):
            said, true = (score[i] >= threshold) & (label[i] != ignore), label[i] == 1
            hits = int32(hits + (said & true))
            predicted, actual = int32(predicted + said), int32(actual + true)
        all_hits += hits
        all_predicted += predicted
        all_actual += actual
    return all_hits, all_predicted, all_actual


def segmentation_scores(scores: ndarray, labels: ndarray, threshold: float32) -> dict[str, float]:
    hits, predicted, actual = _tallies(scores.ravel(), labels.ravel(), threshold, uint8(255))
    return {
        "precision": hits / (predicted + 1e-9),
        "recall": hits / (actual + 1e-9),
        "dice": 2 * hits / (predicted + actual + 1e-9),
    }
