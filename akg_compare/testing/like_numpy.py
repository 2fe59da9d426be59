"""`assert_allclose` and `assert_array_equal`, as `numpy.testing` has them."""

import math

import numpy as np

from akg_compare import dtypes
from akg_compare.api.extension import Array
from akg_compare.forks import no_fork
from akg_compare.testing import rules
from akg_compare.testing.verdict import Case, passes

_CLOSE, _EQUAL = rules.Closeness(rules.by_numpy), rules.Closeness(rules.exactly)
# Other subclasses, such as masked arrays, and other packages' dtypes bring rules of their own.
_PLAIN_ARRAYS = (np.ndarray, np.memmap)
_NAMES = ("bool", *dtypes.INTEGERS, "float16", "float32", "float64", *dtypes.COMPLEX)
_DTYPES = {np.dtype(name).newbyteorder(order) for name in _NAMES for order in ("<", ">")}
_NON_FINITE = ("nan location mismatch", "inf location mismatch", "inf values mismatch")
_TOLERANCES = (float, int, np.float16, np.float32, np.float64)


def assert_allclose(
    actual: Array,
    desired: Array,
    rtol: float = 1e-7,
    atol: float = 0,
    equal_nan: bool = True,
    err_msg: str = "",
    verbose: bool = True,
    *,
    strict: bool = False,
) -> None:
    """Do as `numpy.testing.assert_allclose` does, in one pass, and say where a failure is.

    The arguments and the verdict are NumPy's. What no kernel can judge, such as a masked array,
    goes to NumPy's own function.

    >>> ac.testing.assert_allclose([1.0, np.nan], [1.00001, np.nan], rtol=1e-4)
    """
    __tracebackhide__ = True
    actual, desired = np.asanyarray(actual), np.asanyarray(desired)
    if _has_kernel(actual, desired) and _is_tolerance(rtol) and _is_tolerance(atol):
        # An int and a float are equally weak, and one kernel serves both.
        case = Case(_CLOSE, actual, desired, rtol * 1.0, atol * 1.0, bool(equal_nan))
        if verdict := _verdict(case, strict):
            return
        if verdict is False:
            header = f"Not equal to tolerance rtol={rtol:g}, atol={atol:g}"
            raise AssertionError(_message(case, header, str(err_msg), verbose, strict))
    np.testing.assert_allclose(
        actual, desired, rtol, atol, equal_nan, err_msg, verbose, strict=strict
    )


def assert_array_equal(
    actual: Array, desired: Array, err_msg: str = "", verbose: bool = True, *, strict: bool = False
) -> None:
    """Do as `numpy.testing.assert_array_equal` does, in one pass, and say where a failure is.

    The arguments and the verdict are NumPy's, so NaN equals NaN.

    >>> ac.testing.assert_array_equal([[7, 7], [7, 7]], 7)
    """
    __tracebackhide__ = True
    actual, desired = np.asanyarray(actual), np.asanyarray(desired)
    if _has_kernel(actual, desired):
        case = Case(_EQUAL, actual, desired, 0.0, 0.0, True)
        if _verdict(case, strict):
            return
        # NumPy takes other messages for some failures, and raises a TypeError for the rest.
        if isinstance(err_msg, str):
            raise AssertionError(_message(case, "Arrays are not equal", err_msg, verbose, strict))
    np.testing.assert_array_equal(actual, desired, err_msg, verbose, strict=strict)


def _has_kernel(actual: Array, desired: Array) -> bool:
    return all(
        type(each) in _PLAIN_ARRAYS and each.dtype in _DTYPES and each.size
        for each in (actual, desired)
    )


def _is_tolerance(value: Array) -> bool:
    kind = value.dtype.type if type(value) is np.ndarray and not value.ndim else type(value)
    # NumPy warns of an infinite tolerance, and refuses an integer that needs more than 64 bits.
    return kind in _TOLERANCES and 0 <= value < (2**63 if kind is int else math.inf)


def _clash(case: Case, strict: bool) -> str | None:
    """Return why the operands cannot be equal, whatever they hold."""
    actual, desired = case.actual, case.expected
    if actual.shape != desired.shape and (strict or (actual.shape and desired.shape)):
        return f"(shapes {actual.shape}, {desired.shape} mismatch)"
    if strict and actual.dtype != desired.dtype:
        return f"(dtypes {actual.dtype}, {desired.dtype} mismatch)"
    return None


def _verdict(case: Case, strict: bool) -> bool | None:
    return False if _clash(case, strict) else passes(case)


def _message(case: Case, header: str, err_msg: str, verbose: bool, strict: bool) -> str:
    clash = _clash(case, strict)
    body = "\n".join([err_msg, *([clash] if clash else _remarks(case))])
    pair = case.actual, case.expected
    return np.testing.build_err_msg(pair, body, header, verbose, precision=6)


def _remarks(case: Case) -> list[str]:
    with no_fork:
        from akg_compare.testing.failure import Failure
    found = Failure(case)
    odd = zip(_NON_FINITE, found.non_finite, strict=True)
    share = 100 * found.mismatches / found.size
    return [
        *(f"{label}: {count} of the pairs" for label, count in odd if count),
        f"Mismatched elements: {found.mismatches} / {found.size} ({share:.3g}%)",
        f"Max absolute difference among violations: {found.by_absolute.absolute:.8g}",
        f"Max relative difference among violations: {found.by_relative.relative:.8g}",
        *found.whereabouts(),
    ]
