"""Which pairs pass in NumPy and in torch: their steps, rounded in their dtypes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.ir.arithmetic import absolute, combine
from akg_compare.ir.comparing import equal, isfinite
from akg_compare.ir.conversions import NARROW_FLOATS, convert, widen
from akg_compare.ir.nodes import Node
from akg_compare.ir.ops import Op

# Libraries round a complex number's length in their own ways, each within a few ULP of the truth.
_DOUBTFUL_ULP = 16


class Judged(NamedTuple):
    """Masks of the pairs that fail, and of those that the original may judge otherwise."""

    fails: Node
    in_doubt: Node | None = None


class Closeness(NamedTuple):
    """A way to judge pairs. Calls with equal rules share their kernels."""

    judge: Callable[..., Judged]
    # For torch: the dtype that both tensors become, and the one in which their distance is taken.
    common: str = ""
    measured_in: str = ""
    may_skip_rounding: bool = False

    def apply(self, *operands: Node) -> Judged:
        """Judge `actual`, `expected`, `rtol`, `atol` and `equal_nan`."""
        actual, expected, *rest = operands
        if self.common:
            actual, expected = (_as_torch_casts(n, self.common) for n in (actual, expected))
        return self.judge(self, actual, expected, *rest)


def exactly(
    _: Closeness, actual: Node, expected: Node, rtol: Node, atol: Node, nans: Node
) -> Judged:
    """`assert_array_equal`, and `assert_close` where both tolerances are 0."""
    return Judged(~_same(actual, expected, nans))


def by_numpy(
    _: Closeness, actual: Node, expected: Node, rtol: Node, atol: Node, nans: Node
) -> Judged:
    """`assert_allclose`, in which no tolerance covers an infinity, even one that overflows."""
    if not dtypes.is_inexact(expected.dtype):
        expected = convert(expected, "float64")
    gap, size = absolute(combine(Op.SUBTRACT, actual, expected)), absolute(expected)
    bound = combine(Op.ADD, atol, combine(Op.MULTIPLY, rtol, size))
    differs, is_finite = ~_same(actual, expected, nans), isfinite(actual) & isfinite(expected)
    fails = differs & ~(is_finite & _is_at_most(gap, bound))
    if {actual.dtype, expected.dtype}.isdisjoint(dtypes.COMPLEX):
        return Judged(fails)
    return Judged(fails, differs & is_finite & _is_near_edge(gap, size, bound, rtol))


def by_torch(
    rule: Closeness, actual: Node, expected: Node, rtol: Node, atol: Node, nans: Node
) -> Judged:
    """`assert_close`. For 16-bit floats on a GPU, torch need not round `atol` before it adds it."""
    differs = ~_same(actual, expected, nans)
    actual, expected = (_as_torch_casts(each, rule.measured_in) for each in (actual, expected))
    gap, size = absolute(combine(Op.SUBTRACT, actual, expected)), absolute(expected)
    bound = _torch_bound(size, rtol, _as_torch_casts(atol, size.dtype))
    fails = differs & ~(isfinite(gap) & _is_at_most(gap, bound))
    if rule.may_skip_rounding:
        bound = _torch_bound(size, rtol, convert(atol, "float32"))
        fails_unrounded = differs & ~(isfinite(gap) & _is_at_most(gap, bound))
        return Judged(fails_unrounded, fails ^ fails_unrounded)
    if rule.measured_in not in dtypes.COMPLEX:
        return Judged(fails)
    is_finite = isfinite(actual) & isfinite(expected)
    return Judged(fails, differs & is_finite & _is_near_edge(gap, size, bound, rtol))


def has_doubts(rule: Closeness, *types: str) -> bool:
    """Say whether a rule gives `in_doubt` for operands of these dtypes."""
    is_complex = any(each in dtypes.COMPLEX for each in types)
    return rule.may_skip_rounding or (is_complex and rule.judge is not exactly)


def _same(actual: Node, expected: Node, equal_nan: Node) -> Node:
    # A flag that is read at run time spares a second kernel.
    with_nans = equal(actual, expected, equal_nan=True)
    return equal(actual, expected) | (with_nans & convert(equal_nan, "bool"))


def _as_torch_casts(node: Node, dtype: str) -> Node:
    """torch reaches a narrow float through float32, and so rounds twice."""
    goes_through = dtype in NARROW_FLOATS and node.dtype != dtype
    return convert(convert(node, "float32") if goes_through else node, dtype)


def _torch_bound(size: Node, rtol: Node, atol: Node) -> Node:
    wide = widen(size)
    relative = (convert(rtol, wide.dtype) * wide).cast(size.dtype)
    return (widen(atol) + widen(relative)).cast(size.dtype)


def _is_at_most(gap: Node, bound: Node) -> Node:
    dtype = dtypes.promote(gap.dtype, bound.dtype)
    return widen(convert(gap, dtype)) <= widen(convert(bound, dtype))


def _is_near_edge(gap: Node, size: Node, bound: Node, rtol: Node) -> Node:
    """Return where the rounding of two lengths decides, by a tie or by an overflow."""
    limits = np.finfo("float64" if gap.dtype == size.dtype == "float64" else "float32")
    gap, size, bound, rtol = (convert(each, "float64") for each in (gap, size, bound, rtol))
    # Below the normal range an error is no longer relative.
    slack = (bound + (rtol + 1) * float(limits.tiny)) * (_DOUBTFUL_ULP * float(limits.eps))
    return (abs(gap - bound) <= slack) | ~(gap.maximum(size).maximum(bound) < float(limits.max) / 2)
