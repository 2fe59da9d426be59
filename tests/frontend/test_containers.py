"""Containers as arguments and results, and the steps on their items that NumPy still runs."""

import collections
import dataclasses
import warnings

import numpy as np
import pytest

import akg_compare as ac
from tests.frontend.unchanged import assert_unchanged
from tests.oracle import assert_same
from tests.strict import fuse

X = np.arange(6, dtype="float32")
LARGE = np.linspace(0, 1, 1 << 16, dtype="float32")
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True)
class Box:
    values: np.ndarray
    limits: Pair
    name: str = "box"


@pytest.fixture(autouse=True)
def no_silent_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ac.FusionWarning)
        yield


def test_nested_arguments_and_results(backend):
    def function(box, more):
        inside = (box.values > box.limits.low) & (box.values < box.limits[1]) & more["masks"][0]
        parts = [Box(inside, Pair(inside.sum(), more["scale"] * 2), box.name), None]
        return {"parts": parts, "share": float(inside.mean()), "size": inside.size}

    box, more = Box(X, Pair(1, 4.5)), {"masks": [X != 2, X > 0], "scale": 0.5, "note": None}
    assert_unchanged(function, box, more, backend=backend)


def test_a_dict_is_traced_once_and_its_numbers_are_run_time_values(traces):
    @fuse
    def function(p):
        return (p["x"] > p["t"]).sum()

    assert [function({"x": LARGE[:n], "t": t}) for n, t in [(9, -1.0), (LARGE.size, 2.0)]] == [9, 0]
    assert len(traces) == 1


def test_a_list_is_one_array_or_its_items():
    assert_same(fuse(lambda x, v: x * v)(X[:2], [2, 4]), X[:2] * np.array([2, 4]))
    assert_same(fuse(lambda rows: rows > 2)([X, X[::-1]]), np.array([X, X[::-1]]) > 2)
    assert_unchanged(lambda x, v: (x + v[0], x[: v[0]] * v[1], np.isin(x, v)), X, [2, 0.1])
    assert_unchanged(
        lambda bands: (np.stack(bands).max(0), sum(bands[1:]), len(bands) * X), [X, -X, X]
    )


def test_items_that_are_set_reach_the_caller(backend):
    def function(table, totals):
        table["flag"] = table["x"] > 2
        table["x"] *= 2
        totals["rows"] += int(table["flag"].sum())
        return table

    assert_unchanged(function, {"x": X}, {"rows": 1}, backend=backend)


def test_frames_and_structured_arrays_are_read_by_their_columns():
    import pandas as pd

    frame = pd.DataFrame({"x": X, "k": np.arange(6) % 2, "name": list("abcdef")})
    chosen = fuse(lambda t: (t.x[t["k"] == 1].to_numpy().sum() / len(t), t[["x", "k"]] > 0))
    assert_same(chosen(frame)[0], np.float32(1.5))
    assert_same(chosen(frame)[1], (frame[["x", "k"]] > 0).to_numpy())
    assert_same(fuse(lambda t: t > 0)(frame[["x", "k"]]), (frame[["x", "k"]] > 0).to_numpy())
    assert_same(fuse(lambda t: (t["x"] > 0) & (t["name"] != "b"))(frame), X > 1)
    records = np.array([(1.5, 2), (-1, 3)], [("x", "f4"), ("k", "u1")])
    assert_same(fuse(lambda t: t["k"][t["x"] > 0])(records), np.uint8([2]))


def test_a_column_is_traced_only_where_its_library_would_agree():
    import pandas as pd

    def function(s):
        return s.between(1, 3) | s.isna(), s.fillna(0).values.max(), s.notna().sum(), s.isin({2})

    series = pd.Series([1, np.nan, 2, 9], index=[3, 2, 1, 0])
    for actual, expected in zip(fuse(function)(series), function(series), strict=True):
        assert_same(actual, expected)
    for refused in (lambda s: s.cumsum(), lambda s: s.diff(), lambda s: s[0]):
        with pytest.raises(ac.TraceError, match="to_numpy"):
            fuse(refused)(series)


def test_a_step_on_items_that_cannot_be_traced_runs_in_numpy():
    def function(x, p):
        return x < np.exp(p["t"]).mean() if p["is_on"] else x > 0

    fused = fuse(function)
    for t, is_on in [(X / 9, True), (X / 3, True), (X, False)]:
        assert_unchanged(function, X, {"t": t, "is_on": is_on}, fused=fused)
    with pytest.warns(ac.FusionWarning, match=r"p\['t'\]"):
        assert_same(fused(X, {"t": LARGE, "is_on": True}), X < 1.7)


def test_a_large_capture_is_traced_or_warned_of():
    assert_unchanged(lambda x: x < LARGE * 2 - LARGE.max(), LARGE[::-1])
    holder = type("Holder", (), {"values": LARGE})()
    assert_unchanged(lambda x: x < holder.values[::-1], LARGE)
    for function in (lambda x: x < np.exp(LARGE) - 1, lambda x: x < holder.values * 2):
        with pytest.warns(ac.FusionWarning, match="before the call"):
            assert_unchanged(function, LARGE[::-1])


def test_the_methods_of_a_dataclass_see_present_values():
    scale = [1]

    @dataclasses.dataclass
    class Limit:
        base: float

        @property
        def value(self):
            return self.base * scale[0]

    fused = fuse(lambda x, limit: (x < limit.value).sum())
    assert fused(X, Limit(2.0)) == 2
    scale[0] = 2
    assert fused(X, Limit(2.0)) == 4


def test_a_container_that_holds_itself_is_no_trouble():
    looped = {"x": X}
    looped["self"] = looped
    assert_same(fuse(lambda p: p["self"]["x"] > 1)(looped), X > 1)
