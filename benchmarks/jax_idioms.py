"""The idioms under `jax.jit`. Some are the NumPy source itself, with `jax.numpy` for `np`.

XLA has no result whose length depends on the data. There it makes the mask, and NumPy selects
from views of JAX's memory, which is several times faster than JAX's own indexing.
"""

from __future__ import annotations

from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import numpy_functions

_ROW = 1024


def _unchanged(function: Any) -> Any:
    return jax.jit(FunctionType(function.__code__, {"np": jnp}))


def _sums(*terms: Any) -> list[Any]:
    """Sum in one reduction by rows, which XLA fuses and shares among threads, unlike `sum`."""
    flat = [x.ravel().astype(jnp.promote_types(x.dtype, jnp.int32)) for x in terms]
    whole = flat[0].size // _ROW * _ROW
    rows = jax.lax.reduce(
        [x[:whole].reshape(-1, _ROW) for x in flat],
        [x.dtype.type(0) for x in flat],
        lambda left, right: list(map(jnp.add, left, right)),
        (1,),
    )
    return [row.sum() + x[whole:].sum() for row, x in zip(rows, flat, strict=True)]


skin_mask = _unchanged(numpy_functions.skin_mask)
overlapping = _unchanged(numpy_functions.overlapping)


@jax.jit
def local_maxima(heat: Any, threshold: Any) -> Any:
    # Flat, since XLA is slow to pad the last axis.
    width, flat = heat.shape[1], heat.ravel()
    centre, column = flat[width:-width], jnp.arange(width)
    down = (centre > flat[: -2 * width]) & (centre > flat[2 * width :])
    across = (centre > flat[width - 1 : -width - 1]) & (centre > flat[width + 1 : 1 - width])
    peaks = ((centre > threshold) & down & across).reshape(-1, width)
    return jnp.pad(peaks & (column > 0) & (column < width - 1), ((1, 1), (0, 0)))


@jax.jit
def clear_ndvi(red: Any, nir: Any, qa: Any) -> Any:
    clear = ((qa & 0b11001) == 0) & (qa < 3 << 14)
    red, nir = red.astype(jnp.float32), nir.astype(jnp.float32)
    return jnp.where(clear, (nir - red) / (nir + red + 1e-6), jnp.nan), _sums(clear)[0] / qa.size


@jax.jit
def land_cover(green: Any, red: Any, nir: Any, swir: Any) -> Any:
    ndvi = (nir - red) / (nir + red)
    classes = jnp.where(ndvi > 0.5, 2, (ndvi > 0.2).astype(jnp.uint8))
    classes = jnp.where((swir > nir) & (ndvi <= 0.2), 3, classes)
    classes = jnp.where((green - nir) / (green + nir) > 0.3, 4, classes)
    return jnp.where(((green - swir) / (green + swir) > 0.4) & (nir > 0.11), 5, classes)


@jax.jit
def _kept_points(points: Any, box: dict[str, Any], radius: Any) -> Any:
    keep = jnp.sqrt(points[:, 0] ** 2 + points[:, 1] ** 2) < radius
    for i, axis in enumerate("xyz"):
        keep &= (points[:, i] >= box[f"{axis}_min"]) & (points[:, i] <= box[f"{axis}_max"])
    return keep


def crop_cloud(points: Any, box: dict[str, Any], radius: Any) -> Any:
    kept = np.compress(np.asarray(_kept_points(points, box, radius)), np.asarray(points), axis=0)
    return kept, len(kept) / len(points)


@jax.jit
def _spikes(signal: Any, height: Any, jump: Any) -> Any:
    middle = signal[1:-1]
    return (middle - signal[:-2] > jump) & (signal[2:] - middle < -jump) & (middle > height)


def find_spikes(signal: Any, height: Any, jump: Any) -> Any:
    return np.flatnonzero(np.asarray(_spikes(signal, height, jump))) + 1


@jax.jit
def drop_outliers(readings: Any, limit: Any) -> Any:
    known = ~jnp.isnan(readings)
    count, total = _sums(known, jnp.where(known, readings, 0))
    centred = readings - total / count
    # Counted again, since XLA reduces two terms faster than one.
    count, squares = _sums(known, jnp.where(known, centred**2, 0))
    outliers = jnp.abs(centred / jnp.sqrt(squares / count)) > limit
    return jnp.where(outliers, jnp.nan, readings), _sums(outliers)[0]


@jax.jit
def sales_summary(orders: dict[str, Any], start: Any, stop: Any) -> Any:
    day, quantity, discount = orders["day"], orders["quantity"], orders["discount"]
    promoted = (quantity >= 10) | (discount > 0.05)
    selected = (day >= start) & (day < stop) & promoted & ~orders["returned"]
    amount = orders["price"] * quantity * (1 - discount)
    totals = _sums(selected, jnp.where(selected, quantity, 0), jnp.where(selected, amount, 0))
    return dict(zip(("orders", "units", "revenue"), totals, strict=True))


@jax.jit
def segmentation_scores(scores: Any, labels: Any, threshold: Any) -> Any:
    said, true = (scores >= threshold) & (labels != 255), labels == 1
    hits, predicted, actual = _sums(said & true, said, true)
    return {
        "precision": hits / (predicted + 1e-9),
        "recall": hits / (actual + 1e-9),
        "dice": 2 * hits / (predicted + actual + 1e-9),
    }
