"""Selections, aggregates and lookups on Dask arrays."""

import dask
import dask.array as da
import numpy as np
import pytest

import akg_compare as ac
from tests.job_oracle import assert_agrees
from tests.jobs import OPERANDS, X, followed, jobs, stored_on_the_way
from tests.strict import fuse


def on_dask(function, *operands):
    chunks = ([max(1, -(-size // 2)) for size in each.shape] for each in operands)
    return dask.compute(*function(*map(da.from_array, operands, chunks)))


def test_dask():
    assert_agrees(on_dask, jobs, *OPERANDS)
    whole = X.astype("int64")
    for steps in (followed, stored_on_the_way):
        assert_agrees(on_dask, steps, whole, whole[::-1], np.stack([whole, -whole], -1))


def test_dask_raises_the_same_errors_and_takes_empty_blocks():
    x = da.from_array(np.arange(-1, 9), ((4, 0, 6),))
    assert dask.compute(ac.max(x), ac.argmin(x), ac.first(x > 3), ac.mean(x)) == (8, 0, 5, 3.5)
    assert fuse(lambda x: ac.filter(8 // x, x > 4))(x).compute().tolist() == [1] * 4
    assert ac.argwhere(da.zeros((4, 0), chunks=2)).compute().shape == (0, 2)
    with pytest.raises(ac.BinError):
        ac.bincount(x).compute()
    with pytest.raises(ac.ShapeError, match="no element"):
        ac.max(x, where=x > 9).compute()
