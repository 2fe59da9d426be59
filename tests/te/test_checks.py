"""A user's TE makes each check whatever the size of its output, and names the first fault."""

import numpy as np
import pytest
import tvm
from tvm import te

import akg_compare as ac
from akg_compare.schedules import schedule
from tests import te_builds
from tests.strict import fuse

GOOD = np.int32([[1, 2], [2, 1]])


def zeros(*shape):
    return np.zeros(shape, "int32")


# A function, an input that it does not take, the shape of the output then, and the error.
CASES = {
    "index": (lambda x: x[:, 1], zeros(0, 1), (0,), ac.BoundsError),
    "squeeze": (lambda x: x[:, :-1].squeeze(1), zeros(0, 3), (0,), ac.ShapeError),
    "max": (lambda x: x.max(1), zeros(0, 0), (0,), ac.ShapeError),
    "sliced clash": (lambda x: (x[0] + x[:, 0])[:0], zeros(2, 3), (0,), ac.ShapeError),
    "fixed clash": (lambda x: (x[0] + np.arange(2))[1:], zeros(2, 3), (1,), ac.ShapeError),
    "joined divisor": (
        lambda x: np.concatenate([8 // x, x])[:0],
        zeros(2, 2),
        (0, 2),
        ac.DivisionByZeroError,
    ),
    "divisor in a mask": (lambda x: x[8 // x > 4], GOOD - 1, (3,), ac.DivisionByZeroError),
    "divisor in an empty mask": (lambda x: x[8 // x > 99], GOOD - 1, (0,), ac.DivisionByZeroError),
    "bin": (lambda x: np.bincount(x[0]), GOOD * 9 - 10, (0,), ac.BinError),
    "mask's size": (lambda x: x[0][x[:, 0] > 0], zeros(3, 2), (0,), ac.ShapeError),
}


def scheduled(function):
    return tvm.tirx.build(schedule(function), "llvm")


@pytest.mark.parametrize(
    ("name", "build"),
    [(name, build) for name in CASES for build in (te_builds.unscheduled, scheduled)]
    + [("index", te_builds.fully_inlined)],
)
def test_a_check_holds_for_any_output(name, build):
    function, bad, shape, error = CASES[name]
    x = te.placeholder((te.var("n", "int64"), te.var("m", "int64")), "int32")
    module, expected = build(te.create_prim_func([x, fuse(function)(x)])), function(GOOD)
    out = np.full_like(expected, -1)
    te_builds.call(module, [GOOD], [out])
    assert np.array_equal(out, expected)
    with pytest.raises(error):
        te_builds.call(module, [bad], [np.zeros(shape, out.dtype)])


def test_a_later_operator_keeps_the_checks_of_a_selection_that_it_takes_apart():
    x = te.placeholder((te.var("n", "int64"),), "int32")
    total = ac.sum(ac.filter(x, ac.greater(ac.divide(8, x, rounding_mode="floor"), 4)))
    module, out = te_builds.unscheduled(te.create_prim_func([x, total])), np.zeros((), "int64")
    te_builds.call(module, [np.int32([1, 2, 1])], [out])
    assert out == 2
    with pytest.raises(ac.DivisionByZeroError):
        te_builds.call(module, [np.int32([1, 0])], [out])
