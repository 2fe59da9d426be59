"""Calls one fused object several times, and compares each call with the plain function's."""

import warnings

import numpy as np

import akg_compare as ac
from akg_compare.ir.plan.encoding import UnsoundError
from tests.frontend.programs.writing import plainly
from tests.strict import fuse


def verdicts(program):
    """Yields a word for each call, and what there is to say of it."""
    function = program.function()
    fused = fuse(function)
    for call in program.calls:
        (theirs, their_memory), (ours, our_memory) = map(call.arguments, [program.library] * 2)
        expected = plainly(function, theirs)
        try:
            with warnings.catch_warnings(action="ignore"):
                actual = fused(*ours)
        except Exception as error:
            yield _of_an_error(error, expected), f"{call}\n{error!r}"
            continue
        try:
            assert not isinstance(expected, Exception), f"it should raise {expected!r}"
            rounds = "sum" in program.source or "mean" in program.source
            for got, wanted in zip((*actual, *our_memory), (*expected, *their_memory), strict=True):
                _assert_alike(got, wanted, rounds)
        except AssertionError as error:
            yield "wrong", f"{call}\n{error}"
        else:
            yield "same", ""


def _of_an_error(error, expected):
    if isinstance(error, UnsoundError):
        return "wrong"
    if isinstance(expected, Exception):
        return "raised"
    # NumPy lets an empty mask select from any array, and we do not.
    is_empty_mask = isinstance(error, ac.ShapeError) and "mask" in str(error)
    # Any other error would blame arguments that the library takes.
    return "refused" if isinstance(error, ac.TraceError) or is_empty_mask else "wrong"


def _assert_alike(got, wanted, rounds):
    if type(wanted).__module__ == "torch":
        assert type(got) is type(wanted), f"{got!r} for {wanted!r}"
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{got!r} for {wanted!r}"
    if rounds and wanted.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)
    else:
        np.testing.assert_array_equal(got, wanted)
        assert got.dtype != bool or got.view("uint8").max(initial=0) < 2, "a bool is not 0 or 1"
