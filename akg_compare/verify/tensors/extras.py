"""A baseline and a mask, which kernels read in the same pass as the pair."""

import functools
from collections.abc import Callable, Sequence

from akg_compare import dtypes
from akg_compare.api.extension import (
    Array,
    ColumnPair,
    Node,
    Op,
    column_rule,
    comparing,
    convert,
    expand,
    literal,
    reduce,
    reduction,
    select,
    spread,
    widen,
)
from akg_compare.verify.formats.blocks import Block, Shape
from akg_compare.verify.tensors import differences

# Rounding to bfloat16, or taking its lowest value for float32's, moves a number by less than this.
ROUNDING = 2.0**-7
NEAR_FILL = -differences.BFLOAT16_FILL * (1 - ROUNDING)
# As `ROUNDING`, for one step of each finer float.
_STEPS = {"float16": 2.0**-10, "float32": 2.0**-23, "float64": 2.0**-52}


def fits(mask: Shape, shape: Shape) -> bool:
    """Say whether a mask has a tensor's leading axes, each of the same size or of 1."""
    return len(mask) <= len(shape) and all(n in (1, m) for n, m in zip(mask, shape, strict=False))


def cut(block: Block, shape: Shape) -> Block:
    """Return the part of an operand of this shape, which may be a mask's, that meets a block."""
    return tuple(slice(0, 1) if n == 1 else side for side, n in zip(block, shape, strict=False))


class PairKernel:
    """As `column_rule`, but the `ColumnPair` has only the pairs that count.

    With `measures`, the last number is a scale for the baseline's errors, and more results follow
    the rule's: those of `_of_baseline`, and then those of `_of_mask`. With `is_finite`, all three
    are taken to be finite and to have no fill values, and the pairs left out become zeros.
    """

    def __init__(
        self, rule: Callable[..., Sequence[Node]], measures: bool = False, is_finite: bool = False
    ) -> None:
        self._rule, self._measures, self._is_finite = rule, measures, is_finite
        self._kernels = functools.cache(self._kernel)

    def __call__(
        self, equal_nan: bool, *given: Array, baseline: Array = None, where: Array = None
    ) -> Sequence[Array]:
        kernel = self._kernels(baseline is not None, where is not None)
        extras = (each for each in (baseline, where) if each is not None)
        return kernel(equal_nan, *given[:2], *extras, *given[2:])

    def _kernel(self, has_baseline: bool, has_mask: bool) -> Callable[..., Sequence[Array]]:
        def rule(pair: ColumnPair, *given: Array) -> list[Node]:
            rest, more = list(given), list[Node]()
            baseline = rest.pop(0) if has_baseline else None
            if has_mask:
                pair, more = _of_mask(pair, rest.pop(0))
            if self._is_finite:
                actual, expected = (_or_zero(pair.compared, each) for each in pair[:2])
                pair = pair._replace(actual=actual, expected=expected)
            if baseline:
                scale = rest.pop() if self._measures else literal(1, "float64")
                pair, own = _of_baseline(pair, baseline, scale, self._is_finite)
                more = own + more
            return [*self._rule(pair, *rest), *(more if self._measures else ())]

        others = {"baseline": "expected"} if has_baseline else {}
        return column_rule(rule, others | ({"where": "where"} if has_mask else {}))


def _or_zero(kept: Node, value: Node) -> Node:
    """By its bits, as kernels hold the narrow floats as integers."""
    bits = value.bitcast(f"uint{8 * dtypes.itemsize(value.dtype)}")
    return select(kept, bits, 0).bitcast(value.dtype)


def _of_mask(pair: ColumnPair, mask: ColumnPair) -> tuple[ColumnPair, list[Node]]:
    """Also count the pairs that it leaves out, and those where it is not 0 or 1. A null keeps."""
    value = expand(select(mask.compared, mask.actual, 1), pair.actual.rank)
    kept = spread(convert(value, "bool"), pair.actual)
    is_odd = literal(0, "bool") if value.dtype == "bool" else ~value.equals(1)
    counts = [reduce("count", ~kept), reduce("count", kept & is_odd)]
    masks = ("compared", "null_mismatch", "nat_mismatch")
    return pair._replace(**{name: getattr(pair, name) & kept for name in masks}), counts


def _of_baseline(
    pair: ColumnPair, own: ColumnPair, scale: Node, is_finite: bool
) -> tuple[ColumnPair, list[Node]]:
    """Also return the sum of its squared errors, and the other fields of `Baseline`."""
    actual, expected = pair[:2]
    baseline = _or_zero(pair.compared, own.actual) if is_finite else own.actual
    gap, size = differences.distance(baseline, expected)
    is_fill = is_gap = spread(literal(0, "bool"), actual)
    if not is_finite:
        # The rounding of an attention mask's -1e9 would dwarf every other error, on both sides.
        if all(each.dtype in dtypes.FLOATS for each in (actual, expected, baseline)):
            is_low = widen(expected) <= -NEAR_FILL
            is_rounded = is_low & (gap > 0) & (gap < size * ROUNDING)
            mine, theirs = (_STEPS.get(each.dtype, ROUNDING) for each in (actual, baseline))
            error = differences.distance(actual, expected)[0]
            is_near = (error > 0) & (error < size * min(mine, theirs)) & (gap < size * theirs)
            is_alike = comparing.equal(actual, baseline) | is_near
            is_fill = pair.compared & own.compared & is_rounded & is_alike
            if mine < theirs:
                # What a coarser baseline loses of a fill value is no allowance for other pairs.
                gap = select(is_rounded, 0, gap)
        pair = pair._replace(compared=pair.compared & ~is_fill)
        counted = pair.compared & comparing.isfinite(actual) & comparing.isfinite(expected)
        is_gap = counted & ~(own.compared & comparing.isfinite(baseline))
        gap = select(counted & ~is_gap, gap, 0)
        size = select(counted, differences.distance(*differences.without_fill(*pair[:2]))[1], 0)
    scaled = gap * convert(scale, "float64")
    return pair, [
        reduction("_sum_in_float64", scaled.apply(Op.PRODUCT, scaled), "float64"),
        *(reduce("_highest", each.bitcast("int64")) for each in (gap, size)),
        *(reduce("count", each) for each in (is_gap, is_fill)),
    ]
