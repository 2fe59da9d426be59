"""Runs a rule on two tensors: one pass, which stops at the first pair that fails."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from akg_compare import dtypes
from akg_compare.frontend.dispatch.function import Function, Results
from akg_compare.interop.session import read
from akg_compare.ir.nodes import Node
from akg_compare.ir.reductions import reduce
from akg_compare.testing.rules import Rule, has_doubts


class Case(NamedTuple):
    """A rule, and the operands of its kernels."""

    rule: Rule
    actual: Any
    expected: Any
    rtol: Any
    atol: Any
    equal_nan: bool


class OfCase(Function):
    """A function of a case's operands."""

    def names(self, options: Any, count: int) -> Sequence[str]:
        return Case._fields[1:]


class _AnyFails(OfCase):
    """Its options are a rule, and whether a pair in doubt is taken to fail."""

    def trace(self, options: Any, operands: list[Node], shapes: Any) -> Results:
        rule, doubt_fails = options
        fails, in_doubt = rule.apply(*operands)
        if in_doubt is not None:
            fails = fails | in_doubt if doubt_fails else fails & ~in_doubt
        return Results([reduce("any", fails)])


_any_fails = _AnyFails().call


def passes(case: Case) -> bool | None:
    """Return the original's verdict, or None if it hangs on pairs that are in doubt."""
    rule, *operands = case
    if not read(_any_fails((rule, True), None, *operands)):
        return True
    if not has_doubts(rule, *(dtypes.name_of(each.dtype) for each in (case.actual, case.expected))):
        return False
    return False if read(_any_fails((rule, False), None, *operands)) else None
