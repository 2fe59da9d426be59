"""The cap on the default atol, tolerances beside gates, fill values, and the advice on them."""

import pickle
import re

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.verify.models import streaming
from akg_compare.verify.models.outcome import Row
from akg_compare.verify.tensors import fast_paths, kernels

VALUES = np.random.default_rng(0).normal(size=1000).astype(np.float32)
TINY = VALUES * np.float32(1e-6)
CAP = float(abs(TINY).max()) / 100


@pytest.fixture
def command(tmp_path, capsys):
    def run(actual, expected, *options):
        paths = [str(tmp_path / name) for name in ("a.npz", "b.npz")]
        for path, tensors in zip(paths, (actual, expected), strict=True):
            np.savez(path, **tensors)
        return main(["diff", *paths, *options]), capsys.readouterr().out

    return run


def flags_after(words, text):
    advice = re.search(f"{words}([^;\n]*)", text)[1]
    return [each for pair in re.findall(r"(--[a-z-]+) (\S+)", advice) for each in pair]


def keywords_after(words, text):
    advice = re.search(f"{words}([^;\n]*)", str(text))[1]
    return {name: float(value) for name, value in re.findall(r"(\w+)=(\S+)", advice)}


@pytest.mark.parametrize("actual", [np.zeros_like(TINY), -TINY], ids=["wiped", "flipped"])
def test_tiny_values_fail_and_the_hint_restores_the_pass(backend, actual):
    report = backend.run(ac.diff, actual, TINY)
    wanted = backend.run(ac.diff, actual, TINY, atol=CAP)
    assert (report, report.ok) == (wanted, False)
    assert f"atol={CAP:g} (1% of" in str(report)
    with pytest.raises(AssertionError) as error:
        backend.run(ac.assert_close, actual, TINY)
    backend.run(ac.assert_close, actual, TINY, **keywords_after("would pass with", error.value))
    backend.run(ac.assert_close, TINY * np.float32(1.005), TINY)
    assert not backend.run(ac.diff, actual, TINY, rtol=1e-3).ok


@pytest.mark.parametrize("size", [4, fast_paths.LARGE])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_the_cap_is_of_finite_values_and_not_of_zeros(size, dtype):
    expected = np.zeros(size, dtype)
    assert ac.diff(expected + 5e-8, expected).ok
    ac.assert_close(expected + 5e-8, expected)
    expected[1] = -(2.0**-30)
    assert ac.diff(expected, expected).atol == ac.diff(-expected, expected).atol == 2.0**-30 / 100
    expected[2:4] = np.inf, np.nan
    actual = expected.copy()
    actual[0] = 1e-10
    assert ac.diff(actual, expected, equal_nan=True).mismatches == 1
    with pytest.raises(AssertionError):
        ac.assert_close({"w": actual}, {"w": expected}, equal_nan=True)


def test_usual_values_are_read_once(monkeypatch):
    calls = []
    for rule in (each for each in vars(kernels).values() if isinstance(each, kernels.Rule)):
        monkeypatch.setattr(rule, "call", lambda *n, call=rule.call: calls.append(1) or call(*n))
    expected = np.resize(VALUES, fast_paths.LARGE)
    for scale in np.float32([1, 1e-6]):
        assert ac.diff(np.nextafter(expected * scale, 9), expected * scale).ok
    ac.assert_close(np.nextafter(expected, 9), expected)
    assert len(calls) == 3


@pytest.mark.parametrize("last", [1e-6, 1e-4, 1])
def test_the_cap_is_that_of_the_whole_tensor(last, tmp_path, monkeypatch):
    expected = np.append(TINY, np.float32(last))
    actual = np.append(TINY * np.float32(1.5), np.float32(last))
    whole = ac.diff(actual, expected)
    assert whole.ok == (last == 1)
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 1200)
    np.save(tmp_path / "a.npy", actual)
    np.save(tmp_path / "b.npy", expected)
    reports = [ac.diff_all(tmp_path / "a.npy", tmp_path / "b.npy").rows[0].report]
    da, pa = map(pytest.importorskip, ("dask.array", "pyarrow"))
    reports.append(ac.diff(da.from_array(actual, 300), expected))
    reports.append(ac.diff(actual, pa.chunked_array([expected[:300], expected[300:]])))
    for report in reports:
        assert (report.atol, report.mismatches) == (whole.atol, whole.mismatches)


def test_nulls_and_the_columns_of_a_frame():
    hidden = np.ma.array(np.append(TINY, np.float32(1)), mask=np.arange(1001) == 1000)
    assert ac.diff(-hidden, hidden).atol == CAP
    pd = pytest.importorskip("pandas")
    expected = pd.DataFrame({"tiny": TINY, "usual": pd.array(range(1000), "Int64")})
    report = ac.diff(expected.assign(tiny=-TINY), expected)
    assert report.mismatches == ac.diff(-TINY, TINY).mismatches
    assert ac.diff(expected.assign(tiny=-TINY), expected, **keywords_after("pass with", report)).ok


@pytest.mark.parametrize("gate", [(), ("--max-mismatch-share", "0.1")])
def test_the_command_names_the_atol_that_passes(command, gate):
    expected = {f"v{n}": TINY / np.float32(n) for n in range(1, 30)}
    actual = {name: np.zeros_like(each) for name, each in expected.items()}
    status, text = command(actual, expected, *gate)
    assert status == 1
    assert len(text.partition("required: ")[2]) < 140
    assert command(actual, expected, *gate, *flags_after("to pass them", text))[0] == 0
    assert "to pass them" not in command({"w": TINY + 1}, {"w": TINY})[1]


