"""What each kind of operation does with nulls, with times and with units.

All spellings of an operation share its row, since its `op` is the same for them. An elementwise
row of the operator table needs none: it passes nulls on, and refuses times.
"""

from collections.abc import Callable
from typing import NamedTuple

from akg_compare.frontend.annotated import nulls, times, units
from akg_compare.frontend.annotated.value import COMPARING, ELEMENTWISE, JOINING, MOVING, TracedStep
from akg_compare.frontend.table import words
from akg_compare.frontend.values import Traced

Rule = Callable[[TracedStep], Traced]


class Handlers(NamedTuple):
    """Each rule restates a step on operands that carry one thing less, from left to right."""

    nulls: Rule = TracedStep.refuse
    times: Rule = TracedStep.refuse
    units: Rule = units.derived


_ROWS = {
    # Elementwise
    ELEMENTWISE | words("magnitude value"): Handlers(nulls.elementwise),
    COMPARING: Handlers(nulls.elementwise, times.compare, units.matched),
    words("isclose"): Handlers(nulls.elementwise, units=units.matched),
    words("add subtract"): Handlers(nulls.elementwise, times.sum_of_two, units.kept),
    words("multiply divide floor_divide"): Handlers(nulls.elementwise, times.product),
    words("remainder"): Handlers(nulls.elementwise, times.product, units.kept),
    words("negative abs positive"): Handlers(nulls.elementwise, times.of_duration, units.kept),
    words("maximum minimum fmax fmin"): Handlers(nulls.elementwise, times.extreme, units.kept),
    words("clip"): Handlers(nulls.elementwise, times.clip, units.kept),
    words("floor ceil trunc rint round fix"): Handlers(nulls.elementwise, units=units.kept),
    words("fmod fabs real imag conj nan_to_num"): Handlers(nulls.elementwise, units=units.kept),
    words("isnan isnat"): Handlers(nulls.is_nan, times.classify),
    words("isinf isfinite"): Handlers(nulls.elementwise, times.classify),
    frozenset(nulls.KLEENE): Handlers(nulls.logic),
    # Conversions
    words("astype"): Handlers(nulls.elementwise, times.astype, units.kept),
    words("view"): Handlers(nulls.elementwise, times.astype),
    words("to"): Handlers(nulls.elementwise, units=units.converted),
    # Moving and choosing elements
    MOVING: Handlers(nulls.moved, times.moved, units.kept),
    JOINING: Handlers(nulls.moved, times.chosen, units.kept),
    words("where"): Handlers(nulls.where, times.chosen, units.kept),
    words("select"): Handlers(nulls.select, times.chosen, units.kept),
    words("append pad insert delete tril triu"): Handlers(units=units.kept),
    # Reductions and scans
    words("sum mean max min nanmax nanmin"): Handlers(nulls.skipping, times.reduced, units.kept),
    words("nansum nanmean std nanstd"): Handlers(nulls.skipping, units=units.kept),
    words("median quantile"): Handlers(nulls.ranked, times.ranked, units.kept),
    words("nanmedian nanquantile percentile nanpercentile"): Handlers(units=units.kept),
    words("prod var nanvar"): Handlers(nulls.skipping),
    words("cumsum"): Handlers(nulls.running, units=units.kept),
    words("nancumsum norm vector_norm gradient"): Handlers(units=units.kept),
    words("any all count first flatnonzero nonzero argwhere packbits"): Handlers(nulls.of_mask),
    words("argmax argmin"): Handlers(nulls.arg_extreme, times.reduced),
    words("nanargmax nanargmin"): Handlers(nulls.arg_extreme),
    words("array_equal"): Handlers(nulls.all_match, times.array_equal, units.matched),
    words("allclose"): Handlers(nulls.all_match, units=units.matched),
    # Lookups
    words("isin searchsorted digitize"): Handlers(nulls.lookup, times.lookup, units.matched),
    words("histogram"): Handlers(units=units.matched),
    words("bincount"): Handlers(nulls.bincount),
}
# A later row overrides an earlier one.
RULES = {op: rules for ops, rules in _ROWS.items() for op in ops}
