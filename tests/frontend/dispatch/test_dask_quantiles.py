"""Medians and quantiles of Dask arrays are exact, lazy, and hold few blocks at a time."""

import collections
import itertools

import dask
import dask.array as da
import numpy as np
import pytest

import akg_compare as ac
from tests.frontend.dispatch.test_dask_memory import Source, cases
from tests.oracle import assert_same
from tests.strict import fuse

RNG = np.random.default_rng(0)
X = (RNG.standard_normal(600) * 10.0 ** RNG.integers(-3, 4, 600)).astype("float32")
exhaustive = pytest.mark.exhaustive


def mad(x):
    return np.median(np.abs(x - np.median(x)))


def is_outlier(x):
    return np.abs(x - np.median(x)) > 3 * mad(x)


STEPS = {"MAD": mad}
MORE_STEPS = {
    "median": lambda x: np.median(x),
    "outliers": is_outlier,
    "several": lambda x: np.quantile(x, (0.98, 0, 0.02, 0.5, 1)),
    "many": lambda x: np.quantile(x, np.linspace(0, 1, 301), method="nearest"),
    "selection": lambda x: np.median(x[x > 0]),
    "nan": lambda x: np.median(np.where(x > 99, np.nan, x)),
    "skipped nan": lambda x: np.nanpercentile(np.where(x > 99, np.nan, x), (5, 60)),
    "two axes": lambda x: np.median(x.reshape(-1, 5), keepdims=True),
    "rows": lambda x: np.median(x.reshape(-1, 5), 1),
    "inliers": lambda x: x[~is_outlier(x)],
    "stretch": lambda x: np.clip(x, np.percentile(x, 2), np.percentile(x, 98)),
    "of a scan": lambda x: np.median(x.cumsum()),
    "of a scanned selection": lambda x: ac.median(x[x > 0].cumsum()),
    "sorted": lambda x: np.sort(x)[17],
}


@pytest.mark.parametrize("step", cases(STEPS, MORE_STEPS))
def test_few_blocks_are_held(step):
    source = Source()
    result = fuse(step)(source(X, 10))
    assert isinstance(result, da.Array)
    assert not source.loaded
    assert_same(np.asarray(result.compute(scheduler="sync")), np.asarray(step(X)))
    assert source.peak <= 16


def test_a_median_of_float32_takes_two_passes():
    source = Source()
    assert ac.median(source(X, 10)).compute(scheduler="sync") == np.median(X)
    assert set(collections.Counter(source.loaded).values()) == {2}


@exhaustive
def test_one_call_may_take_the_result_of_another():
    x = (source := Source())(X, 10)
    assert ac.median(abs(x - ac.median(x))).compute(scheduler="sync") == mad(X)
    assert source.peak <= 16


@exhaustive
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "uint64", "float16", "f8"])
def test_any_distribution(dtype):
    size, q = 601, [0, 0.3, 0.5, 1]
    bits = RNG.integers(0, 256, 8 * size, "uint8").view(dtype if dtype != "bool" else "int8")
    alike = np.full(size, bits[0])
    alike.view("uint8")[:: alike.itemsize] = RNG.integers(0, 3, size)
    for each in (bits[:size], np.sort(bits[:size]), alike, np.ones(size), np.arange(size) % 3):
        x = np.nan_to_num(each).astype(dtype)
        found = ac.quantile(da.from_array(x, ((100, 0, 1, 500),)), q, method="lower")
        assert_same(found.compute(), np.quantile(x, q, method="lower"))


@exhaustive
@pytest.mark.parametrize("axis", [0, (0, 2)])
def test_along_an_axis_that_is_split(axis):
    x = X.reshape(10, 12, 5)
    found = ac.quantile(da.from_array(x, (3, 5, 2)), [0.2, 0.9], axis, where=x > -9)
    assert_same(found.compute(), np.nanquantile(np.where(x > -9, x, np.nan), [0.2, 0.9], axis))


def delayed_blocks(x):
    parts = [dask.delayed(np.copy)(each) for each in np.split(x, 6)]
    return da.concatenate([da.from_delayed(each, (100,), x.dtype) for each in parts])


GRAPHS = {"rechunked": lambda x: da.from_array(x, 70).rechunk(45)[::-1]}
MORE_GRAPHS = {
    "persisted": lambda x: (da.from_array(x, 70) + 0).persist(),
    "delayed": delayed_blocks,
    "overlapped": lambda x: da.from_array(x, 70).map_overlap(np.copy, depth=2, boundary=0),
    "one block": lambda x: da.from_array(x, -1),
}


@pytest.mark.parametrize("make", cases(GRAPHS, MORE_GRAPHS))
def test_any_graph_is_loaded_again(make):
    assert fuse(mad)(make(X)).compute() == mad(X)


def test_blocks_that_change_are_refused():
    calls = itertools.count()
    x = da.from_array(X, 100).map_blocks(lambda _: X[:100] + 1000 * next(calls), meta=X[:0])
    with pytest.raises(ac.DomainError, match="loaded again"):
        ac.median(x).compute()


@exhaustive
def test_no_elements():
    x = da.from_array(X, 100)
    assert np.isnan(ac.median(x, where=x > np.inf).compute())
    with pytest.raises(ac.ShapeError):
        ac.median(x[:0]).compute()
    with pytest.raises(ac.DomainError):
        ac.quantile(x, [0.5, 2]).compute()
