"""Errors reach the caller of a scheduled function, though TVM drops those of a parallel loop."""

import numpy as np
import pytest
import tvm
from tvm import te

import akg_compare as ac
from akg_compare.schedules import schedule
from tests import processes, te_builds
from tests.strict import fuse

GOOD = np.arange(1, 70_001, dtype="int32").reshape(-1, 2) % 7 + 1
ZEROED = np.where(np.arange(70_000).reshape(-1, 2) == 69_990, 0, GOOD)
# A NumPy function, an input that it takes, one that it does not, and the error.
CASES = {
    "divisor": (lambda x: 100 // x, GOOD, ZEROED, ac.DivisionByZeroError),
    "summed divisor": (lambda x: (100 // x).sum(1), GOOD, ZEROED, ac.DivisionByZeroError),
    "index": (lambda x: x[:, 0][x - 1], GOOD, GOOD * 70_000, ac.BoundsError),
    "column": (lambda x: x[:, 1] * 0.5, GOOD, GOOD[:, :1], ac.BoundsError),
    "argmax": (lambda x: x.argmax(1), GOOD, GOOD[:, :0], ac.ShapeError),
    "float max": (lambda x: (x * 0.5).max(1), GOOD, GOOD[:, :0], ac.ShapeError),
    "selected divisor": (lambda x: 100 // x[x != 3], GOOD, ZEROED, ac.DivisionByZeroError),
    "left-out divisor": (lambda x: 100 // x[x != 0], ZEROED, GOOD, ac.ShapeError),
    "squeeze": (lambda x: x.squeeze(1), GOOD[:, :1], GOOD, ac.ShapeError),
    "sliced clash": (lambda x: (x[0] + x[:, 0])[1:].sum(), GOOD[:2], GOOD, ac.ShapeError),
    "joined clash": (
        lambda x: np.hstack([x[0] + x[:, 0], x[0]]).sum(),
        GOOD[:2],
        GOOD,
        ac.ShapeError,
    ),
    "where": (lambda x: x[0].sum(where=x[:, 0] > 2), GOOD[:2], GOOD[:, :1], ac.ShapeError),
}


def scheduled(function):
    x = te.placeholder((te.var("n", "int64"), te.var("m", "int64")), "int32")
    return schedule(te.create_prim_func([x, fuse(function)(x)]))


def check_errors():
    for name, (function, good, bad, error) in CASES.items():
        module, expected = tvm.tirx.build(scheduled(function), "llvm"), function(good)
        out = np.zeros_like(expected)
        te_builds.call(module, [good], [out])
        assert np.array_equal(out, expected), name
        with pytest.raises(error):
            te_builds.call(module, [bad], [out])


@pytest.mark.parametrize("threads", [1, 2])
def test_an_error_keeps_its_class_on_any_threads(threads):
    code = f"import sys; sys.modules['torch'] = None; from {__name__} import *; check_errors()"
    processes.run_python(code, TVM_NUM_THREADS=threads)


@pytest.mark.parametrize("name", ["column", "argmax", "float max"])
def test_a_check_of_sizes_costs_no_threads(name):
    text = scheduled(CASES[name][0]).script()
    assert text.rindex("raise_") < text.index("T.parallel")


def test_a_compiled_squeeze_checks_its_size_too():
    kernel = ac.compile(lambda x: x.squeeze(1), ac.Spec(("n", "m"), "int32"))
    assert np.array_equal(kernel(GOOD[:, :1]), GOOD[:, 0])
    with pytest.raises(ac.ShapeError):
        kernel(GOOD)
