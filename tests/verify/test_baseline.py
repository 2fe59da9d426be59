"""`ac.diff` with a baseline or a mask, against NumPy in float64."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fnuz

import akg_compare as ac
from akg_compare.frontend.dispatch import pieces
from akg_compare.verify.tensors import blockwise, fast_paths, locating, pictures
from tests import emulator


def products(seed=0):
    """Return a product in float64, two right ones in bfloat16, and one that sums in bfloat16."""
    rng = np.random.default_rng(seed)
    a, b = (rng.normal(size=shape).astype(bfloat16) for shape in ((48, 512), (512, 40)))
    a, b = a.astype("float32"), b.astype("float32")
    steps = [a[:, n : n + 16] @ b[n : n + 16] for n in range(0, 512, 16)]
    wrong = np.zeros((48, 40), bfloat16)
    for step in steps:
        wrong = (wrong.astype("float32") + step).astype(bfloat16)
    split = sum(sum(half).astype(bfloat16).astype("float32") for half in (steps[::2], steps[1::2]))
    expected = (a.astype("float64") @ b).astype("float32")
    return expected, (a @ b).astype(bfloat16), split.astype(bfloat16), wrong


EXPECTED, BASELINE, RIGHT, WRONG = products()
ROWS = np.arange(48) % 5 > 0


def errors(tensor, expected=EXPECTED):
    return abs(tensor.astype("float64") - expected)


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def check(report, actual, kept=None, expected=EXPECTED, baseline=BASELINE):
    kept = np.broadcast_to(True if kept is None else kept, expected.shape)
    everywhere = np.where(kept, errors(actual, expected), 0)
    own, usual = everywhere[kept], errors(baseline, expected)[kept]
    assert (report.size, report.left_out) == (kept.sum(), (~kept).sum())
    assert (report.max_abs, report.baseline_max_abs) == (own.max(), usual.max())
    found = report.rmse, report.baseline_rmse, report.error_ratio, report.mean_abs, report.rel_l2
    signal = rms(expected[kept].astype("float64"))
    wanted = rms(own), rms(usual), rms(own) / rms(usual), own.mean(), rms(own) / signal
    assert found == pytest.approx(wanted, rel=1e-12)
    assert report.ok == (rms(own) <= 2 * rms(usual) and own.max() <= 4 * usual.max())
    failing = np.argwhere(everywhere > report.atol)
    assert report.mismatches == len(failing)
    assert [n[0] for n in report.first_mismatches] == [*map(tuple, failing[:10])]


def masked(actual, expected=EXPECTED, baseline=BASELINE, where=ROWS, **options):
    return ac.diff(actual, expected, baseline=baseline, where=where, **options)


def test_a_baseline_tells_a_right_product_from_one_that_sums_in_bfloat16():
    assert not ac.diff(RIGHT, EXPECTED).ok
    right, wrong = masked(RIGHT), masked(WRONG)
    check(right, RIGHT, ROWS[:, None])
    check(wrong, WRONG, ROWS[:, None])
    assert right.ok
    assert f"(ratio {right.error_ratio:.3g})" in str(right)
    assert str(wrong).startswith(f"Different: RMSE is {wrong.error_ratio:.3g} times the baseline's")
    assert pickle.loads(pickle.dumps(wrong)) == wrong
    assert wrong.to_dict()["error_ratio"] == wrong.error_ratio
    assert not {"error_ratio", "left_out"} & ac.diff(RIGHT, EXPECTED).to_dict().keys()


def test_pairs_that_are_left_out_count_in_no_figure():
    actual, expected, baseline = (each.copy() for each in (WRONG, EXPECTED, BASELINE))
    actual[0], expected[5], baseline[10], actual[15] = np.nan, np.inf, 1e30, 1e30
    assert masked(actual, expected, baseline) == masked(WRONG)


def test_the_failing_pairs_are_those_over_the_highest_bound_that_is_broken():
    actual = BASELINE.copy()
    actual[7, 3] += 8
    report = masked(actual)
    assert (report.mismatches, report.worst_index) == (1, (7, 3))
    assert report.atol == 4 * report.baseline_max_abs
    usual = masked(BASELINE)
    for bias, bound in (0.4, usual.baseline_max_abs), (0.11, 2 * usual.baseline_rmse):
        actual = np.where(abs(EXPECTED) < 4, EXPECTED + bias * 1.2, BASELINE).astype(bfloat16)
        actual = np.where(abs(EXPECTED) < 16, (EXPECTED + bias * 1.2).astype(bfloat16), actual)
        check(report := masked(actual), actual, ROWS[:, None])
        assert not report.ok
        assert report.atol == bound


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e4, 100])
def test_a_fault_in_the_baseline_excuses_nothing(value):
    for place in (1, 1), ...:
        baseline = BASELINE.copy()
        baseline[place] = value
        report = masked(WRONG, baseline=baseline)
        assert not report.ok
        assert ("not a finite number" if not np.isfinite(value) else "half of") in str(report)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_or_an_infinity_fails_even_if_the_baseline_has_it(value):
    actual = BASELINE.copy()
    actual[1, 1] = value
    for baseline in BASELINE, actual:
        report = masked(actual, baseline=baseline)
        assert (report.ok, report.mismatches, report.worst_index) == (False, 1, (1, 1))


def test_the_rounding_of_a_fill_value_hides_nothing():
    def filled(tensor):
        return np.where(np.tri(48, 40, dtype=bool), tensor, -1e9).astype(tensor.dtype)

    expected, baseline = filled(EXPECTED), filled(BASELINE)
    assert masked(filled(RIGHT), expected, baseline).ok
    report = masked(filled(WRONG), expected, baseline)
    assert report.baseline_problems
    assert all(row >= column for (row, column), *_ in report.first_mismatches)


@pytest.mark.parametrize(
    ("fill", "types"),
    [
        (-1e9, ("float32", "float64", bfloat16)),
        pytest.param(-1e4, ("float32", "float32", bfloat16), marks=pytest.mark.exhaustive),
        pytest.param(-1e4, ("float16", "float64", "float16"), marks=pytest.mark.exhaustive),
    ],
)
def test_a_fill_value_that_the_two_round_apart_hides_nothing(fill, types):
    scores = np.random.default_rng(0).normal(0, 10, (48, 40))
    added = np.where(np.tri(48, 40, dtype=bool), 0, fill)
    right, expected, baseline = ((scores + added).astype(each) for each in types)
    assert ac.diff(right, expected, baseline=baseline).ok
    wrong = scores * 1.02 + added
    assert ac.diff(wrong.astype(types[0]), expected, baseline=baseline).baseline_problems


def test_the_tolerances_decide_where_the_baseline_is_exact():
    expected = BASELINE.astype("float32")
    actual = (expected * 1.01).astype(bfloat16)
    assert masked(actual, expected).ok
    report = masked(actual, expected, rtol=1e-3)
    assert (report.ok, report.rtol, report.error_ratio) == (False, 1e-3, np.inf)
    assert "the tolerance decides" in str(report)
    assert masked(BASELINE, expected).error_ratio == 0


def test_a_mask_that_keeps_nothing_is_not_ok():
    report = masked(BASELINE, where=ROWS & False)
    assert (report.ok, report.size, report.mismatches) == (False, 0, 0)
    assert str(report).startswith("Incomplete: where leaves out all 1,920 elements")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"baseline": BASELINE.T}, ac.ShapeError, r"baseline has shape \(40, 48\)"),
        ({"baseline": BASELINE[:1]}, ac.ShapeError, "baseline has shape"),
        ({"baseline": np.full((48, 40), "a")}, ac.DTypeError, "baseline"),
        ({"where": np.full(48, "a")}, ac.DTypeError, "where"),
        ({"where": ROWS[:40]}, ac.ShapeError, "where has shape .* leading axes"),
        ({"where": ROWS[:, None, None]}, ac.ShapeError, "where has shape"),
        ({"where": ROWS * 1.0}, ac.DTypeError, "where has dtype float64"),
        ({"baseline": "eager"}, ac.DTypeError, "baseline"),
        ({"atol": -1}, ac.OptionError, "atol is -1"),
    ],
)
def test_bad_input_is_named(options, error, words):
    with pytest.raises(error, match=words):
        masked(RIGHT, **options)


def test_a_mask_that_fits_either_end_is_refused():
    with pytest.raises(ac.ShapeError, match="the first and the last axes"):
        ac.diff(RIGHT[:40], EXPECTED[:40], where=ROWS[:40])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "where", [None, True, ROWS * 1, ROWS.tolist(), ROWS[None, :40], EXPECTED > 0], ids=np.shape
)
def test_masks_of_each_shape_on_both_targets(backend, where):
    kept = np.reshape(where, (48, 1)) > 0 if np.ndim(where) == 1 else where
    for actual in RIGHT, np.asfortranarray(WRONG):
        given = [actual, EXPECTED, BASELINE, where]
        if backend.name == "cuda":
            given = [backend.put(n)[0] if isinstance(n, np.ndarray) else n for n in given]
        check(masked(*given), actual, kept)


@pytest.mark.exhaustive
@pytest.mark.parametrize("on_gpu", [(0,), (0, 2), (0, 1, 2), (3,)])
def test_a_gpu_tensor_beside_the_host(cuda, monkeypatch, on_gpu):
    monkeypatch.setattr(blockwise, "BLOCK_BYTES", 30 if on_gpu == (0, 1, 2) else 4000)
    given = WRONG, EXPECTED, BASELINE, ROWS
    given = [cuda.put(each)[0] if n in on_gpu else each for n, each in enumerate(given)]
    check(masked(*given), WRONG, ROWS[:, None])


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "int64", "complex64", float8_e4m3fnuz])
def test_a_mask_alone_gives_the_report_of_the_pairs_that_it_keeps(dtype):
    scale = 1e-6 if dtype == "float32" else 1
    actual, expected = ((n.astype("float32") * scale).astype(dtype) for n in (WRONG, EXPECTED))
    # This would lift the cap on the default `atol`.
    expected[0] = 200
    report, alone = ac.diff(actual, expected, where=ROWS), ac.diff(actual[ROWS], expected[ROWS])
    counts = "size", "mismatches", "unequal", "max_ulp"
    for name in *counts, "atol", "max_abs", "max_rel", "rmse", "bias", "cosine":
        assert getattr(report, name) == pytest.approx(getattr(alone, name), rel=1e-12), name
    rows = np.flatnonzero(ROWS)
    assert [n[0] for n in report.first_mismatches] == [
        (rows[row], column) for (row, column), *_ in alone.first_mismatches
    ]


@pytest.mark.exhaustive
def test_integers_that_are_no_mask_are_refused():
    with pytest.raises(ac.OptionError, match="other than 0 and 1"):
        masked(RIGHT, where=np.arange(48))


@pytest.mark.exhaustive
@pytest.mark.parametrize("scale", [2.0**-1000, 2.0**1000])
def test_squares_that_overflow_or_vanish(scale):
    for actual in RIGHT, WRONG:
        given = [abs(n.astype("float64")) for n in (actual, EXPECTED, BASELINE)]
        report = masked(*(n * scale for n in given))
        assert report.error_ratio == pytest.approx(masked(*given).error_ratio, rel=1e-12)
        assert report.ok == (actual is RIGHT)


@pytest.mark.exhaustive
def test_large_tensors_are_located_block_by_block(monkeypatch):
    monkeypatch.setattr(locating, "BLOCK", 30)
    for where in ROWS, ROWS[None, :40]:
        check(masked(WRONG, where=where), WRONG, where.reshape(len(where), -1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("extras", ["baseline", "where", "baseline where"])
def test_the_kernel_for_finite_tensors_changes_no_report(backend, monkeypatch, extras):
    cases = [(n, EXPECTED, BASELINE) for n in (RIGHT, WRONG)]
    cases.append((BASELINE, BASELINE.astype("float32"), BASELINE))
    for value in np.nan, -np.inf, -1e9, -9970:
        for sides, row in itertools.product(([0], [1], [2], [0, 1, 2]), (0, 1)):
            cases.append(own := [n.copy() for n in (WRONG, EXPECTED, BASELINE)])
            for side in sides:
                own[side][row, 1] = value
    for case in cases:
        given = backend.put(*case, ROWS) if backend.name == "cuda" else (*case, ROWS)
        named = dict(zip(("baseline", "where"), given[2:], strict=True))
        reports = []
        for large in 1, 1 << 30:
            monkeypatch.setattr(fast_paths, "LARGE", large)
            reports.append(ac.diff(*given[:2], **{n: named[n] for n in extras.split()}).to_dict())
        for name, value in reports[1].items():
            assert reports[0][name] == (pytest.approx(value) if type(value) is float else value)


@pytest.mark.exhaustive
def test_torch_and_dask():
    import dask.array as da
    import torch

    wrong, baseline = (torch.tensor(n.astype("float32")).bfloat16() for n in (WRONG, BASELINE))
    check(masked(wrong, baseline=baseline, where=torch.tensor(ROWS)), WRONG, ROWS[:, None])
    lazy = da.from_array(EXPECTED, (20, 25))
    for where in ROWS, da.from_array(ROWS, 30), ROWS[None, :40], np.True_:
        kept = np.reshape(where, (48, 1)) if where.ndim == 1 else where
        check(masked(wrong, lazy, where=where), WRONG, np.asarray(kept))
    check(masked(RIGHT, baseline=da.from_array(BASELINE, 30)), RIGHT, ROWS[:, None])


@pytest.mark.exhaustive
def test_columns_and_frames(monkeypatch):
    import pandas as pd
    import pyarrow as pa

    monkeypatch.setattr(pieces, "FEWEST_ROWS", 1)
    actual, expected, baseline = (n[:, 0].astype("float32") for n in (WRONG, EXPECTED, BASELINE))
    with_nulls = pa.array(actual, mask=~ROWS)
    chunked = [pa.chunked_array([n[:20], n[20:]]) for n in (baseline, ROWS)]
    check(masked(with_nulls, expected, *chunked), actual, ROWS, expected, baseline)
    assert masked(with_nulls, expected, baseline, None).null_mismatches == (~ROWS).sum()
    gapped = masked(actual, expected, pa.array(baseline, mask=~ROWS), None)
    assert gapped.baseline_rmse == pytest.approx(rms(errors(baseline, expected) * ROWS))

    def frame(values):
        days = np.arange(48).astype("datetime64[D]")
        return pd.DataFrame({"x": values[:, 0].astype("float32"), "n": range(48), "day": days})

    right, wrong, *rest = map(frame, (RIGHT, WRONG, EXPECTED, BASELINE))
    for where in ROWS, pd.Series(ROWS), np.tile(ROWS[:, None], 3):
        assert masked(right, *rest, where).ok
        report = masked(wrong, *rest, where)
        assert (report.ok, report.size, report.worst_index[1]) == (False, 3 * ROWS.sum(), 0)
    with pytest.raises(ac.LabelError, match="baseline"):
        masked(right, rest[0], rest[1][::-1])
    with pytest.raises(ac.LabelError, match="where"):
        masked(right, *rest, pd.Series(ROWS)[::-1])


@pytest.mark.exhaustive
def test_a_picture_has_the_pairs_of_its_report():
    report, block = masked(WRONG), ((0, 0), WRONG, EXPECTED, BASELINE, ROWS)
    assert pictures.picture_of(report, [block], pictures.Palette()).agrees_with(report)


@pytest.mark.exhaustive
def test_a_passing_tensor_is_read_once_with_no_copy(cuda):
    if not cuda.emulator:
        pytest.skip("reads the emulator's counters, which a GPU lacks")
    given = [np.tile(n, (100, 1)) for n in (RIGHT, EXPECTED, BASELINE, ROWS[:, None])]
    masked(*given)
    tracemalloc.start()
    masked(*given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < given[0].size // 4
    given = cuda.put(RIGHT, EXPECTED, BASELINE, ROWS)
    masked(*given)
    waits = emulator.variable(cuda.emulator, "waits")
    before = waits.value
    masked(*given)
    # The figures, and then the two values at each of the two maxima.
    assert waits.value - before == 5
