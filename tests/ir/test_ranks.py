"""The element at a rank, against sorting."""

import functools

import numpy as np
import pytest

from akg_compare import dtypes
from tests.oracle import assert_same
from tests.ranks import at_ranks, by_sorting, listed
from tests.strict import fuse

slow = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


@functools.cache
def along(*axes):
    return fuse(lambda x, wanted: at_ranks(x, wanted, axes))


@pytest.mark.parametrize("axes", [(2,), slow((0,)), slow((1,)), slow((0, 2)), slow((0, 1, 2))])
def test_ranks_that_differ_by_line(backend, axes):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((5, 6, 7), "float32")
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    wanted = rng.integers(-2, x.size // np.prod(shape) + 2, (3, *shape))
    assert_same(backend.run(along(*axes), x, wanted), by_sorting(x, wanted, axes))


@pytest.mark.parametrize(
    "dtype",
    ["float16", *map(slow, sorted({"bool", *dtypes.INTEGERS, *dtypes.FLOATS} - {"float16"}))],
)
def test_any_bits_of_every_dtype(backend, dtype):
    own = np.dtype(dtypes.to_numpy(dtype))
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, 300 * own.itemsize)
    x = bits.astype("uint8").view(own)
    wide = x.astype("float64" if dtype in dtypes.FLOATS else own)
    wanted = listed(range(300), x)
    found = backend.run(along(0), x, wanted)
    assert found.dtype == own
    np.testing.assert_array_equal(found.astype(wide.dtype), by_sorting(wide, wanted, (0,)))
