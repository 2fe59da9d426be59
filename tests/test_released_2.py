"""What users stored with the second release still opens, and gives the same answers."""

import inspect
import json
import pickle
import pickletools
import platform
import re
import shutil
from pathlib import Path

import dask
import numpy as np
import pytest
import safetensors.numpy
import torch

import akg_compare as ac
from akg_compare import stored as stored_names
from akg_compare.runtime import records, settings, targets
from akg_compare.schedules import schedule
from tests.fixtures.released_2 import program
from tests.fixtures.released_2.program import LABELS, X
from tests.oracle import assert_same
from tests.plans import steps_of
from tests.processes import run_python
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
        # One that had to be given may gain a default, as for `fuse(strict=True)`.
        bare = (each.replace(annotation=each.empty) for each in parameters)
        now = [each.name if each.name in released else str(each) for each in bare]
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


def globals_in(value):
    """Returns the module and the name of each class or function of ours in a new pickle."""
    opcodes = pickletools.genops(pickle.dumps(value, 3))
    found = {tuple(names.split()) for opcode, names, _ in opcodes if opcode.name == "GLOBAL"}
    return {(module, name) for module, name in found if module.startswith("akg_compare")}


STABLE = {f"akg_compare{n}" for n in ("", ".errors", ".schedules", ".stored", ".testing")}


def test_new_pickles_name_no_file_that_may_move():
    objects = unpickled()
    if platform.machine() != "x86_64":
        del objects["kernel"]
    found = globals_in(objects)
    assert {("akg_compare", "Spec"), ("akg_compare", "less"), ("akg_compare.stored", "Row")} < found
    assert [pair for pair in found if pair[0] not in STABLE] == []


def test_nor_does_a_result_with_a_baseline_and_a_mask():
    exact = np.arange(1.0, 13).reshape(3, 4)
    given = {"baseline": {"a": exact + 0.01}, "where": np.array([True, True, False])}
    result = ac.diff_all({"a": exact + 1}, {"a": exact}, **given)
    summary = result.summary()
    assert [pair for pair in globals_in(result) if pair[0] not in STABLE] == []
    assert pickle.loads(pickle.dumps(result)).summary() == summary


def test_a_result_has_its_public_name_though_its_class_was_never_asked_for():
    code = """import pickle, numpy as np, akg_compare as ac
try:
    ac.assert_close(np.zeros(2), np.ones(2))
except AssertionError as error:
    print(pickle.dumps(error.result, 3).hex())"""
    written = bytes.fromhex(run_python(code))
    modules = {each.decode() for each in re.findall(rb"c(akg_compare[\w.]*)\n", written)}
    assert modules == {"akg_compare", "akg_compare.stored"}


def test_every_stored_name_leads_somewhere():
    for name in stored_names.PARTS:
        assert getattr(stored_names, name).__qualname__ == name


def test_no_old_module_exists_until_a_pickle_asks():
    code = "import sys, akg_compare; print([n for n in sys.modules if n.startswith(NAMES)])"
    names = tuple(f"akg_compare.{name}" for name in ("released", "core", "diffing", "trace"))
    assert run_python(code.replace("NAMES", repr(names))) == "[]"


def test_pickled_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    safetensors.numpy.save_file({"a": X}, "a.safetensors")
    old = pickle.loads((FIXTURES / "files.pickle").read_bytes())
    for each in (old, pickle.loads(pickle.dumps(old))):
        assert_same(each["mapping"]["a"], X)
        assert each["info"].shape == X.shape
        assert each["result"].to_dict()["read"] == ["a.safetensors"]
        assert each["matched"].to_dict()["matched"][0]["expected"] == "b"
    assert [pair for pair in globals_in(old) if pair[0] not in STABLE] == []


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
