"""What each kind of operation does with nulls, with times and with units.

All spellings of an operation share its row, since `Step.op` is the same for them. An elementwise
row of the operator table needs none: it passes nulls on, and refuses times.
"""

from collections.abc import Callable
from typing import NamedTuple

from akg_compare.frontend.annotated import nulls, times, units
from akg_compare.frontend.annotated.value import COMPARING, ELEMENTWISE, JOINING, MOVING, Step
from akg_compare.frontend.table import words
from akg_compare.frontend.values import Traced

Rule = Callable[[Step], Traced]


class Rules(NamedTuple):
    """Each rule restates a step on operands that carry one thing less, from left to right."""

    nulls: Rule = Step.refuse
    times: Rule = Step.refuse
    units: Rule = units.derived


_ROWS = {
    # Elementwise
    ELEMENTWISE | words("magnitude value"): Rules(nulls.elementwise),
    COMPARING: Rules(nulls.elementwise, times.compare, units.matched),
    words("isclose"): Rules(nulls.elementwise, units=units.matched),
    words("add subtract"): Rules(nulls.elementwise, times.sum_of_two, units.kept),
    words("multiply divide floor_divide"): Rules(nulls.elementwise, times.product),
    words("remainder"): Rules(nulls.elementwise, times.product, units.kept),
    words("negative abs positive"): Rules(nulls.elementwise, times.of_duration, units.kept),
    words("maximum minimum fmax fmin"): Rules(nulls.elementwise, times.extreme, units.kept),
    words("clip"): Rules(nulls.elementwise, times.clip, units.kept),
    words("floor ceil trunc rint round fix"): Rules(nulls.elementwise, units=units.kept),
    words("fmod fabs real imag conj nan_to_num"): Rules(nulls.elementwise, units=units.kept),
    words("isnan isnat"): Rules(nulls.is_nan, times.classify),
    words("isinf isfinite"): Rules(nulls.elementwise, times.classify),
    frozenset(nulls.KLEENE): Rules(nulls.logic),
    # Conversions
    words("astype"): Rules(nulls.elementwise, times.astype, units.kept),
    words("view"): Rules(nulls.elementwise, times.astype),
    words("to"): Rules(nulls.elementwise, units=units.converted),
    # Moving and choosing elements
    MOVING: Rules(nulls.moved, times.moved, units.kept),
    JOINING: Rules(nulls.moved, times.chosen, units.kept),
    words("where"): Rules(nulls.where, times.chosen, units.kept),
    words("select"): Rules(nulls.select, times.chosen, units.kept),
    words("append pad insert delete tril triu"): Rules(units=units.kept),
    # Reductions and scans
    words("sum mean max min nanmax nanmin"): Rules(nulls.skipping, times.reduced, units.kept),
    words("nansum nanmean std nanstd"): Rules(nulls.skipping, units=units.kept),
    words("prod var nanvar"): Rules(nulls.skipping),
    words("cumsum nancumsum norm vector_norm gradient"): Rules(units=units.kept),
    words("any all count first flatnonzero nonzero argwhere packbits"): Rules(nulls.of_mask),
    words("argmax argmin"): Rules(nulls.arg_extreme, times.reduced),
    words("nanargmax nanargmin"): Rules(nulls.arg_extreme),
    words("array_equal"): Rules(nulls.all_match, times.array_equal, units.matched),
    words("allclose"): Rules(nulls.all_match, units=units.matched),
    # Lookups
    words("isin searchsorted digitize"): Rules(nulls.lookup, times.lookup, units.matched),
    words("histogram"): Rules(units=units.matched),
    words("bincount"): Rules(nulls.bincount),
}
# A later row overrides an earlier one.
RULES = {op: rules for ops, rules in _ROWS.items() for op in ops}
