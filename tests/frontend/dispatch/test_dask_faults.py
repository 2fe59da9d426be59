"""On Dask as in memory, a fault raises only if its element is used."""

import dask.array as da
import numpy as np
import pytest

import akg_compare as ac
from tests.strict import fuse

A = np.arange(1, 13).reshape(4, 3)
# The first row has a zero divisor and a bad index, and the mask leaves it out.
B = np.array([[0, 9, 1], [1, 2, 1], [2, 1, 2], [1, 1, 2]])
KEPT = np.array([False, True, False, True])
TABLE = np.array([5, 6, 7])
STEPS = {
    "sum of rows": lambda a, b, m: (a // b).sum(1)[m],
    "mean of rows": lambda a, b, m: (a[m] // b[m]).mean(1),
    "argmax of rows": lambda a, b, m: (a // b).argmax(1)[m],
    "total": lambda a, b, m: (a // b)[m].mean(),
    "spread": lambda a, b, m: (a // b)[m].var(),
    "where": lambda a, b, m: np.where(m, (a // b).max(1), -1),
    "view": lambda a, b, m: (a // b).T[:, 1:][0] + np.where(m, (a % b)[:, 0], 0)[1:],
    "index": lambda a, b, m: np.take(TABLE, b).sum(1)[m],
    "two masks": lambda a, b, m: a[m][(a // b)[m].sum(1) > 20],
}


def on_dask(function, *operands):
    return fuse(function)(*(da.from_array(each, 2) for each in operands)).compute()


@pytest.mark.parametrize("name", STEPS)
def test_only_a_row_that_is_kept_raises(name):
    harmless = np.where(KEPT[:, None] | (B % 9 > 0), B, 1)
    found = on_dask(STEPS[name], A, B, KEPT)
    np.testing.assert_allclose(found, STEPS[name](A, harmless, KEPT), 1e-14, strict=True)
    with pytest.raises(ac.BoundsError if name == "index" else ac.DivisionByZeroError):
        on_dask(STEPS[name], A, B[::-1], KEPT)
