"""The rule of `diff`: every figure of the report as a reduction over one pass."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from akg_compare import dtypes
from akg_compare.api.extension import (
    IntegerGap,
    Node,
    Op,
    absolute,
    combine,
    comparing,
    convert,
    in_order,
    join,
    literal,
    parts,
    reduce,
    reduction,
    select,
    spread,
    widen,
)

T = TypeVar("T")

_COARSE_TO_FINE = ("float8_e5m2", "float8_e4m3fn", "bfloat16", "float16", "float32", "float64")
# Attention masks hold this or less. Left in the sums, they would inflate the SNR.
FILL = -1e4
BFLOAT16_FILL = -9984.0


class Figures(NamedTuple, Generic[T]):
    """Four counts, the largest ULP distance, four results of `_argmax`, and the peak.

    The key of a float is its bits, and of an integer distance the distance. One of 2**64 or more
    is in `huge` instead, as its excess plus one. `finite` finds the first finite pair.
    `peak` is the bits of the largest finite magnitude in `expected`.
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
    peak: T


class Sums(NamedTuple, Generic[T]):
    """The number of finite pairs, and float64 sums over them. The error is actual - expected.

    Fill values count as zeros.
    """

    pairs: T
    error: T
    distance: T
    error_squares: T
    actual_squares: T
    expected_squares: T
    products: T
    # Only for complex operands.
    imaginary_error: T | None = None


class Failures(NamedTuple, Generic[T]):
    """The mask of the pairs that fail, and two results of `_argmax` among them.

    `severe` finds the first that is not finite, or else the largest integer distance of 2**64 or
    more. `largest` finds the largest other error. Their keys are as in `Figures`.
    """

    mask: T
    severe: T
    largest: T


# What a kernel found, as Python's numbers.
Totals = tuple[Figures[Any], Sums[Any]]
_REDUCTIONS = ("count",) * 4 + ("_max",) + ("_argmax",) * 4 + ("_highest",)
FINITE_FIGURES = ("relative", "mismatches", "unequal", "ulp", "absolute", "peak")
NOT_FINITE = 2**64 - 1
UNEQUAL, SIZABLE, FAILS = 1, 2, 3
# If some expected magnitude is at least this, the cap on `atol` is above every default.
SIZABLE_FROM = 2.0**-9


def figures(
    actual: Node, expected: Node, rtol: Node, atol: Node, equal_nan: bool, where: Node | None = None
) -> list[Node]:
    """Return the `Figures` and then the `Sums` of two tensors, or of the pairs `where` it holds."""
    terms = terms_of(actual, expected, rtol, atol, equal_nan, where)
    found = map(reduce, _REDUCTIONS, (spread(each, actual) for each in terms))
    return [*found, *sums(actual, expected, where)]


def finite_figures(
    actual: Node, expected: Node, rtol: Node, atol: Node, has_fill: bool, on_gpu: bool = False
) -> list[Node]:
    """Return `FINITE_FIGURES` and the float `Sums`, with no test for a NaN or an infinity.

    That saves a third of the instructions. They are right if `rtol` and the sums are finite.
    They may follow a uint32 bound that only the kernel itself uses. Fill values are
    looked for only if it `has_fill`, as that takes 1.5 times as long.
    """
    # Equal pairs add to no figure but the sums, so one conversion serves all.
    signal = without_fill(actual, expected) if has_fill else (actual, expected)
    gap, size = _gap_and_size(*signal)
    unequal = ~comparing.equal(actual, expected)
    exact = size if len(parts(expected)) > 1 else convert(signal[1], "float64")
    # Taking the magnitude last keeps the product from being fused into the sum, at no cost.
    allowed = convert(atol, "float64") + abs(convert(rtol, "float64").apply(Op.PRODUCT, exact))
    found = [
        reduce("_argmax", select(unequal, _key(_ratio(gap, size, actual, expected)), 0)),
        reduce("count", gap > allowed),
        reduce("count", unequal),
        reduce("_max", _finite_steps(actual, expected, on_gpu)),
        reduce("_argmax_of_floats", _key(gap)),
        reduce("_highest", _magnitude(expected)),
    ]
    if has_ceiling(actual.dtype, expected.dtype):
        found.insert(0, _ratio_ceiling(actual, expected, unequal, on_gpu))
    found += _float_sums(*signal, None, ())
    for node in in_order(found) if on_gpu else ():
        if node.op is Op.ABS and node.dtype in ("float32", "float64"):
            node.op = Op.FABS
    return found


