"""Random columns with nulls, in each library's form, and results as lists with None."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from akg_compare.frontend.dispatch.pieces import FEWEST_ROWS


def drawn(rng, dtype, rows=203, nulls=0.2):
    """Returns an Arrow array that starts at some bit of its buffers."""
    skipped = int(rng.integers(1, 20))
    values = rng.integers(-3, 4, rows + skipped)
    values = values > 0 if dtype == "bool" else values.astype(dtype)
    return pa.array(values, mask=rng.random(len(values)) < nulls)[skipped:]


def chunked(array, rng):
    cuts = [0, *sorted(rng.integers(len(array), size=2)), len(array)]
    return pa.chunked_array([array[a:b] for a, b in zip(cuts, cuts[1:], strict=False)])  # noqa: RUF007


def masked(array, rng=None):
    filled = array.fill_null(pa.scalar(1).cast(array.type)).to_numpy(zero_copy_only=False)
    return np.ma.MaskedArray(filled, array.is_null().to_numpy(zero_copy_only=False))


def nullable(array, rng=None):
    own = masked(array)
    kinds = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}
    return pd.Series(kinds.get(own.dtype.kind, pd.arrays.IntegerArray)(own.data.copy(), own.mask))


FORMS = {
    "arrow": lambda array, _: array,
    "chunks": chunked,
    "polars": lambda array, rng: pl.from_arrow(chunked(array, rng), rechunk=False),
    "pandas": nullable,
    "pandas-arrow": lambda array, _: pd.Series(array, dtype=pd.ArrowDtype(array.type)),
    "masked": masked,
}
# With this many rows, chunks are read where they lie.
MANY = 9 * FEWEST_ROWS + 5


def listed(value):
    """Also checks that False or 0 lies under a mask."""
    if isinstance(value, tuple):
        return tuple(map(listed, value))
    if isinstance(value, pa.Scalar):
        return value.as_py()
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return value.to_pylist()
    if np.ma.isMaskedArray(value):
        assert not value.data[value.mask].view("u1").any()
    return value.tolist() if hasattr(value, "tolist") else value
