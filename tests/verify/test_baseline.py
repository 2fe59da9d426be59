"""`ac.diff` with a baseline or a mask, against NumPy in float64."""

import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16

import akg_compare as ac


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
