"""The same values under other strides."""

import numpy as np

STEPS = (1, 1, 1, 1, -1, 2, 3, -2)


def view_like(values, order=None, steps=None, margins=None):
    """Returns `values` as a view with its axes in memory in `order`, with steps and margins."""
    rank = values.ndim
    order = list(range(rank)) if order is None else list(order)
    steps, margins = steps or [1] * rank, margins or [0] * rank
    sizes = [n * abs(s) + m for n, s, m in zip(values.shape, steps, margins, strict=True)]
    # The gaps hold a value that is not zero, so that reading one changes a count.
    whole = np.ones([sizes[axis] for axis in order], values.dtype).transpose(np.argsort(order))
    view = whole[(*(slice(margin, None) for margin in margins), ...)]
    view = view[(*(slice(None, None, step) for step in steps), ...)]
    view[...] = values
    return view


def scrambled(rng, values):
    """Returns `values` as a view with a random order of axes, steps and offset."""
    order = rng.permutation(values.ndim) if rng.random() < 0.5 else None
    steps = rng.choice(STEPS, values.ndim).tolist()
    return view_like(values, order, steps, rng.choice([0, 0, 1, 3], values.ndim).tolist())
