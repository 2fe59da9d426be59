"""Labels, frames and units are honoured or refused."""

import warnings

import astropy.units as u
import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import akg_compare as ac
from tests.oracle import assert_same
from tests.strict import fuse

S = pd.Series([1.0, 2.0, 3.0], list("abc"))
GRID = xr.DataArray(np.arange(4.0).reshape(2, 2), {"y": [0, 1], "x": [5, 6]})
FRAME = pd.DataFrame({"t": [1_700_000_000 * 10**9, 2**60 + 1], "v": [0.5, 1.5]})
UNITS = pint.UnitRegistry()

pytestmark = pytest.mark.filterwarnings("error::akg_compare.LabelWarning")


@pytest.mark.parametrize(
    "pair",
    [
        (S, S[::-1]),
        (S.astype("Int64").where(S > 1), S[::-1]),
        (GRID, GRID.T),
        (GRID, GRID.isel(x=[1, 0])),
        (FRAME, FRAME[["v", "t"]]),
        (FRAME, FRAME[::-1]),
        (pl.DataFrame(FRAME), pl.DataFrame(FRAME[["v", "t"]])),
    ],
)
def test_labels_that_do_not_line_up_are_refused(pair):
    own = [] if isinstance(pair[0], pl.DataFrame) else [fuse(lambda a, b: a > b)]
    for call in (ac.equal, ac.allclose, ac.diff, fuse(ac.less), *own):
        with pytest.raises(ac.LabelError, match="to_numpy"):
            call(*pair)
    with pytest.raises(AssertionError, match=r"another order|lines up"):
        ac.assert_close(*pair)


def test_only_operands_that_meet_are_checked():
    assert_same(ac.isin(S, S[::-1]), np.ones(3, bool))
    assert_same(fuse(lambda a, b: a > b.mean())(S, S[::-1]), S.values > 2)
    assert_same(fuse(lambda a, b: a > b.to_numpy())(S, S[::-1]), S.values > 2)
    assert_same(ac.less(GRID, GRID.x), np.ones((2, 2), bool))
    assert_same(ac.filter(GRID, GRID.y > 0), GRID.values[1:])
    reordered = S[::-1]
    for call in (lambda: ac.less(GRID, GRID.y), lambda: fuse(lambda a: a[reordered > 1])(S)):
        with pytest.raises(ac.LabelError):
            call()


def test_a_kept_trace_still_checks_each_call():
    fused = fuse(lambda a, b: a < b)
    assert not fused(S, S).any()
    with pytest.raises(ac.LabelError):
        fused(S, S[::-1])


def test_an_operator_reads_other_labels_by_position_with_a_warning():
    for call in (ac.greater, fuse(ac.greater)):
        with pytest.warns(ac.LabelWarning) as seen:
            assert call(S[1:], S[:-1]).all()
        assert [each.filename for each in seen] == [__file__]


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_go_column_by_column(kind):
    one, other = kind(FRAME), kind(FRAME.assign(t=FRAME.t + np.array([60 * 10**9, 1])))
    for call in (ac.equal, fuse((lambda a, b: a == b) if kind is pd.DataFrame else ac.equal)):
        assert call(one, other).tolist() == [[False, True], [False, True]]
    assert ac.less(one, [2**60 + 2, 1]).tolist() == [[False, True], [True, False]]
    assert not ac.array_equal(one, other)
    assert ac.diff(one, other).max_abs_index == (0, 0)
    ac.assert_close(one, kind(FRAME))
    with pytest.raises(AssertionError, match=r"1 of 2 leaves differ\n\['t'\]"):
        ac.assert_close(one, other)


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frame_with_text_and_nulls(kind):
    columns = {
        "name": ["a", "b", None],
        "n": pd.array([1, None, 3]),
        "day": pd.to_datetime(["2024"] * 3),
    }
    source = pd.DataFrame(columns)
    source["m"] = 0
    frame = kind(source)
    for rows in (fuse(lambda t: t[t["n"] > 1])(frame), ac.filter(frame, [False, False, True])):
        assert type(rows) is type(frame)
        ac.assert_close(rows, kind(source[2:]) if kind is not pa.table else frame[2:])
    assert fuse(lambda t: t[t["n"] < 2]["n"].sum())(frame) == 1
    with pytest.raises(AssertionError, match="at 1: 'b', expected 'x'"):
        ac.assert_close(frame, kind(source.assign(name=["a", "x", None])))
    with pytest.raises(AssertionError, match=r"\['day'\]: only in actual"):
        ac.assert_close(frame, kind(source[["name", "n", "m"]]))