def has_ceiling(actual: str, expected: str) -> bool:
    """Say whether `finite_figures` of these dtypes starts with that uint32."""
    return actual in _COARSE_TO_FINE[:-1] and expected in _COARSE_TO_FINE[:-1]


def _ratio_ceiling(actual: Node, expected: Node, unequal: Node, on_gpu: bool) -> Node:
    """Bound the relative error in float32, whose division takes a third of float64's time."""
    actual, expected = convert(actual, "float32"), convert(expected, "float32")
    gap, size = abs(actual - expected), abs(expected)
    if on_gpu:
        # A quotient is nine instructions or more. The cap keeps the reciprocal from being flushed.
        capped = size.bitcast("int32").minimum(dtypes.bits_of(2.0**125, "float32"))
        ratio = gap.apply(Op.PRODUCT, capped.bitcast("float32").apply(Op.RCP_APPROX))
        # Two roundings and the reciprocal's one step lose up to four steps.
        bound = ratio.bitcast("uint32") + 6
    else:
        # Two roundings lose under three steps. A zero gives exactly 1, and often in every tile.
        bits = (gap / size).bitcast("uint32")
        bound = select(actual.equals(0), bits, bits + 3)
    return reduce("_ceiling", select(unequal, bound, 0))


def equal_figures(actual: Node, expected: Node, has_fill: bool) -> list[Node]:
    """Return how many pairs are unequal, and if none is, the one sum that is not 0 and the peak."""
    signal = without_fill(actual, expected)[1] if has_fill else expected
    squares = Sums(actual, *_float_sums(signal, signal, None, ())).expected_squares
    unequal = reduce("count", ~comparing.equal(actual, expected))
    return [unequal, squares, reduce("_highest", _magnitude(expected))]


def verdict(actual: Node, expected: Node, rtol: Node, atol: Node, equal_nan: bool) -> list[Node]:
    """Return the highest of what holds for some pair: `FAILS`, `SIZABLE`, `UNEQUAL`, or else 0."""
    terms = terms_of(actual, expected, rtol, atol, equal_nan)
    least = dtypes.bits_of(SIZABLE_FROM, "float64" if terms.peak.dtype == "int64" else "float32")
    passing = select(terms.peak >= least, SIZABLE, terms.unequal.cast("int32"))
    return [reduce("_highest", select(terms.mismatches, FAILS, passing))]


def _magnitude(value: Node) -> Node:
    """Return its bits, as float32 if that holds it. An integer's is 0, as none is tiny."""
    if value.dtype in dtypes.COMPLEX:
        return absolute(convert(value, "complex128")).bitcast("int64")
    if value.dtype not in dtypes.FLOATS:
        return spread(literal(0, "int32"), value)
    return abs(widen(value)).bitcast("int64" if value.dtype == "float64" else "int32")


def without_fill(actual: Node, expected: Node) -> tuple[Node, Node]:
    """Return two floats with zeros for the finite fill values that they share."""
    if not all(each.dtype in dtypes.FLOATS for each in (actual, expected)):
        return actual, expected
    one, other = widen(actual), widen(expected)
    fill = BFLOAT16_FILL if "bfloat16" in (actual.dtype, expected.dtype) else FILL
    is_fill = comparing.equal(actual, expected) & (other <= fill) & (other > -math.inf)
    return select(is_fill, 0, one), select(is_fill, 0, other)


