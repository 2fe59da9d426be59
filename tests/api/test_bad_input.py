"""Bad input gets the matching error, which names the operand, and `out` stays as it was."""

import decimal
import math
import re

import numpy as np
import pytest

import akg_compare as ac
from tests import oracle
from tests.strict import fuse

X = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.mark.parametrize(
    ("error", "built_in"),
    [
        (ac.ShapeError, ValueError),
        (ac.DTypeError, TypeError),
        (ac.DivisionByZeroError, ZeroDivisionError),
        (ac.UndeterminedError, ValueError),
        (ac.TargetError, RuntimeError),
        (ac.FormatError, ValueError),
        (ac.OptionError, ValueError),
        (ac.ScalarOverflowError, OverflowError),
        (ac.TraceError, TypeError),
    ],
)
def test_each_error_is_ours_and_a_built_in(error, built_in):
    assert issubclass(error, ac.Error)
    assert issubclass(error, built_in)


def test_shapes_that_do_not_broadcast_name_both_operands():
    with pytest.raises(ac.ShapeError, match=r"input1.*\(2, 3\).*input2.*\(2,\)"):
        ac.less(X, X[:, 0])
    with pytest.raises(ac.ShapeError, match=r"mask.*\(2,\).*input1.*\(2, 3\)"):
        ac.where([True, False], X, 0)
    with pytest.raises(ac.ShapeError, match=r"image.*\(2, 3\).*bound.*\(2,\)"):
        fuse(lambda image, bound: image + 1 < bound)(X, bound=X[:, 0])
    with pytest.raises(ac.ShapeError, match=r"actual.*\(2, 3\).*expected.*\(3,\)"):
        ac.diff(X, X[0])


def test_a_good_call_leaves_no_plan_that_a_bad_one_of_the_same_size_could_use():
    ac.less(X, X, out=np.zeros((2, 3), bool))
    ac.less(X, X)
    with pytest.raises(ac.ShapeError):
        ac.less(X, X.reshape(3, 2))
    with pytest.raises(ac.ShapeError):
        ac.less(X, X, out=np.zeros((3, 2), bool))


@pytest.mark.parametrize(
    "operand",
    [
        np.array([1], object),
        np.zeros(1, "longdouble"),
        np.zeros(1, "V2"),
        np.zeros(1, [("a", "f4")]),
        np.zeros(1, "float8_e8m0fnu"),
        "1.5",
        None,
        {1: 2},
        [1, None],
        [2**70],
        decimal.Decimal(1),
    ],
    ids=repr,
)
def test_an_unsupported_operand_is_named_beside_the_supported_dtypes(operand):
    with pytest.raises(ac.DTypeError, match="input2") as caught:
        ac.less(X, operand)
    assert set(oracle.DTYPES) <= set(re.findall(r"\w+", str(caught.value)))
    with pytest.raises(ac.DTypeError, match="expected"):
        ac.diff(np.zeros(np.shape(operand)), operand)


@pytest.mark.parametrize("dtype", ["U1", "S1", "datetime64[s]", "timedelta64[s]"])
def test_text_and_times_beside_floats_are_named(dtype):
    with pytest.raises(ac.DTypeError, match="input2"):
        ac.less(X, np.zeros(1, dtype))
    with pytest.raises(ac.DTypeError, match="expected"):
        ac.diff(np.zeros(1), np.zeros(1, dtype))


@pytest.mark.parametrize(
    ("operand", "word"),
    [
        ([[np.ma.masked_less(X[0], 2)]], "nulls"),
        ([[1, 2], [3]], "ragged"),
    ],
    ids=["masked in nested lists", "ragged"],
)
def test_masked_and_ragged_operands_are_refused(operand, word):
    ac.less(X, X)
    with pytest.raises(ac.DTypeError, match=f"input1.*{word}"):
        ac.less(operand, X)
    with pytest.raises(ac.DTypeError, match=word):
        fuse(lambda x: x < operand)(X)


