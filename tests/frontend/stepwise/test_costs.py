"""A function runs step by step only where that pays, and equal calls give equal bits."""

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.frontend.stepwise import recording
from akg_compare.frontend.stepwise.routing import LEAST_ELEMENTS, Router

X = np.random.default_rng(0).standard_normal(4 * LEAST_ELEMENTS)


@pytest.fixture
def recorded(monkeypatch):
    """Has the progress of each call that runs step by step."""
    calls, run = [], recording.run
    monkeypatch.setattr(recording, "run", lambda *given: calls.append(given[-1]) or run(*given))
    return calls


def check(x):
    if np.ndim(x) != 1:
        raise ValueError
    if np.size(x) < 2:
        raise ValueError
    if not np.isrealobj(x):
        raise ValueError
    if not np.issubdtype(x.dtype, np.floating):
        raise ValueError
    if not np.isfinite(x[0]):
        raise ValueError
    if not np.isfinite(x[-1]):
        raise ValueError


def validates(x):
    for _ in range(4):
        check(x)
    return (x * 3).sum()


def returns_early(x):
    if not x.any():
        return 0.0
    return (x * 3).sum()


def test_much_python_for_little_gain_runs_plainly(recorded, compiles):
    fused = ac.fuse(validates)
    assert "save less" in fused.explain(X).reason
    recorded.clear()
    assert [fused(X), fused(X), fused(X[:-1]), fused(X[:-2])] == [
        *map(validates, (X, X, X[:-1], X[:-2]))
    ]
    # One call has decided for each power of two.
    assert (len(recorded), fused.explain(X).route) == (2, "plain")
    assert not compiles


def test_an_early_return_decides_nothing(recorded):
    x, fused = np.tile(X, 2), ac.fuse(returns_early)
    assert fused(np.zeros_like(x)) == 0
    assert fused(x) == pytest.approx(returns_early(x))
    assert [each.fused for each in recorded] == [0, 1]


def test_a_fused_sum_keeps_its_route(recorded):
    fused = ac.fuse(lambda x: validates(x) if x[0] > 9 else (x * 3).sum())
    first = fused(X)
    fused(X + 99)
    assert fused(X) == first
    assert [each.fused for each in recorded] == [1, 0, 1]


def test_a_column_is_refused_once_and_only_for_its_dtype(monkeypatch):
    import pandas as pd

    tries, trace = [], Router.trace
    monkeypatch.setattr(Router, "trace", lambda *given: tries.append(1) or trace(*given))
    fused = ac.fuse(lambda s: s.rank() > 1 if s.dtype == "int64" else s > 1)
    integers = pd.Series([3, 1, 2])
    fused(integers)
    assert tries
    tries.clear()
    pd.testing.assert_series_equal(fused(integers), integers.rank() > 1)
    assert not tries
    assert type(fused(integers * 1.0)) is np.ndarray
