"""Dask's blocks and Arrow's chunks take the same consume, merge and finalize from a row."""

import dask.array as da
import numpy as np
import pyarrow as pa
import pytest

import akg_compare as ac
from akg_compare.frontend.dispatch import pieces
from tests.oracle import assert_same
from tests.strict import fuse

ROWS = pieces.FEWEST_ROWS


@fuse
def totals(x):
    return ac.argmax(x), ac.first(x > 6), ac.first(x > 9), ac.count(x > 2), ac.max(x), ac.sum(x)


def on_dask(x):
    return [each.compute() for each in totals(da.from_array(x, ROWS))]


def on_arrow(x):
    return totals(pa.chunked_array(np.split(x, 3)))


@pytest.mark.parametrize("run", [on_dask, on_arrow])
def test_ties_and_misses_across_chunks(run, monkeypatch):
    monkeypatch.setattr(pieces.Column, "joined", lambda _: pytest.fail("the chunks were joined"))
    x = np.arange(3 * ROWS, dtype="float32") % 5
    x[[ROWS + 3, 2 * ROWS + 1]] = 7
    wanted = ROWS + 3, ROWS + 3, -1, (x > 2).sum(), x.max(), x.sum()
    for got, each in zip(run(x), wanted, strict=True):
        assert_same(np.asarray(got), np.asarray(each))


def test_rows_of_chunks_are_written_where_they_belong(monkeypatch):
    monkeypatch.setattr(pieces, "concatenated", lambda _: pytest.fail("the pieces were copied"))
    x = np.arange(1, 5 * ROWS, dtype="int32")
    a, b = (pa.chunked_array(np.split(x, [at])) for at in (ROWS + 3, 3 * ROWS + 1))
    assert_same(ac.add(a, b), x + x)
    with pytest.raises(ac.DivisionByZeroError):
        ac.divide(a, pa.chunked_array(np.split(x - x[-1], [ROWS + 3])), "floor")
