"""`infer` against the shapes and dtypes that NumPy gives at real sizes."""

import itertools

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.ir.shapes import dims
from akg_compare.runtime import cache
from tests import oracle
from tests.strict import fuse

N, M = ac.dim("n"), ac.dim("m")
IMAGE, BOUND = ac.Spec(("n", "m", 3), "uint8"), ac.Spec((3,), "int16")
ROWS, OTHER_ROWS = ac.Spec(("n", 4), "float16"), ac.Spec(("m", 1), "int32")

CASES = {
    "broadcast": (lambda ops, a, b: ops.less(a, b), IMAGE, BOUND),
    "two symbols": (lambda ops, a, b: ops.add(a, b), ROWS, OTHER_ROWS),
    "weak scalar": (lambda ops, a, b: ops.multiply(a, b), ROWS, 2.5),
    "scalar widens": (lambda ops, a, b: ops.multiply(a, b), IMAGE, 1j),
    "scalars alone": (lambda ops, a, b: ops.less(a, b), 1, 2.5),
    "true division": (lambda ops, a, b: ops.divide(a, b), IMAGE, BOUND),
    "whole division": (lambda ops, a, b: ops.divide(a, b, rounding_mode="floor"), IMAGE, BOUND),
    "axis": (lambda ops, a, b: ops.all(ops.less(a, b), axis=-1), IMAGE, BOUND),
    "kept axes": (lambda ops, a: ops.count(a, axis=(0, 2), keepdims=True), IMAGE),
    "no axes": (lambda ops, a: ops.count(a, axis=()), IMAGE),
    "bits": (lambda ops, a, b: ops.packbits(ops.less(a, b)), IMAGE, BOUND),
    "reduced operand": (lambda ops, a: ops.less(a, ops.count(a, axis=0)), ROWS),
    "expression": (lambda ops, a, b: ops.less(a, b), ROWS, ac.Spec((2 * N + 1, 1, 1), "int8")),
}


def sized(spec, sizes):
    return tuple(dims.evaluate(size, sizes) for size in spec.shape)


@pytest.mark.parametrize("case", CASES)
def test_the_spec_is_numpys_at_every_size(case):
    steps, *specs = CASES[case]
    inferred = ac.infer(lambda *operands: steps(ac, *operands), *specs)
    for n, m in itertools.product((0, 1, 2, 5), repeat=2):
        sizes = {"n": n, "m": m}
        operands = [
            np.ones(sized(each, sizes), each.dtype) if isinstance(each, ac.Spec) else each
            for each in specs
        ]
        try:
            expected = np.asarray(steps(oracle, *operands))
        except ValueError:
            with pytest.raises(ac.ShapeError):
                sized(inferred, sizes)
        else:
            assert (sized(inferred, sizes), inferred.dtype) == (expected.shape, expected.dtype.name)


def test_options_keywords_and_tuples():
    assert ac.infer(ac.less, IMAGE, 1, dtype="float16") == ac.Spec((N, M, 3), "float16")
    assert ac.infer(ac.less, IMAGE, input2=BOUND) == ac.Spec((N, M, 3), "bool")
    both = ac.infer(fuse(lambda x: (x > 0, ac.count(x))), ROWS)
    assert both == (ac.Spec((N, 4), "bool"), ac.Spec((), "int64"))


def test_nothing_is_compiled(monkeypatch):
    monkeypatch.delattr(cache, "fetch")
    assert ac.infer(ac.isclose, ROWS, OTHER_ROWS).dtype == "bool"


def test_a_slice_of_the_result_needs_only_the_named_slices():
    def steps(ops, x, row, column):
        return ops.count(ops.less(ops.add(x, row), column), axis=1)

    rng = np.random.default_rng(0)
    operands = [rng.integers(0, 9, shape) for shape in ((6, 5, 4), (4,), (6, 1, 1))]
    specs = [ac.Spec(each.shape, each.dtype) for each in operands]
    inferred = ac.infer(lambda *each: steps(ac, *each), *specs)
    assert [inferred.input_axes(axis) for axis in (0, 1)] == [(0, None, 0), (2, 0, None)]
    index = np.s_[1:4, ::2]
    parts = [x[part] for x, part in zip(operands, inferred.input_slices(index), strict=True)]
    np.testing.assert_array_equal(steps(oracle, *parts), steps(oracle, *operands)[index])


@pytest.mark.parametrize(
    "function",
    [ac.packbits, lambda x: x < ac.count(x, axis=0), lambda x: x < ac.count(x, axis=1)],
    ids=["packed", "also reduced", "feeds two axes"],
)
def test_an_axis_that_slicing_cannot_pass_is_refused(function):
    inferred = ac.infer(function, ac.Spec((4, 4), "int8"))
    with pytest.raises(ac.ShapeError, match="axis 0 of the output does not follow"):
        inferred.input_slices(np.s_[:1])


TABLE = np.ones(4)


@pytest.mark.parametrize(
    ("error", "message", "function", "specs"),
    [
        (ac.DTypeError, "function is a str", "less", (ROWS, ROWS)),
        (ac.DTypeError, "spec 2 is a str", ac.less, (ROWS, "float32")),
        (ac.DTypeError, "spec 2 is a tuple", ac.less, (ROWS, (4,))),
        (ac.DTypeError, "do not fit less.*input2", ac.less, (ROWS,)),
        (ac.DTypeError, "diff can be tuned", ac.diff, (ROWS, ROWS)),
        (ac.TraceError, "spec 2 is used as an option", ac.count, (ROWS, 0)),
        (ac.TraceError, "not among the specs", lambda x: x < TABLE, (ROWS,)),
        (ac.ShapeError, "input1 .* input2 .* do not broadcast", ac.less, (ROWS, BOUND)),
        (ac.UndeterminedError, "array_equal", ac.array_equal, (ROWS, ac.Spec((M, 4), "int8"))),
    ],
)
@pytest.mark.parametrize("entry", [ac.infer, ac.compile])
def test_bad_arguments(entry, error, message, function, specs):
    with pytest.raises(error, match=message):
        entry(function, *specs)
