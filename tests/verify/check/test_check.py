"""`akg-compare check`, against NumPy's own casts."""

import json
import math

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import akg_compare as ac
from akg_compare import dtypes
from akg_compare.cli import main
from akg_compare.verify.check import findings
from akg_compare.verify.check.limits import TARGETS, limits_of
from akg_compare.verify.formats.checkpoint import open_checkpoint
from akg_compare.verify.formats.tensors import OpaqueTensor
from akg_compare.verify.models import streaming

FIGURES = ("nan", "inf", "min", "max", "overflow", "underflow")


@pytest.fixture
def run(capsys):
    def run(*words):
        status = main(["check", *map(str, words)])
        out, error = capsys.readouterr()
        return status, json.loads(out) if "--json" in words else out + error

    return run


def cast(values, target):
    """Returns which values overflow and which vanish, by casting them."""
    if target in dtypes.INTEGERS:
        limits, whole = np.iinfo(target), [math.trunc(each) for each in values.tolist()]
        is_outside = [not limits.min <= each <= limits.max for each in whole]
        return np.array(is_outside), (values != 0) & [each == 0 for each in whole]
    with np.errstate(all="ignore"):
        narrow = values.astype(dtypes.to_numpy(target)).astype("float64")
    return ~np.isfinite(narrow), (values != 0) & (narrow == 0)


@pytest.mark.parametrize("dtype", ["float32", "float64", *dtypes.INTEGERS])
def test_each_limit_is_where_the_cast_turns(dtype):
    is_float = dtype in dtypes.FLOATS
    for target in TARGETS:
        low, high, tiny = limits_of(dtype, target)
        if is_float:
            ends = np.array([low, high, tiny], dtype)
            with np.errstate(over="ignore"):
                values = np.r_[ends, np.nextafter(ends, -np.inf), np.nextafter(ends, np.inf)]
            values = values[np.isfinite(values)]
        else:
            near = (int(end) + step for end in (low, high) for step in (-1, 0, 1))
            limits = np.iinfo(dtype)
            values = np.array([each for each in near if limits.min <= each <= limits.max], dtype)
        if dtype == "float64" and target in ("bfloat16", *dtypes.FLOAT8):
            # ml_dtypes goes through float32, and so rounds twice. The ties are float32's too.
            ties = limits_of("float32", target)
            is_tie_safe = target == "float8_e4m3fn"
            tie = float(ties.high if is_tie_safe else np.nextafter(ties.high, np.inf))
            assert (high, tiny) == (tie if is_tie_safe else math.nextafter(tie, 0), ties.tiny)
            continue
        overflows, vanishes = cast(values, target)
        assert (overflows == ((values < low) | (values > high))).all(), target
        assert (vanishes == ((values != 0) & (abs(values) <= tiny) & is_float)).all(), target


def test_every_figure_over_blocks_of_any_order(tmp_path, run, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 4096)
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2**32, (70, 90), dtype="uint32").view("float32")
    late = np.ones((70, 90), "float32")
    late[60, 2], late[3, 80] = np.nan, -np.inf
    arrays = {"bits": bits, "late": np.asfortranarray(late), "swapped": bits.astype(">f4")}
    arrays["bfloat16"] = np.arange(2**16, dtype="uint16").view(ml_dtypes.bfloat16)
    arrays["int64"] = np.int64([5, 2**63 - 1, -(2**63), 65519, 65520, 127, 128])
    save_file({"bfloat16": arrays["bfloat16"]}, tmp_path / "a.safetensors")
    np.savez(tmp_path / "a.npz", **{n: array for n, array in arrays.items() if n != "bfloat16"})
    for target in "float16", "float8_e4m3fn", "int8":
        reports = [run(file, "--fits", target, "--json") for file in sorted(tmp_path.iterdir())]
        assert [(status, report["ok"]) for status, report in reports] == [(1, False)] * 2
        rows = {row["name"]: row for _, report in reports for row in report["tensors"]}
        for name, array in arrays.items():
            array = array if name == "int64" else array.astype("float32")
            is_bad = ~np.isfinite(array)
            finite = array[~is_bad]
            overflows, vanishes = cast(finite, target)
            is_bad[~is_bad] = overflows
            counts = np.isnan(array).sum(), np.isinf(array).sum(), overflows.sum(), vanishes.sum()
            expected = [*counts[:2], finite.min().item(), finite.max().item(), *counts[2:]]
            assert [rows[name][each] for each in FIGURES] == expected, (name, target)
            assert rows[name]["first_bad_index"] == np.argwhere(is_bad)[0].tolist(), name