def test_the_atol_goes_by_name_where_others_have_gates():
    actual, expected = {"v": -TINY, "q": VALUES * 1.01}, {"v": TINY, "q": VALUES}
    gates = {"q": {"min_snr": 30}}
    text = str(ac.diff_all(actual, expected, tolerances=gates))
    assert "give atol=1e-05 for their names, in tolerances=" in text
    assert ac.diff_all(actual, expected, tolerances=gates | {"v": {"atol": 1e-5}}).ok


def test_a_given_tolerance_holds_beside_a_gate(command):
    expected = np.resize(VALUES, 10**6)
    actual = np.where(np.arange(10**6) < 8, np.float32(0), expected)
    sides = {"w": actual}, {"w": expected}
    ac.assert_close(*sides, min_snr=40)
    with pytest.raises(AssertionError, match=r"rtol=0, atol=0\.001 and SNR at least 40 dB"):
        ac.assert_close(*sides, rtol=0, atol=1e-3, min_snr=40)
    ac.assert_close(*sides, rtol=0, atol=1e-3, min_snr=40, max_mismatch_share=1e-5)
    assert not ac.diff_all(*sides, min_snr=40, tolerances={"w": {"rtol": 0.1}}).ok
    assert command(*sides, "--exact", "--min-snr", "40")[0] == 1
    (row,) = ac.diff_all(*sides, min_snr=40).rows
    assert (row.ok, row.gates, row.holds_tolerance) == (True, {"min_snr": 40}, False)
    assert pickle.loads(pickle.dumps(row)) == row


def test_a_row_that_was_pickled_without_gates():
    row = Row.__new__(Row)
    row.__setstate__(["w", "same", True, None, None, None, ()])
    assert (row.gates, row.holds_tolerance) == ({}, True)


@pytest.mark.parametrize("rows", [20, 1000])
@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_a_shared_fill_value_is_no_signal(backend, rows, fill):
    actual, expected = np.random.default_rng(0).normal(size=(2, rows, 40)).astype(np.float32)
    actual[:, 5] = expected[:, 5] = 0
    wanted = backend.run(ac.diff, actual, expected)
    actual[:, 5] = expected[:, 5] = fill
    report = backend.run(ac.diff, actual, expected)
    for name in ("snr_db", "rel_l2", "cosine", *["rmse"] * bool(np.isfinite(fill))):
        assert getattr(report, name) == pytest.approx(getattr(wanted, name))


def test_a_fill_value_that_a_sample_misses():
    expected = np.ones(fast_paths.LARGE, np.float32)
    actual = expected * 2
    actual[1] = expected[1] = -1e9
    assert ac.diff(actual, expected).snr_db == pytest.approx(0)


def test_other_large_values_are_signal():
    for fill, other in (-9999, -9999), (1e9, 1e9), (-1e9, -1.000001e9):
        assert ac.diff(np.float32([1, fill]), np.float32([2, other])).snr_db > 60
    assert ac.diff(np.int64([1, -(10**9)]), np.int64([2, -(10**9)])).snr_db > 60


def test_an_equal_block_of_fill_values_is_no_signal():
    da = pytest.importorskip("dask.array")
    fill = np.full(fast_paths.LARGE, -1e9, np.float32)
    actual, expected = (np.append(fill, each) for each in (VALUES * 2, VALUES))
    assert ac.diff(da.from_array(actual, fill.size), expected).snr_db == pytest.approx(0)


@pytest.mark.parametrize("options", [(), ("--exact",), ("--min-snr", "90")])
def test_the_hint_on_a_cast(command, options):
    expected = VALUES * np.float32(1e-7)
    actual = expected.astype(np.float16)
    status, text = command({"w": actual}, {"w": expected}, *options)
    assert status == 1
    assert "gate with --max-ulp 0 alone" in text
    assert command({"w": actual}, {"w": expected}, *flags_after("gate with", text))[0] == 0
    assert command({"w": -actual}, {"w": expected}, *flags_after("gate with", text))[0] == 1
    ac.assert_close(actual, expected, **keywords_after("gate with", ac.diff(actual, expected)))


def test_the_warning_of_a_low_snr(command):
    spiked = np.where(np.arange(1000) == 3, VALUES + np.float32(0.1), VALUES)
    sides = {"faint": TINY, "spiked": spiked}, {"faint": np.zeros_like(TINY), "spiked": VALUES}
    text = command(*sides)[1]
    assert "2 different" in command(*sides, *flags_after("to fail them", text))[1]
    result = ac.diff_all(*sides, **keywords_after("to fail them", ac.diff_all(*sides)))
    assert not any(row.ok for row in result.rows)
    assert "min_snr=20 in place of" in str(ac.diff_all(VALUES * 1.2, VALUES, min_snr=10))
    pair = sides[0]["faint"], sides[1]["faint"]
    with pytest.raises(AssertionError, match="SNR"):
        ac.assert_close(*pair, **keywords_after("gate with", ac.diff(*pair)))


def test_the_drop_in_assertions_have_no_cap():
    torch = pytest.importorskip("torch")
    ac.testing.assert_close(torch.tensor(-TINY), torch.tensor(TINY))
