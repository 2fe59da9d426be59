"""The FNUZ float8 types, against the values and the rounding of ml_dtypes."""

import json

import ml_dtypes
import numpy as np
import pytest

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.verify.formats import fnuz

pytestmark = pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e5m2fnuz"])
CODES = np.arange(256, dtype=np.uint8)


def every(name):
    return CODES.view(getattr(ml_dtypes, name))


def rungs(values):
    codes = values.view(np.uint8).astype(int)
    return np.where(codes > 128, 128 - codes, codes)


def test_every_value(backend, name):
    values = backend.run(lambda codes: fnuz._DECODE.call(name, None, codes)[0], CODES)
    np.testing.assert_array_equal(values, every(name).astype(np.float16))


def test_figures_and_steps(name):
    own = every(name)
    wide = own.astype(np.float32)
    report = ac.diff(own, wide)
    assert (report.actual_dtype, report.unequal, report.nan_mismatches) == (name, 1, 1)
    assert ac.diff(own[:127], own[1:128]).mismatches == 127
    ties = (wide[:127] + wide[1:128]) / 2
    near = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), -ties])
    rounded = near.astype(own.dtype)
    ac.assert_close(rounded, near, max_ulp=0)
    for at, code in np.random.default_rng(0).integers(0, [near.size, 128], (50, 2)):
        steps = abs(rungs(rounded)[at] - code)
        assert ac.diff(own[code : code + 1], near[at : at + 1]).max_ulp == steps
    with pytest.raises(AssertionError, match="max ULP"):
        ac.assert_close(own[127:128], wide[127:128] * 2, max_ulp=1)


def test_other_kinds_of_array(name):
    torch, da = map(pytest.importorskip, ("torch", "dask.array"))
    own, wide = every(name)[:125], every(name)[3:128].astype(np.float32)
    tensor = torch.tensor(CODES[:125]).view(getattr(torch, name))
    wanted = ac.diff(own, wide)
    assert wanted.max_ulp == 3
    for actual in tensor, da.from_array(own, 200), np.ma.array(own, mask=False):
        assert ac.diff(actual, wide) == wanted
    result = ac.diff_all({"w": tensor}, {"w": wide})
    assert result.rows[0].report == wanted
    assert name in result._repr_html_()


def test_scales_and_pairing_by_value(name, tmp_path):
    torch = pytest.importorskip("torch")
    weight = torch.tensor(CODES[:128]).view(getattr(torch, name)).reshape(8, 16)
    scales = torch.arange(1.0, 9).reshape(8, 1)
    torch.save({"a.weight": weight, "a.weight_scale": scales}, path := tmp_path / "model.pt")
    wanted = {"a.weight": weight.float() * scales}
    assert ac.diff_all(path, wanted, dequantize=True, exact=True).ok
    assert ac.diff_all({"a": weight.T}, {"b": weight.float()}, match_values=True).ok


@pytest.mark.parametrize("suffix", ["pt", "safetensors", "onnx"])
def test_files(name, suffix, tmp_path, capsys):
    torch, onnx = map(pytest.importorskip, ("torch", "onnx"))
    from safetensors.torch import save_file

    path, own = tmp_path / f"model.{suffix}", every(name).reshape(16, 16)
    tensors = {"w": torch.tensor(CODES).view(getattr(torch, name)).reshape(16, 16)}
    if suffix == "onnx":
        graph = onnx.helper.make_graph([], "g", [], [], [onnx.numpy_helper.from_array(own, "w")])
        onnx.save(onnx.helper.make_model(graph), path)
    else:
        (torch.save if suffix == "pt" else save_file)(tensors, path)
    wide = own.astype(np.float32)
    (row,) = ac.diff_all(path, {"w": wide}, equal_nan=True).rows
    assert (row.status, row.actual.dtype) == ("same", name)
    assert ac.diff_all(path, {"w": wide.T}, transpose="w", equal_nan=True).ok
    assert ac.diff_all(path, {"w": -wide}).rows[0].report.max_ulp == 254
    assert main(["check", str(path), "--json"]) == 1
    (row,) = json.loads(capsys.readouterr().out)["tensors"]
    assert (row["nan"], row["first_bad_index"], row["max"]) == (1, [8, 0], np.nanmax(wide))