def test_tensors_with_no_range_and_complex_ones(tmp_path, run):
    arrays = {"empty": np.zeros((0, 2), "float32"), "nan": np.float32([np.nan, np.inf])}
    arrays["complex"] = np.complex64([1e-9 + 1j, 1e-9j, -7e4j, complex(9e9, np.nan), np.inf])
    np.savez(tmp_path / "a.npz", **arrays, mask=np.array([True, False]))
    rows = run(tmp_path / "a.npz", "--fits", "float16", "--json")[1]["tensors"]
    assert {row["name"]: [row[each] for each in FIGURES] for row in rows} == {
        "empty": [0, 0, None, None, 0, 0],
        "nan": [1, 1, None, None, 0, 0],
        "complex": [1, 1, -7e4, 1, 1, 1],
        "mask": [0, 0, 0, 1, 0, 0],
    }


def test_the_table_has_every_failing_row_and_the_largest_of_the_rest(tmp_path, run):
    arrays = {f"w{n}": np.float32([n, -1]) for n in range(15)}
    arrays |= {"big\x1b": np.float32([0, 7e4]), "tiny": np.float32([1e-9, 0])}
    save_file(arrays, path := tmp_path / "a.safetensors")
    status, text = run(path, "--fits", "float16")
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert status == 1
    assert lines[1] == r"big\x1b overflow 0 0 1 0 0 70000 70000 at (1,) float32 (2,)"
    assert [line.split()[0] for line in lines[2:4]] == ["tiny", "w14"]
    assert lines[12:] == [
        "(6 that pass are not listed; --all lists them)",
        "FAILED: 17 tensors, cast to float16: 1 with overflow, 1 with underflow, 15 clean",
    ]
    assert run(path, "--all")[1].count("\n") == 19
    assert run(path)[0] == run(path, "--fits", "float16", "--exclude", "big*")[0] == 0


def test_all_that_is_not_checked_is_named(tmp_path, run, monkeypatch):
    save_file({"w": np.float32([1, 2])}, tmp_path / "model.safetensors")
    np.save(tmp_path / "head.npy", np.float32([np.nan]))
    status, text = run(tmp_path)
    assert (status, "--exclude): head.npy\nINCOMPLETE" in text) == (1, True)
    listing, files = open_checkpoint(tmp_path, exclude=["head.npy"])
    listing.tensors["q"] = OpaqueTensor(listing.tensors["w"].source, "F4", (16,), None)
    listing.passed_over, listing.aliases = {"args": "argparse.Namespace"}, {"tied": "w"}
    monkeypatch.setattr(findings, "open_checkpoint", lambda *_: (listing, files))
    status, text = run(tmp_path)
    assert status == 1
    assert "skipped: head.npy\nskipped entries: args (argparse.Namespace)" in text
    assert text.endswith(
        "q (no arithmetic for F4)\nINCOMPLETE: 2 tensors: 1 not checked, 1 clean\n"
    )
    assert run(tmp_path, "--exclude", "q")[0] == 0
    assert [n["name"] for n in run(tmp_path, "--include", "tied", "--json")[1]["tensors"]] == [
        "tied"
    ]


def test_scales_are_applied_on_request(tmp_path, run):
    stored = {"weight": np.int8([[1, 100], [1, 1]]), "weight_scale": np.array(1e3, "float32")}
    save_file(stored, path := tmp_path / "a.safetensors")
    status, text = run(path, "--fits", "float16")
    assert (status, "--dequantize applies them" in text) == (0, True)
    status, text = run(path, "--fits", "float16", "--dequantize")
    assert (status, "100000 at (0, 1)  scaled int8" in text) == (1, True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--fits", "half-float"], "invalid choice"),
        (["--include", "b"], "matches no tensor"),
        (["--exclude", "*"], "leaves no tensor to check"),
        (["--html", "a.npy"], "in place of data"),
    ],
)
def test_bad_options(tmp_path, run, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", np.ones(2))
    status, text = run("a.npy", *words)
    assert (status, cause in text) == (2, True)


def test_names_that_are_only_guessed_to_be_tied_are_not_listed(tmp_path, capsys):
    tensors = {
        "bert.embeddings.word_embeddings.weight": np.float32([np.nan]),
        "b": np.ones(1, "f4"),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert ac.open_tensors(tmp_path).keys() == tensors.keys()
    assert main(["check", str(tmp_path), "--exclude", "*word_embeddings*"]) == 0
    assert "OK: 1 tensor" in capsys.readouterr().out