def failures(
    actual: Node,
    expected: Node,
    rtol: Node,
    atol: Node,
    equal_nan: bool,
    masks: tuple[Node, Node] | None = None,
) -> Failures[Node]:
    """Return what fails. `masks` say which pairs are compared, and which fail as a NaN does."""
    terms = terms_of(actual, expected, rtol, atol, equal_nan, masks[0] if masks else None)
    mask, is_severe = terms.mismatches, terms.non_finite_mismatches
    if masks:
        mask, is_severe = mask | masks[1], is_severe | masks[1]
    keys = select(is_severe, NOT_FINITE, terms.huge), terms.absolute
    return Failures(mask, *(reduce("_argmax", select(mask, key, 0)) for key in keys))


def sums(
    actual: Node, expected: Node, where: Node | None = None, scales: Sequence[Node] = ()
) -> list[Node]:
    """Return the `Sums`, with the error, `actual` and `expected` each times its scale, if given."""
    is_finite = comparing.isfinite(actual) & comparing.isfinite(expected)
    counted = is_finite if where is None else is_finite & where
    return [
        reduce("count", spread(counted, actual)),
        *_float_sums(*without_fill(actual, expected), counted, scales),
    ]


def _float_sums(
    actual: Node, expected: Node, counted: Node | None, scales: Sequence[Node]
) -> list[Node]:
    def kept(value: Node) -> Node:
        return value if counted is None else select(counted, value, 0)

    one, other = ([*map(kept, parts(each))] for each in _exact(actual, expected))
    error = list(map(Node.__sub__, one, other))
    if not dtypes.is_inexact(actual.dtype) and not dtypes.is_inexact(expected.dtype):
        size = kept(_rounded(IntegerGap.between(actual, expected)))
        error = [select(comparing.compare(Op.LESS, actual, expected), -size, size)]
    elif scales:
        of_error, of_one, of_other = (convert(each, "float64") for each in scales)
        # Shrink before subtracting and grow after it, so that neither overflows.
        before, after = of_error.minimum(1), of_error.maximum(1)
        error = [(a * before - b * before) * after for a, b in zip(one, other, strict=True)]
        one, other = [each * of_one for each in one], [each * of_other for each in other]
    distance = absolute(join(*error) if error[1:] else error[0])
    products = _dot(error, error), _dot(one, one), _dot(other, other), _dot(one, other)
    terms = error[0], distance, *products, *error[1:]
    return [reduction("_sum_in_float64", each, "float64") for each in terms]


def _dot(one: Sequence[Node], other: Sequence[Node]) -> Node:
    products = (a.apply(Op.PRODUCT, b) for a, b in zip(one, other, strict=True))
    return functools.reduce(Node.__add__, products)


def terms_of(
    actual: Node, expected: Node, rtol: Node, atol: Node, equal_nan: bool, where: Node | None = None
) -> Figures[Node]:
    """Return what each pair adds to the figures."""
    bound = (convert(rtol, "float64"), convert(atol, "float64"))
    if dtypes.is_inexact(actual.dtype) or dtypes.is_inexact(expected.dtype):
        terms = _of_floats(actual, expected, *bound, equal_nan)
    else:
        terms = _of_integers(actual, expected, *bound)
    return terms if where is None else Figures(*(select(where, each, 0) for each in terms))


def _of_floats(
    actual: Node, expected: Node, rtol: Node, atol: Node, equal_nan: bool
) -> Figures[Node]:
    gap, size = _gap_and_size(actual, expected)
    is_finite = comparing.isfinite(actual) & comparing.isfinite(expected)
    has_nan = comparing.isnan(actual) | comparing.isnan(expected)
    unequal = ~comparing.equal(actual, expected, equal_nan=equal_nan)
    mismatch = unequal & ~(is_finite & (gap <= atol + rtol * size))
    differs = unequal & is_finite
    return Figures(
        mismatches=mismatch,
        nan_mismatches=unequal & has_nan,
        non_finite_mismatches=unequal & ~is_finite,
        unequal=unequal,
        ulp=select(differs, _steps(actual, expected), 0),
        absolute=select(differs, _key(gap), 0),
        relative=select(differs, _key(_ratio(gap, size, actual, expected)), 0),
        huge=literal(0, "uint64"),
        finite=is_finite.cast("uint32"),
        peak=select(comparing.isfinite(expected), _magnitude(expected), 0),
    )


