"""Everyday NumPy and torch code gives the same with `@ac.fuse` as without."""

import numpy as np
import pytest

from tests import views
from tests.backends import RUNS_ALL
from tests.frontend import corpus
from tests.frontend.unchanged import assert_alike, assert_unchanged, mapped
from tests.strict import fuse


def odd(array):
    """Axes in the other order, a step of two and a margin."""
    rank = array.ndim
    return views.view_like(array, range(rank)[::-1], [2, *[1] * rank][:rank], [1] * rank)


@pytest.mark.parametrize("idiom", corpus.IDIOMS, ids=lambda idiom: idiom.name)
def test_numpy(idiom, backend):
    fused, rng = fuse(idiom.function), np.random.default_rng(0)
    sums, layouts = idiom.sums and "float32", [np.asarray, odd] * 4
    if not RUNS_ALL:
        # Each layout has kernels of its own, so the idioms take them in turn.
        layouts = layouts[corpus.IDIOMS.index(idiom) // 4 % 2 :: 2]
    for layout in layouts:
        arguments = idiom.draw(rng, layout)
        assert_unchanged(idiom.function, *arguments, backend=backend, sums=sums, fused=fused)


@pytest.mark.parametrize("idiom", corpus.torch_idioms(), ids=lambda idiom: idiom.name)
def test_torch(idiom):
    import torch

    def tensors(values):
        return mapped(lambda n: torch.from_numpy(n) if isinstance(n, np.ndarray) else n, values)

    def arrays(values):
        return mapped(lambda n: n.numpy() if isinstance(n, torch.Tensor) else n, values)

    fused = fuse(idiom.function)
    for seed, layout in enumerate([np.asarray, odd] * 4):
        theirs, ours = (tensors(idiom.draw(np.random.default_rng(seed), layout)) for _ in "ab")
        expected, actual = (idiom.function(*theirs), theirs), (fused(*ours), ours)
        assert mapped(type, actual) == mapped(type, expected)
        assert_alike(arrays(actual), arrays(expected), idiom.sums and "float32")