@pytest.mark.parametrize("kind", [pd.Series, pl.Series, xr.DataArray])
def test_reductions_are_those_of_the_columns_library(kind):
    def function(x):
        return x.sum(), x.mean(), x.max(), x.std()

    column = kind([1.0, np.nan, 4.0, 9.0])
    np.testing.assert_allclose(fuse(function)(column), [*map(float, function(column))])


@pytest.mark.parametrize("library", [UNITS, u])
def test_units_that_differ_do_not_meet(library):
    near, far, time = np.array([500.0]) * library.m, np.array([1.0]) * library.km, 2 * library.s
    refused = [
        lambda: ac.less(near, far),
        lambda: ac.add(near, far),
        lambda: ac.where([True], near, far),
        lambda: ac.diff(near, far),
        lambda: ac.assert_close(near, far),
        lambda: fuse(lambda a, b, t: abs(a / t).max() < b / t)(near, far, time),
        lambda: fuse(lambda a: a < far)(near),
        lambda: ac.compile(ac.less, *[ac.Spec(("n",), "float64")] * 2)(near, far),
    ]
    for call in refused:
        with pytest.raises(ac.UnitError, match=r"\.to\("):
            call()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(ac.less(near, far.to("m")), np.array([True]))
        assert_same(ac.greater(near, 0), np.array([True]))
        assert_same(ac.multiply(near, time), np.array([1000.0]))
        speed = fuse(lambda a, b, t: (np.sqrt(a * a) / t < 600 * library.m / t) & (b > 0))
        assert_same(speed(near, far, time), np.array([True]))


@pytest.mark.parametrize("library", [UNITS, u])
def test_a_fused_function_converts_units(library):
    near, far = np.array([1.0, 3.0]) * library.m, 200 * library.cm
    assert fuse(lambda a, b: a.to("cm") > b)(near, far).tolist() == [False, True]
    assert ac.where(np.ones(2) * library.s, near, near).tolist() == [1, 3]
    with pytest.raises(ac.UnitError):
        fuse(lambda a, b: np.average(a) > b)(near, far)


def test_rows_by_a_mask_of_text():
    columns = {"a": [1, 2, 3], "c": ["x", None, "y"]}
    assert fuse(lambda t: t[t["c"].is_not_null()])(pl.DataFrame(columns))["a"].to_list() == [
        1,
        3,
    ]
    assert fuse(lambda t: t[t["c"] == "y"])(pd.DataFrame(columns))["a"].to_list() == [3]


def test_a_frames_rows_and_columns_are_checked():
    for call in (
        lambda: fuse(lambda t, v: t[v])(FRAME, (FRAME.v > 1)[::-1]),
        lambda: fuse(lambda t: t[["t", "v"]] > t[["v", "t"]])(FRAME),
    ):
        with pytest.raises(ac.LabelError):
            call()
    assert not ac.isin(FRAME, [2**60]).any()
    assert (
        ac.less(FRAME[["t"]].astype("Int64"), [0, 2**62, 0]).tolist() == [[False, True, False]] * 2
    )
    assert ac.equal(pd.Series([5], pd.Index([0], "Int64")), pd.Series([5])).all()


def test_nested_columns_are_compared_with_the_tolerance():
    def frame(value):
        return pa.table({"a": [[1.0, value]], "b": [{"x": value}]})

    for kind in (pa.table, pl.DataFrame, pa.Table.to_pandas):
        ac.assert_close(kind(frame(2.0)), kind(frame(2 + 1e-12)))
        with pytest.raises(AssertionError, match="2 of 2 leaves"):
            ac.assert_close(kind(frame(2.0)), kind(frame(2.1)))
    with pytest.raises(AssertionError, match="shape"):
        ac.assert_close(pd.DataFrame(index=[1]), pd.DataFrame(index=[1, 2]))
