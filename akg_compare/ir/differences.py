"""The rule of `diff`: every figure of the report as a reduction over one pass."""

import functools
from typing import Generic, NamedTuple, TypeVar

from akg_compare import dtypes
from akg_compare.ir import comparing
from akg_compare.ir.arithmetic import absolute, combine
from akg_compare.ir.conversions import convert
from akg_compare.ir.integer_gap import IntegerGap
from akg_compare.ir.nodes import Node, literal, parts, select, spread
from akg_compare.ir.ops import Op
from akg_compare.ir.reductions import reduce

T = TypeVar("T")

_COARSE_TO_FINE = ("float8_e5m2", "float8_e4m3fn", "bfloat16", "float16", "float32", "float64")


class Figures(NamedTuple, Generic[T]):
    """Four counts, the largest ULP distance, and four results of `_argmax`.

    The key of a float is its bits, and of an integer distance the distance. One of 2**64 or more
    is in `huge` instead, as its excess plus one. `finite` finds the first finite pair.
    """

    mismatches: T
    nan_mismatches: T
    non_finite_mismatches: T
    unequal: T
    ulp: T
    absolute: T
    relative: T
    huge: T
    finite: T


_Nodes = Figures[Node]
_REDUCTIONS = ("count",) * 4 + ("_max",) + ("_argmax",) * 4


def figures(
    actual: Node, expected: Node, rtol: Node, atol: Node, equal_nan: bool, where: Node | None = None
) -> Figures[Node]:
    """Return the figures of two tensors of one shape, or of the pairs `where` a mask holds."""
    bound = (convert(rtol, "float64"), convert(atol, "float64"))
    if dtypes.is_inexact(actual.dtype) or dtypes.is_inexact(expected.dtype):
        terms = _of_floats(actual, expected, *bound, equal_nan)
    else:
        terms = _of_integers(actual, expected, *bound)
    if where is not None:
        terms = Figures(*(select(where, each, 0) for each in terms))
    return Figures(*map(reduce, _REDUCTIONS, (spread(each, actual) for each in terms)))


def _of_floats(actual: Node, expected: Node, rtol: Node, atol: Node, equal_nan: bool) -> _Nodes:
    exact = dtypes.promote(actual.dtype, expected.dtype, "float64")
    gap = absolute(combine(Op.SUBTRACT, convert(actual, exact), convert(expected, exact)))
    size = absolute(convert(expected, exact))
    is_finite = comparing.isfinite(actual) & comparing.isfinite(expected)
    has_nan = comparing.isnan(actual) | comparing.isnan(expected)
    unequal = ~comparing.equal(actual, expected, equal_nan=equal_nan)
    mismatch = unequal & ~(is_finite & (gap <= atol + rtol * size))
    pair = actual, expected
    floats = (dtypes.part_of(each.dtype) for each in pair if dtypes.is_inexact(each.dtype))
    narrow = min(floats, key=_COARSE_TO_FINE.index)
    as_parts = (parts(convert(each, exact) if exact in dtypes.COMPLEX else each) for each in pair)
    narrowed = ([convert(part, narrow) for part in each] for each in as_parts)
    differs, ratio = unequal & is_finite, gap / size
    if exact in dtypes.COMPLEX:
        # Both lengths can overflow, and inf/inf is unknown: it must not win.
        ratio = select(ratio > 0, ratio, 0)
    return Figures(
        mismatches=mismatch,
        nan_mismatches=unequal & has_nan,
        non_finite_mismatches=unequal & ~is_finite,
        unequal=unequal,
        ulp=select(differs, functools.reduce(Node.maximum, map(_steps_between, *narrowed)), 0),
        absolute=select(differs, _key(gap), 0),
        relative=select(differs, _key(ratio), 0),
        huge=literal(0, "uint64"),
        finite=is_finite.cast("uint32"),
    )


def _of_integers(actual: Node, expected: Node, rtol: Node, atol: Node) -> _Nodes:
    gap = IntegerGap.between(actual, expected)
    size = abs(convert(expected, "float64"))
    rounded = gap.low.cast("float64") + select(gap.carry, literal(2.0**64, "float64"), 0)
    return Figures(
        mismatches=~(gap.is_zero() | gap.is_within(atol + rtol * size)),
        nan_mismatches=literal(0, "bool"),
        non_finite_mismatches=literal(0, "bool"),
        unequal=~gap.is_zero(),
        ulp=literal(0, "uint64"),
        absolute=select(gap.carry, 0, gap.low),
        relative=select(gap.is_zero(), 0, _key(rounded / size)),
        huge=select(gap.carry, gap.low + 1, 0),
        finite=literal(1, "uint32"),
    )


def _key(size: Node) -> Node:
    """Floats that are not negative are in the order of their bits."""
    return size.bitcast("uint64")


def _steps_between(one: Node, other: Node) -> Node:
    """Count the representable numbers from one float to another. The two zeros are one number."""
    signed = f"int{8 * dtypes.itemsize(one.dtype)}"
    lowest = dtypes.integer_range(signed)[0]
    both = one.bitcast(signed), other.bitcast(signed)
    ordered = [select(bits < 0, literal(lowest, signed) - bits, bits) for bits in both]
    return (Node.maximum(*ordered) - Node.minimum(*ordered)).cast(f"u{signed}")
