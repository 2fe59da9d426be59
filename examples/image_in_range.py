"""Find the pixels whose three channels all lie in a range, in one pass over the image.

python examples/image_in_range.py
"""

from typing import Any

import numpy as np

import akg_compare as ac


@ac.fuse
def in_range(image: Any, low: Any, high: Any) -> Any:
    return ac.all((image >= low) & (image <= high), axis=-1)


image = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), dtype="uint8")
low, high = np.uint8([0, 120, 0]), np.uint8([90, 255, 90])
# A pixel with a NaN channel is in no range.
with_holes = image.astype("float32")
with_holes[::2, :, 1] = np.nan

for name, pixels in {"uint8": image, "cropped": image[100:900, 7:], "holes": with_holes}.items():
    mask = in_range(pixels, low, high)
    assert np.array_equal(mask, ((pixels >= low) & (pixels <= high)).all(axis=-1))
    print(f"{name}: {ac.count(mask):,} of {mask.size:,} pixels are green")
