"""Faulty readings of many sensors, found by the median and the median absolute deviation (MAD).

The function is plain NumPy. Under the decorator nothing is sorted, and no deviation is stored.

python examples/outliers.py
"""

from typing import Any

import numpy as np

import akg_compare as ac

SENSORS, READINGS, FAULTS = 8, 250_000, 40


def outliers(readings: Any, limit: float) -> Any:
    deviation = abs(readings - np.median(readings, axis=1, keepdims=True))
    mad = np.median(deviation, axis=1, keepdims=True)
    # For normal data, the standard deviation is 1.4826 times the MAD.
    return deviation > limit * 1.4826 * mad


rng = np.random.default_rng(0)
readings = rng.normal(20, 0.5, (SENSORS, READINGS)).astype("float32")
faults = rng.choice(readings.size, FAULTS, replace=False)
# One huge fault would hide its sensor's small ones from the mean and the standard deviation.
readings.flat[faults] = rng.choice([0, 30, 1e6], FAULTS)

found = ac.fuse(outliers)(readings, 7.0)
by_mean = abs(readings - readings.mean(1, keepdims=True)) > 7 * readings.std(1, keepdims=True)
print(f"{found.sum()} of {FAULTS} faults found by median and MAD, {by_mean.sum()} by mean and std")

assert np.array_equal(found, outliers(readings, 7.0))
assert np.array_equal(np.flatnonzero(found), np.sort(faults))