def _exact(actual: Node, expected: Node) -> tuple[Node, Node]:
    dtype = dtypes.promote(actual.dtype, expected.dtype, "float64")
    return convert(actual, dtype), convert(expected, dtype)


def _gap_and_size(actual: Node, expected: Node) -> tuple[Node, Node]:
    actual, expected = _exact(actual, expected)
    return absolute(combine(Op.SUBTRACT, actual, expected)), absolute(expected)


def distance(actual: Node, expected: Node) -> tuple[Node, Node]:
    """Return `abs(actual - expected)` and `abs(expected)` in float64, each rounded once."""
    gap, size = _gap_and_size(actual, expected)
    is_exact = not dtypes.is_inexact(actual.dtype) and not dtypes.is_inexact(expected.dtype)
    return _rounded(IntegerGap.between(actual, expected)) if is_exact else gap, size


def _ratio(gap: Node, size: Node, *pair: Node) -> Node:
    ratio = gap / size
    # Two complex lengths can both overflow, and inf/inf is unknown: it must not win.
    return select(ratio > 0, ratio, 0) if any(n.dtype in dtypes.COMPLEX for n in pair) else ratio


def _steps(*pair: Node) -> Node:
    """Return the distance in steps of the narrower float; of two parts, the larger."""
    floats = (dtypes.part_of(each.dtype) for each in pair if dtypes.is_inexact(each.dtype))
    narrow = min(floats, key=_COARSE_TO_FINE.index)
    is_complex = any(each.dtype in dtypes.COMPLEX for each in pair)
    as_parts = map(parts, _exact(*pair) if is_complex else pair)
    narrowed = ([convert(part, narrow) for part in each] for each in as_parts)
    return functools.reduce(Node.maximum, map(_steps_between, *narrowed))


def _finite_steps(actual: Node, expected: Node, on_gpu: bool) -> Node:
    """With no NaN, rounding to bfloat16 is an addition, and the lanes need not be narrowed."""
    pair = actual, expected
    if on_gpu and actual.dtype == expected.dtype == "float32":
        one, other = (each.bitcast("int32") for each in pair)
        # Across zero the magnitudes add up, and one of the two has the sign bit.
        across = one + other + -(2**31)
        return select((one ^ other) < 0, across, absolute(one - other)).bitcast("uint32")
    if {each.dtype for each in pair} != {"bfloat16", "float32"}:
        return _steps(*pair)
    narrow, wide = sorted(pair, key=lambda each: each.dtype)
    bits = wide.bitcast("uint32")
    rounded = (bits + (bits.apply(Op.SHIFT_RIGHT, 16) & 1) + 0x7FFF) & 0xFFFF0000
    steps = _steps_between(convert(narrow, "float32"), rounded.bitcast("float32"))
    return steps.apply(Op.SHIFT_RIGHT, 16)


def _of_integers(actual: Node, expected: Node, rtol: Node, atol: Node) -> Figures[Node]:
    gap = IntegerGap.between(actual, expected)
    size = abs(convert(expected, "float64"))
    return Figures(
        mismatches=~(gap.is_zero() | gap.is_within(atol + rtol * size)),
        nan_mismatches=literal(0, "bool"),
        non_finite_mismatches=literal(0, "bool"),
        unequal=~gap.is_zero(),
        ulp=literal(0, "uint64"),
        absolute=select(gap.carry, 0, gap.low),
        relative=select(gap.is_zero(), 0, _key(_rounded(gap) / size)),
        huge=select(gap.carry, gap.low + 1, 0),
        finite=literal(1, "uint32"),
        peak=literal(0, "int32"),
    )


def _rounded(gap: IntegerGap) -> Node:
    return gap.low.cast("float64") + select(gap.carry, literal(2.0**64, "float64"), 0)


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
