"""The rules of `verify/tensors/differences.py` as functions on arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from akg_compare.frontend.dispatch.function import Function, Results
from akg_compare.ir.nodes import Node
from akg_compare.ir.reductions import reduce
from akg_compare.verify.tensors import differences, surveys


class Rule(Function):
    """A function with a tuple of results. Its rule is given the option, then the operands."""

    def __init__(self, names: str, rule: Callable[..., Sequence[Node]]) -> None:
        super().__init__()
        self._names, self._rule = names.split(), rule

    def names(self, options: Any, count: int) -> Sequence[str]:
        return self._names

    def trace(self, options: Any, operands: list[Node], shapes: Any) -> Results:
        return Results(self._rule(options, *operands), True)


def _on_pairs(rule: Callable[..., Sequence[Node]]) -> Rule:
    """The option is `equal_nan`, or `has_fill`."""
    return Rule("actual expected rtol atol", lambda option, *given: rule(*given, bool(option)))


figures = _on_pairs(differences.figures)
finite_figures = _on_pairs(differences.finite_figures)
finite_figures_on_gpu = _on_pairs(functools.partial(differences.finite_figures, on_gpu=True))
survey = Rule("actual expected rtol atol", surveys.survey)
equal_figures = Rule(
    "actual expected",
    lambda option, one, other: differences.equal_figures(one, other, bool(option)),
)
failures = _on_pairs(differences.failures)
any_mismatch = _on_pairs(lambda *given: [reduce("any", differences.terms_of(*given).mismatches)])
verdict = _on_pairs(differences.verdict)
scaled_sums = Rule(
    "actual expected error_scale scale other_scale",
    lambda _, actual, expected, *scales: differences.sums(actual, expected, None, scales),
)
