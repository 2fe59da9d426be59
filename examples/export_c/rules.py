"""The function that `build.sh` exports."""

from typing import Any

import akg_compare as ac


@ac.fuse
def in_range(x: Any, low: float, high: float) -> Any:
    mask = (x >= low) & (x < high)
    return mask, ac.count(mask)
