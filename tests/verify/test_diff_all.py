"""`diff_all` on containers and files, and the same options on the command line."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import save_file

import akg_compare as ac
from akg_compare.cli import main

ONES = np.ones(100, "float32")
# Each tensor's size and relative error: the largest error is not the lowest SNR.
ERRORS = {"layers.10.w": (100, 1e-2), "layers.2.w": (1e-2, 0.5), "bias": (1, 0), "head": (1, 1e-3)}
EXPECTED = {name: ONES * np.float32(size) for name, (size, _) in ERRORS.items()}
ACTUAL = {name: EXPECTED[name] * np.float32(1 + error) for name, (_, error) in ERRORS.items()}


@pytest.fixture
def files(tmp_path):
    save_file(ACTUAL, tmp_path / "a.safetensors")
    np.savez(tmp_path / "e.npz", **EXPECTED)
    return tmp_path / "a.safetensors", tmp_path / "e.npz"


@pytest.fixture
def run(files, capsys):
    def run(*words, paths=files):
        status = main(["diff", *map(str, paths), *words])
        return status, "".join(capsys.readouterr())

    return run


def statuses(result):
    return {row.name: row.status for row in result.rows}


def test_containers_paths_and_one_of_each_agree(files):
    wanted = ac.diff_all(ACTUAL, EXPECTED)
    assert [row.name for row in wanted.rows] == list(ERRORS)
    assert wanted.rows[1].report.snr_db == pytest.approx(-20 * math.log10(0.5))
    for sides in files, (ACTUAL, str(files[1])), (files[0], EXPECTED):
        assert ac.diff_all(*sides).rows == wanted.rows
    # A safetensors file keeps no order.
    names = [row.name for row in ac.diff_all(EXPECTED, files[0]).rows]
    assert names == ["bias", "head", "layers.2.w", "layers.10.w"]


def test_tensors_on_a_gpu_or_in_dask_meet_a_file(files, cuda):
    da = pytest.importorskip("dask.array")
    wanted = ac.diff_all(ACTUAL, EXPECTED).rows
    lazy = {name: da.from_array(each) for name, each in ACTUAL.items()}
    assert ac.diff_all(lazy, files[1]).rows == wanted

    def rows(*tensors):
        return ac.diff_all(dict(zip(ACTUAL, tensors, strict=True)), files[1]).rows

    found = cuda.run(
        lambda *tensors: [n.report.worst_values for n in rows(*tensors)], *ACTUAL.values()
    )
    assert found == [row.report.worst_values for row in wanted]


def test_nested_names_are_those_of_a_torch_file(tmp_path):
    torch = pytest.importorskip("torch")
    state = {"model": {"w": torch.ones(3)}, "betas": (0.9, 0.99), "step": 3, "note": "text"}
    torch.save(state, tmp_path / "state.pt")
    result = ac.diff_all(state | {"step": 4}, tmp_path / "state.pt")
    wanted = {"model.w": "same", "betas.0": "same", "betas.1": "same", "step": "different"}
    assert statuses(result) == wanted | {"note": "same"}
    assert ac.diff_all({"model.w": [1, 1, 1]}, {"model": state["model"]}).ok
    with pytest.raises(ac.DTypeError, match=r"actual is a model.*state_dict"):
        ac.diff_all(torch.nn.ReLU(), state)


@pytest.mark.parametrize(
    ("order", "names"),
    [
        ("worst", ["layers.10.w", "layers.2.w", "head", "bias"]),
        ("snr", ["layers.2.w", "layers.10.w", "head", "bias"]),
        ("order", ["layers.10.w", "layers.2.w", "bias", "head"]),
        ("name", ["bias", "head", "layers.2.w", "layers.10.w"]),
    ],
)
def test_orders(run, order, names):
    assert [row.name for row in ac.diff_all(ACTUAL, EXPECTED).sorted(order)] == names
    assert [line.split()[0] for line in run("--sort", order)[1].splitlines()[1:5]] == names
    assert [n["name"] for n in json.loads(run("--sort", order, "--json")[1])["tensors"]] == names


def test_gates_decide_the_status_and_the_verdict_names_them(run):
    status, text = run("--min-snr", "30", "--max-mismatch-share", "1")
    assert status == 1
    assert "layers.2.w: SNR 6.0206 dB is under 30 dB" in text
    assert "1 different, 2 close, 1 same; required: SNR at least 30 dB and mismatch" in text
    status, text = run("--min-snr", "-1e1", "--json")
    row = json.loads(text)["tensors"][0]
    assert (status, row["status"], row["ok"], row["mismatches"]) == (0, "close", True, 100)
    assert "required: every pair within rtol=1.3e-06, atol=1e-05 (by dtype)" in run()[1]


def test_tolerances_by_pattern_and_the_later_one_wins(run):
    loose = "--tolerance", "layers.*:rtol=0.6,atol=0", "--tolerance", "head:min-snr=50"
    status, text = run(*loose)
    assert status == 0
    assert "for layers.*, every pair within rtol=0.6, atol=0; for head, SNR at least 50 dB" in text
    assert run(*loose, "--tolerance", "*.2.*:rtol=0.4")[0] == 1
    assert run(*loose, "--tolerance", "*.2.*:rtol=0.4", "--tolerance", "layers.*:atol=0")[0] == 1
    assert (run("--min-snr", "3")[0], run("--min-snr", "3", "--exact")[0]) == (0, 1)
    by_name = {"head": {"min_snr": None, "rtol": 0}, "layers.2.*": {"min_snr": 6}}
    result = ac.diff_all(ACTUAL, EXPECTED, min_snr=30, tolerances=by_name)
    assert [row.name for row in result.rows if not row.ok] == ["head"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--tolerance tail:rtol=1", "matches no tensor"),
        ("--tolerance head", "is not GLOB:NAME=VALUE"),
        ("--tolerance head:tol=1", "is not GLOB:NAME=VALUE"),
        ("--tolerance head:rtol=-1", "not a number of 0 or more"),
        ("--tolerance head:min_cosine=2", "from -1 to 1"),
        ("--max-mismatch-share 5", "from 0 to 1"),
        ("--min-snr nan", "give a number"),
        ("--exact --atol 1", "sets --rtol and --atol to 0"),
    ],
)
def test_bad_options(run, words, cause):
    status, text = run(*words.split())
    assert status == 2
    assert cause in text


@pytest.mark.parametrize(
    "option",
    [{"tolerances": ["w"]}, {"tolerances": {"bias": {"tol": 1}}}, {"include": 3}, {"atol": -1}],
)
def test_bad_keywords(option):
    with pytest.raises(ac.OptionError, match=next(iter(option))[:-1]):
        ac.diff_all(ACTUAL, EXPECTED, **option)


def test_exact_dtypes_and_missing_names(run, files, tmp_path):
    half = tmp_path / "half.npz", files[1]
    np.savez(half[0], **{n: EXPECTED[n].astype("float16") for n in ("bias", "layers.2.w")})
    assert run(paths=half)[0] == 1
    status, text = run("--ignore-missing", paths=half)
    assert status == 0
    assert "OK: 4 tensors: 2 only in expected, 1 close, 1 same" in text
    assert run("--ignore-missing", "--exact", paths=half)[0] == 1
    status, text = run("--ignore-missing", "--check-dtype", paths=half)
    assert (status, "2 of another dtype" in text) == (1, True)
    with pytest.raises(ac.OptionError, match="nothing would be compared"):
        ac.diff_all({"a": 1}, {"b": 1}, ignore_missing=True)


def test_a_close_tensor_that_is_mostly_error_gets_a_warning(run, tmp_path):
    paths = tmp_path / "zeros.npz", tmp_path / "adam.npz"
    np.savez(paths[0], exp_avg_sq=0 * ONES)
    np.savez(paths[1], exp_avg_sq=1e-10 * ONES)
    status, text = run("--atol", "1e-5", paths=paths)
    assert (status, run(paths=paths)[0]) == (0, 1)
    assert "warning: close, but under 20 dB" in text
    assert "exp_avg_sq" in json.loads(run("--json", "--atol=1", paths=paths)[1])["warnings"][0]
    assert not ac.diff_all(ACTUAL, ACTUAL).warnings


def test_a_cast_gets_a_hint():
    exact = np.float32([0.3])
    result = ac.diff_all({"w": exact.astype("float8_e4m3fn")}, {"w": exact})
    assert "gate with max_ulp=0" in str(result)


def test_a_result_is_neither_true_nor_false():
    with pytest.raises(TypeError, match=r"result\.ok"):
        bool(ac.diff_all(1, 2))


def test_globs_see_the_names_of_the_rows(files):
    pandas = pytest.importorskip("pandas")
    one, other = (pandas.DataFrame({"x": [n], "y": [1.0]}) for n in (1.0, 2.0))
    assert statuses(ac.diff_all(one, other, exclude="x")) == {"y": "same"}
    assert statuses(ac.diff_all({"a": one}, {"a": other}, include="a.x")) == {"a.x": "different"}
    listed = {"module.bias": [1.0] * 100}
    assert ac.diff_all(listed, files[1], strip_prefix="module.", include="bias*").ok
    with pytest.raises(ac.OptionError, match="nothing to compare"):
        ac.diff_all({}, {})
