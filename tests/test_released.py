"""What users wrote or stored with the first release still works."""

import inspect
import json
import pickle
import platform
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.runtime import records, settings, targets
from akg_compare.schedules import schedule
from tests.fixtures.released import program
from tests.oracle import assert_same
from tests.plans import steps_of
from tests.processes import run_python

FIXTURES = Path(program.__file__).parent
X = np.arange(12, dtype="float32").reshape(4, 3)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="runs stored x86-64 code")


def unpickled(protocol):
    return pickle.loads((FIXTURES / f"objects-{protocol}.pickle").read_bytes())


def check_mixed(kernel):
    rng = np.random.default_rng(0)
    for a, b in [rng.normal(size=(2, 5, 7)), (rng.normal(size=(900, 700)).T, np.zeros((700, 900)))]:
        below = a < b + 2 * -1
        bits = np.packbits(below, bitorder="little")
        expected = below, below.sum(0), np.all(a < below.sum()), bits
        for result, wanted in zip(kernel(a, b, -1), expected, strict=True):
            assert_same(result, wanted)


def test_a_program_prints_what_it_did(capsys):
    runpy.run_path(program.__file__, run_name="__main__")
    printed, released = capsys.readouterr().out, (FIXTURES / "program.txt").read_text()
    # A report has gained fields at its end, and lines.
    printed = re.sub(r", 'mean_abs'.*(?=})|  (worst|error|SNR):.*\n", "", printed)
    assert printed == released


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
    assert set(old["public"]) <= set(ac.__all__)
    assert old["schedule"] is schedule
    assert old["spec"] == ac.Spec(("n", 3), "float32")
    assert old["dim"].evaluate({"n": 20}) == 3
    assert old["relation"] == (n < 4)
    with old["assumption"]:
        assert ac.less(n, 5) is True
    assert old["inferred"].input_axes(1) == (1, 0)
    assert old["change"](X).shape == (3, 1, 4)
    stored, fresh = (each.to_dict() for each in (old["report"], ac.diff(X, X + (X == 5))))
    known = list(fresh)[: list(fresh).index("mean_abs")]
    assert [stored[name] for name in known] == [fresh[name] for name in known]
    assert (stored["snr_db"], stored["worst_index"]) == ("nan", None)
    assert "SNR" not in str(old["report"])
    assert old["tuned"].speedup == 2
    kinds = ac.ShapeError, np.exceptions.AxisError, ac.TraceError
    assert [isinstance(*pair) for pair in zip(old["errors"], kinds, strict=True)] == [True] * 3
    assert str(old["errors"][1]).startswith("axis 5 is out of range")


def test_pickled_functions_and_dask_tasks():
    old = unpickled(5)
    counting, packing = old["tasks"]
    assert (old["complex"].real, old["complex"].imag) == (1, 2)
    assert old["fused"](X, 2, 9.0) == counting(X, 2, 9.0) == 7
    assert_same(old["fused operator"](X, 4), X < 4)
    assert_same(packing(X < 4), np.packbits(X < 4, bitorder="little"))


@on_x86
def test_a_pickled_kernel_runs_and_pickles_again():
    kernel = unpickled(5)["kernel"]
    check_mixed(kernel)
    check_mixed(pickle.loads(pickle.dumps(kernel)))


@on_x86
def test_an_export_runs_and_exports_again(tmp_path):
    shutil.unpack_archive(FIXTURES / "export.zip", tmp_path / "old")
    kernel = ac.load(tmp_path / "old")
    check_mixed(kernel)
    check_mixed(ac.load(kernel.export(tmp_path / "new")))


@pytest.mark.parametrize("name", program.TUNED)
def test_a_tuning_record_finds_its_kernel(name, own_home):
    shutil.copytree(FIXTURES / "tuning", settings.tuning_folder())
    for step in steps_of(*program.TUNED[name], *(0.0, 0.0) * (name == "diff")):
        found = records.choices_for(step.signature, targets.named("x86-64"), step.elements)
        assert found == {"grain": 24576}


def test_looking_through_every_module_does_not_import_tvm():
    code = "import pickle, sys, akg_compare; pickle.whichmodule(..., 'nowhere')"
    assert run_python(f"{code}; print('tvm' in sys.modules)") == "False"
