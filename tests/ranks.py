"""`ranked` as a step of a fused function, and what sorting gives for it."""

import numpy as np

from akg_compare.frontend.values import fresh, lift
from akg_compare.ir import ranks


def at_ranks(x, wanted, axes):
    node = lift(x)
    found = ranks.ranked(ranks.keys_of(node), lift(wanted), axes)
    return fresh(ranks.values_of(found, node.dtype))


def by_sorting(x, wanted, axes):
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    lines = np.sort(x.transpose(*kept, *axes).reshape(*shape, -1))
    places = np.clip(wanted, 0, lines.shape[-1] - 1)
    return np.take_along_axis(lines[None], places[..., None], -1)[..., 0]


def listed(wanted, x):
    """Return the same ranks for every line."""
    return np.array(wanted, "int64").reshape(-1, *[1] * x.ndim)
