"""Crop a lidar sweep to a box and a range, keeping each point's intensity beside it.

python examples/crop_points.py
"""

from typing import Any

import numpy as np

import akg_compare as ac

POINTS = 2_000_000


@ac.fuse
def crop(points: Any, intensity: Any, low: Any, high: Any, reach: float) -> Any:
    in_box = ac.all((points >= low) & (points <= high), axis=1)
    keep = in_box & (ac.sum(points * points, axis=1) < reach * reach)
    kept = ac.filter(points, keep)
    return kept, ac.filter(intensity, keep), ac.mean(kept, axis=0)


rng = np.random.default_rng(0)
# On a grid of 1/8 m, so that NumPy's sums below round nothing either.
points = (rng.integers(-640, 640, (POINTS, 3)) / 8).astype("float32")
points[::1000] = np.nan  # beams with no return
intensity = rng.integers(0, 256, POINTS, dtype="uint8")
low, high = np.float32([-40, -40, -3]), np.float32([70, 40, 5])

kept, brightness, centre = crop(points, intensity, low, high, 60.0)
print(f"{len(kept):,} of {POINTS:,} points kept, around {centre.round(1)}")

rows = ((points >= low) & (points <= high)).all(axis=1) & ((points**2).sum(axis=1) < 3600)
assert np.array_equal(kept, points[rows])
assert np.array_equal(brightness, intensity[rows])
assert np.array_equal(centre, points[rows].mean(axis=0, dtype="float64").astype("float32"))
