"""What Dask does in flat memory, a fused function does in flat memory, with NumPy's answers."""

import time
import weakref

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr

import akg_compare as ac

RNG = np.random.default_rng(0)
X = RNG.standard_normal(600) * 10.0 ** RNG.integers(-3, 4, 600)
BINS = RNG.integers(0, np.arange(600) // 20 + 1)
ROWS = np.array([*range(119, 60, -3), -1, 4, 4])
exhaustive = pytest.mark.exhaustive


class Source:
    """Makes Dask arrays, and counts their blocks: those loaded, and the most in memory at once."""

    def __init__(self):
        self.loaded, self.live, self.peak = [], [], 0

    def __call__(self, whole, chunks):
        def load(block, block_id=None):
            self.loaded.append((name, block_id))
            self.live.append(None)
            self.peak = max(self.peak, len(self.live))
            weakref.finalize(own := block.copy(), self.live.pop)
            return own

        blocks = da.from_array(whole, chunks)
        name = f"load-{id(self)}-{blocks.name}"
        return blocks.map_blocks(load, meta=blocks._meta, name=name)


def added_at(x, i):
    totals = np.ones(40)
    np.add.at(totals, i, x)
    return totals


def assigned(x, i):
    y = x.copy()
    y[ROWS] = np.arange(len(ROWS))
    return y


def refiltered(x, i):
    totals = x[i > 3].cumsum()
    return totals[totals > 0]


STEPS = {
    "cumsum": lambda x, i: x.cumsum(),
    "chunked axis": lambda x, i: x.reshape(-1, 5).cumsum(0),
    "weighted bincount": lambda x, i: np.bincount(i, x),
    "after a selection": lambda x, i: x[i > 3].cumsum() * 2,
    "rows": lambda x, i: x.reshape(-1, 5)[ROWS],
}
MORE_STEPS = {
    "unchunked axis": lambda x, i: x.reshape(-1, 5).cumsum(1),
    "flat": lambda x, i: x.reshape(-1, 5).cumsum(),
    "float32": lambda x, i: x.astype("float32").cumsum(),
    "float16": lambda x, i: (x / 100).astype("float16").cumsum(),
    "complex": lambda x, i: (x + 1j * i).cumsum(),
    "cumprod": lambda x, i: (1 + x / 1e5).cumprod(),
    "nancumsum": lambda x, i: np.nancumsum(np.where(i == 2, np.nan, x)),
    "subtract": lambda x, i: np.subtract.accumulate(x),
    "maximum": lambda x, i: np.maximum.accumulate(np.where(i == 25, np.nan, x)),
    "xor": lambda x, i: np.logical_xor.accumulate(i > 3),
    "count": lambda x, i: (x > 0).cumsum(),
    "twice": lambda x, i: x.cumsum().cumsum() - x,
    "minlength": lambda x, i: np.bincount(i, x, 50),
    "mean of bins": lambda x, i: np.bincount(i, x) / np.maximum(np.bincount(i), 1),
    "selected bins": lambda x, i: np.bincount(i[x > 0], x[x > 0]),
    "histogram": lambda x, i: np.histogram(i, 7, (2, 23), weights=x)[0],
    "histogram2d": lambda x, i: np.histogram2d(i, x, 3, [(0, 30), (-9, 9)], weights=x)[0],
    "add.at": added_at,
    "assignment": assigned,
    "highest total": lambda x, i: x[i > 3].cumsum().max(),
    "second selection": refiltered,
    "joined selections": lambda x, i: np.concatenate([x[i > 3], x[i > 3].cumsum()]),
    "turned selection": lambda x, i: x.reshape(-1, 5).T[:, i[::5] > 3],
    "elements": lambda x, i: x[ROWS],
    "columns": lambda x, i: x.reshape(-1, 5).T[:, ROWS],
}


def cases(quick, others):
    slow = (pytest.param(step, id=name, marks=exhaustive) for name, step in others.items())
    return [*(pytest.param(step, id=name) for name, step in quick.items()), *slow]


@pytest.mark.parametrize("step", cases(STEPS, MORE_STEPS))
def test_each_block_is_loaded_once_and_few_are_held(step):
    source, expected = Source(), step(X, BINS)
    result = ac.fuse(step)(source(X, 10), source(BINS, 10))
    assert isinstance(result, da.Array)
    assert not source.loaded
    assert result.compute(scheduler="sync").tobytes() == expected.tobytes()
    assert len(source.loaded) == len(set(source.loaded))
    assert source.peak <= 16


SPREADS = {
    "rows": lambda x, i: x.reshape(-1, 5).std(0, ddof=1),
    "kept axes": lambda x, i: x.reshape(-1, 5).var(1, keepdims=True),
    "nan": lambda x, i: np.nanvar(np.where(i < 2, np.nan, x)),
    "selection": lambda x, i: x[i > 3].std(),
    "integers": lambda x, i: i.var(),
    "mask": lambda x, i: (x > 0).var(),
    "float32": lambda x, i: x.astype("float32").var(),
    "float16": lambda x, i: i.astype("float16").std(),
    "complex": lambda x, i: (x + 1j * i).var(),
}


@pytest.mark.parametrize("step", cases({"far from 0": lambda x, i: (x + 1e11).var()}, SPREADS))
def test_a_variance_takes_one_pass(step):
    source, expected = Source(), step(X, BINS)
    found = ac.fuse(step)(source(X, 10), source(BINS, 10)).compute(scheduler="sync")
    np.testing.assert_allclose(found, expected, 8 * np.finfo(expected.dtype).eps, strict=True)
    assert source.peak <= 16


@exhaustive
@pytest.mark.parametrize("odd", [0.1, np.nan, np.inf, 1e200, 1.7e308, -1.7e308])
def test_a_variance_of_extreme_values_is_the_one_in_memory(odd):
    variance = ac.fuse(lambda x: (x.var(), x[x < 0].var(), ((x - x[0] / 2) ** 2).sum()))
    for x in (np.full(8, odd), np.array([odd, odd, 1, 2, -odd, 3, 4, 5]), np.array([odd, 0] * 4)):
        found = dask.compute(*variance(da.from_array(x, ((3, 0, 5),))))
        np.testing.assert_allclose(found, variance(x), 1e-15, 1e-30)


def test_threads_do_not_load_ahead_of_a_slow_scan(monkeypatch):
    from akg_compare.frontend.dispatch import chains

    def slow(*given, scan=chains._scan):
        time.sleep(0.003)
        return scan(*given)

    monkeypatch.setattr(chains, "_scan", slow)
    source = Source()
    totals = ac.fuse(lambda x: x.cumsum())(source(X, 3))
    assert totals.compute(scheduler="threads", num_workers=4).tobytes() == X.cumsum().tobytes()
    assert source.peak <= 60


def test_empty_blocks_and_blocks_on_two_axes():
    x = da.from_array(X, ((0, 250, 0, 1, 349),))
    assert ac.fuse(lambda x: x.cumsum())(x).compute().tobytes() == X.cumsum().tobytes()
    assert ac.fuse(lambda x: x[x > 1e9].cumsum())(x).compute().shape == (0,)
    grid = X.reshape(-1, 5)
    for axis in (0, 1):
        found = ac.fuse(lambda x, axis: x.cumsum(axis))(da.from_array(grid, (50, 3)), axis)
        np.testing.assert_array_equal(found.compute(), grid.cumsum(axis), strict=True)


@exhaustive
def test_bad_data_raises_as_in_memory():
    x, i = da.from_array(X, 100), da.from_array(BINS, 150)
    weighted = ac.fuse(lambda i, x: np.bincount(i, x))
    np.testing.assert_array_equal(weighted(i, x).compute(), np.bincount(BINS, X))
    for bad in (i - 1, i + 2**40):
        with pytest.raises(ac.BinError):
            weighted(bad, x).compute()
    with pytest.raises(ac.ShapeError):
        ac.fuse(lambda x: x[x > 1e9].cumsum().max())(x).compute()
    with pytest.raises(ac.BoundsError):
        ac.fuse(added_at)(x, i + 20).compute()
    taken = ac.fuse(lambda x, at, most: np.where(at < most, x[at], 0))
    for at in (ROWS * 6, da.from_array(ROWS * 6, 7)):
        expected = np.where(ROWS < 100, X.take(ROWS * 6, mode="wrap"), 0)
        np.testing.assert_array_equal(taken(x, at, 600).compute(), expected)
        with pytest.raises(ac.BoundsError):
            taken(x, at, 900).compute()


def labelled(values, start=0):
    return xr.DataArray(values, {"t": np.arange(600) + start}, "t")


KINDS = {
    "DataArray": labelled,
    "Variable": lambda values: xr.Variable("t", values),
    "of a Dataset": lambda values: xr.Dataset({"v": labelled(values)})["v"],
}


@pytest.mark.parametrize("kind", KINDS)
def test_xarray_stays_lazy(kind):
    source = Source()
    x = KINDS[kind](source(X, 10))
    results = ac.less(x, 1.0), ac.fuse(lambda d: ac.count(ac.less(d["x"], 1.0)))({"x": x})
    assert all(isinstance(each, da.Array) for each in results)
    assert not source.loaded
    mask, count = dask.compute(*results, scheduler="sync")
    assert (mask.tolist(), count) == ((X < 1).tolist(), (X < 1).sum())
    assert source.peak <= 16


XARRAY_STEPS = {
    "arithmetic": lambda a, b: (a - b) * 2 > 1,
    "nan": lambda a, b: (a / (b * (a > 0)) * 0).max(),
    "selection": lambda a, b: a[b > 3],
    "values": lambda a, b: a.to_numpy().cumsum(),
    "mean": lambda a, b: a.fillna(0).clip(-1, 1).mean(),
    "std": lambda a, b: a.std(),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("step", cases({"sum": lambda a, b: (a * b).sum()}, XARRAY_STEPS))
def test_xarrays_own_steps_stay_lazy(step):
    source = Source()
    result = ac.fuse(step)(labelled(source(X, 10)), labelled(source(BINS, 10)))
    assert isinstance(result, da.Array)
    assert not source.loaded
    expected = np.asarray(step(labelled(X), labelled(BINS)))
    np.testing.assert_allclose(result.compute(scheduler="sync"), expected, 1e-13, strict=True)
    assert source.peak <= 16


def logged(a, log):
    log.append(a.dims)
    return a * 2


@pytest.mark.parametrize(
    "step", [lambda a: a.cumsum("t"), lambda a: np.exp(a / 1e4) + 1, lambda a: logged(a, [])]
)
def test_what_the_tracer_refuses_runs_as_xarrays_own_lazy_steps(step):
    source, fused = Source(), ac.fuse(step)
    first, again = (fused(labelled(source(X, 100))) for _ in range(2))
    assert not source.loaded
    xr.testing.assert_identical(first, again)
    xr.testing.assert_allclose(first, step(labelled(X)))


def test_labels_are_checked_before_a_block_is_loaded():
    source = Source()
    one, other = labelled(source(X, 10)), labelled(source(X, 10), 1)
    for call in (ac.fuse(lambda a, b: a < b, strict=True), ac.diff):
        with pytest.raises(ac.LabelError, match="different labels"):
            call(one, other)
    with pytest.raises(ac.LabelError, match="lines up"):
        ac.less(one, one.rename(t="u"))
    aligned = ac.fuse(lambda a, b: a < b)(one, other)
    assert not source.loaded
    xr.testing.assert_equal(aligned, labelled(X) < labelled(X, 1))


@exhaustive
def test_xarrays_are_compared_block_by_block():
    source, changed = Source(), np.where(np.arange(600) == 437, 1e6, X)
    one, other = labelled(source(changed, 10)), labelled(source(X, 10))
    with dask.config.set(scheduler="sync"):
        assert ac.diff(one, other).max_abs_index == (437,)
        assert len(source.loaded) == 120
        ac.assert_close(xr.Dataset({"v": other}), xr.Dataset({"v": labelled(X)}))
        assert not ac.diff_all({"v": one}, {"v": other}).ok
        for wrap in (lambda n: n, lambda n: n.variable, lambda n: xr.Dataset({"v": n})):
            with pytest.raises(AssertionError, match="437"):
                ac.assert_close(wrap(one), wrap(other))
    assert source.peak <= 16