def test_a_sparse_matrix_is_refused():
    sparse = pytest.importorskip("scipy.sparse")
    with pytest.raises(ac.DTypeError, match=r"input1.*sparse"):
        ac.less(sparse.csr_array(X), 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ac.subtract([True], [False]), ac.DTypeError, "logical_xor"),
        (lambda: ac.negative([True]), ac.DTypeError, "logical_not"),
        (lambda: ac.add(X, X.astype("float8_e5m2")), ac.DTypeError, "input2.*astype"),
        (lambda: ac.divide(X, 1j, "floor"), ac.DTypeError, "complex"),
        (lambda: ac.divide(X, X, "round"), ac.OptionError, "rounding_mode.*'trunc'"),
        (lambda: ac.equal(X, X, tolerance=-1.0), ac.OptionError, "tolerance"),
        (lambda: ac.equal(X, X, tolerance=math.nan), ac.OptionError, "tolerance"),
        (lambda: ac.equal(X, X, tolerance=1j), ac.DTypeError, "tolerance"),
        (lambda: ac.isclose(X, X, rtol="tight"), ac.DTypeError, "rtol"),
        (lambda: ac.less(X, X, dtype="text"), ac.DTypeError, "dtype"),
        (lambda: ac.less(X, X, dtype=["int8"]), ac.Error, "dtype"),
        (lambda: ac.astype(X, "float8_e5m2"), ac.DTypeError, "inputs only"),
        (lambda: ac.astype(X, None), ac.DTypeError, "dtype"),
        (lambda: ac.less(X, 10**400), OverflowError, "input2"),
        (lambda: ac.clip(np.uint8([1]), 300, None), OverflowError, r"\blow\b"),
        (lambda: ac.count(X, axis=2), ac.ShapeError, "axis"),
        (lambda: ac.count(X, axis=(0, -2)), ac.ShapeError, "axis"),
        (lambda: ac.count(X, axis=1.0), ac.DTypeError, "axis"),
        (lambda: ac.count(X, axis="rows"), ac.DTypeError, "axis"),
        (lambda: ac.diff(X, X, rtol=-1), ac.OptionError, "rtol"),
        (lambda: ac.diff(X, X, atol=math.nan), ac.OptionError, "atol"),
        (lambda: fuse(3), ac.DTypeError, "function"),
    ],
)
def test_options_and_operators_that_do_not_apply(call, error, message):
    with pytest.raises(error, match=message):
        call()


def read_only():
    out = np.ones((2, 3), bool)
    out.flags.writeable = False
    return out


@pytest.mark.parametrize(
    ("out", "error"),
    [
        (np.ones((3, 2), bool), ac.ShapeError),
        (np.ones(3, bool), ac.ShapeError),
        (np.ones((4, 2, 3), bool), ac.ShapeError),
        (np.ones((2, 3), "uint8"), ac.DTypeError),
        (np.ones((2, 3), "U1"), ac.DTypeError),
        (read_only(), ac.ShapeError),
        (np.lib.stride_tricks.as_strided(np.ones(4, bool), (2, 3), (1, 1)), ac.ShapeError),
        ([[True] * 3] * 2, ac.DTypeError),
        (True, ac.DTypeError),
    ],
)
def test_a_wrong_out_is_refused_and_untouched(out, error):
    ac.less(X, X, out=np.zeros((2, 3), bool))
    before = np.array(out)
    with pytest.raises(error, match=r"\bout\b"):
        ac.less(X, X, out=out)
    assert np.array_equal(out, before)


def test_out_is_refused_for_a_tuple():
    with pytest.raises(ac.DTypeError, match="tuple"):
        fuse(lambda x: (x, x))(X, out=X.copy())


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda a, out: ac.add(a, a[:7], out=out), ac.ShapeError),
        (lambda a, out: ac.add(a, 2**31, out=out), OverflowError),
        (lambda a, out: ac.divide(a, a, "floor", out=out), ac.DivisionByZeroError),
        (lambda a, out: fuse(lambda x, n: x + 1 // n)(a, 0, out=out), ac.DivisionByZeroError),
    ],
)
def test_a_call_that_fails_leaves_out_untouched(call, error):
    a, out = np.arange(300_000, dtype="int32")[::-1].copy(), np.full(300_000, -5, "int32")
    ac.add(a, 1, out=a.copy())
    with pytest.raises(error):
        call(a, out)
    assert (out == -5).all()


def test_a_broadcast_too_large_for_memory_names_both_operands():
    column, row = np.zeros((2**23, 1), "int8"), np.zeros(2**23, "int8")
    with pytest.raises(MemoryError, match=r"input1.*8388608, 1.*input2.*8388608,"):
        ac.less(column, row)


def test_a_broadcast_past_64_bits_is_refused():
    row = np.broadcast_to(np.int8(0), 2**40)
    with pytest.raises((ac.ShapeError, MemoryError), match=r"a of.*b of"):
        fuse(lambda a, b: ac.count(a < b))(row[:, None], row)
