"""What users stored with the second release still opens, and gives the same answers."""

import inspect
import json
import pickle
import re
import shutil
from pathlib import Path

import dask
import numpy as np
import pytest
import torch

import akg_compare as ac
from akg_compare.runtime import records, settings, targets
from akg_compare.schedules import schedule
from tests.fixtures.released_2 import program
from tests.fixtures.released_2.program import LABELS, X
from tests.oracle import assert_same
from tests.plans import steps_of
from tests.test_released import on_x86

FIXTURES = Path(program.__file__).parent


def unpickled(protocol=5):
    return pickle.loads((FIXTURES / f"objects-{protocol}.pickle").read_bytes())


def check_summary(call):
    x = np.vstack([X, X[::-1] * 2])
    for got, wanted in zip(call(x, LABELS), program.summary(x, LABELS, 0.25), strict=True):
        np.testing.assert_allclose(np.asarray(got), wanted, rtol=1e-6, strict=True)


def test_every_function_keeps_its_parameters():
    for name, released in json.loads((FIXTURES / "signatures.json").read_text()).items():
        parameters = inspect.signature(getattr(ac, name)).parameters.values()
        now = [str(each.replace(annotation=each.empty)) for each in parameters]
        assert [each for each in now if each in released] == released, name


@pytest.mark.parametrize("protocol", [1, 5])
def test_pickled_names_and_values(protocol):
    old, n = unpickled(protocol), ac.dim("n")
    assert all(value is getattr(ac, name) for name, value in old["public"].items())
    assert all(value is getattr(ac.testing, name) for name, value in old["testing"].items())
    assert old["schedule"] is schedule
    assert (old["spec"], old["relation"]) == (ac.Spec(("n", 3), "float32"), n < 4)
    assert old["dim"].evaluate({"n": 20}) == 3
    with old["assumption"]:
        assert ac.less(n, 5) is True
    assert old["inferred"].input_axes(1) == (1, 0)
    assert old["inferred view"].shape[0] == 3
    assert old["change"](X).shape == (4, 1, 3)
    assert old["tuned"].speedup == 2
    kinds = ac.ShapeError, np.exceptions.AxisError, ac.TraceError, ZeroDivisionError, AssertionError
    assert [isinstance(*pair) for pair in zip(old["errors"], kinds, strict=True)] == [True] * 5


@pytest.mark.parametrize("protocol", [1, 5])
def test_pickled_reports_and_results(protocol):
    old, (reference, *_, batch) = unpickled(protocol), program.models()
    fresh = ac.diff(X, X + (X == 7))
    assert (old["report"].to_dict(), str(old["report"])) == (fresh.to_dict(), str(fresh))
    fresh = ac.diff_all({"a": X, "b": X, "c": X}, {"a": X, "b": X + 1, "d": X})
    assert not old["result"].ok
    assert old["result"].to_dict() == fresh.to_dict()
    assert str(old["result"]) == str(fresh)
    assert old["layers"].first_divergence == "1"
    assert old["recording"]["2"].equal(reference(batch))


def test_pickled_functions():
    old = unpickled()
    assert (old["complex"].real, old["complex"].imag) == (1, 2)
    assert_same(old["fused"](X, 2), X[X > 2])
    assert_same(old["fused operator"](X, 4), X < 4)


def test_pickled_dask_arrays():
    version, stored = pickle.loads((FIXTURES / "dask.pickle").read_bytes())
    modules = [each.decode() for each in re.findall(rb"akg_compare(?:\.[a-z_]+)+", stored)]
    assert [__import__(each) for each in modules] == [ac] * len(modules) != []
    # Dask does not promise to open its own pickles of another release.
    if dask.__version__ == version:
        mask, flat = X > 0, X.ravel()
        wanted = [X < 1, mask.sum(0), X.sum(dtype="float64").astype("float32"), X.argmax()]
        wanted += np.packbits(mask, bitorder="little"), np.bincount(LABELS), flat[flat > 0.25]
        for got, each in zip(dask.compute(*pickle.loads(stored)), wanted, strict=True):
            assert_same(got, each)


@on_x86
def test_a_pickled_kernel_and_an_export(tmp_path):
    shutil.unpack_archive(FIXTURES / "export.zip", tmp_path / "old")
    pickled, loaded = unpickled()["kernel"], ac.load(tmp_path / "old")
    again = pickle.loads(pickle.dumps(pickled)), ac.load(loaded.export(tmp_path / "new"))
    for kernel in (pickled, loaded, *again):
        check_summary(lambda *given, kernel=kernel: kernel(*given, 0.25))


def test_a_saved_torch_program():
    module = torch.export.load(FIXTURES / "saved.pt2").module()
    check_summary(lambda *given: module(*map(torch.from_numpy, given)))


def test_a_recording():
    reference, port, batch = program.models()
    with ac.record(reference) as same, ac.record(port) as other:
        reference(batch), port(batch)
    assert ac.diff_all(same, FIXTURES / "recording.safetensors").ok
    assert ac.diff_all(other, FIXTURES / "recording.safetensors").first_divergence == "1"


@pytest.mark.parametrize("name", program.TUNED)
def test_a_tuning_record_finds_its_kernel(name, own_home):
    shutil.copytree(FIXTURES / "tuning", settings.tuning_folder())
    for step in steps_of(*program.TUNED[name]):
        found = records.choices_for(step.signature, targets.named("x86-64"), step.elements)
        assert found == {"grain": 24576}
