"""Runs a rule on two tensors: one pass, which stops at the first pair that fails."""

from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.api.extension import Array, Node, Rule, read, reduce
from akg_compare.testing.rules import Closeness, has_doubts


class Case(NamedTuple):
    """A rule, and the operands of its kernels."""

    rule: Closeness
    actual: Array
    expected: Array
    rtol: float
    atol: float
    equal_nan: bool


OPERANDS = " ".join(Case._fields[1:])


def _any_fails(option: tuple[Closeness, bool], *operands: Node) -> list[Node]:
    """The option says whether a pair in doubt is taken to fail."""
    rule, doubt_fails = option
    fails, in_doubt = rule.apply(*operands)
    if in_doubt is not None:
        fails = fails | in_doubt if doubt_fails else fails & ~in_doubt
    return [reduce("any", fails)]


_run = Rule(OPERANDS, _any_fails).call


def passes(case: Case) -> bool | None:
    """Return the original's verdict, or None if it depends on pairs that are in doubt."""
    rule, *operands = case
    if not read(_run((rule, True), None, *operands)[0]):
        return True
    if not has_doubts(rule, *(dtypes.name_of(each.dtype) for each in (case.actual, case.expected))):
        return False
    return False if read(_run((rule, False), None, *operands)[0]) else None
