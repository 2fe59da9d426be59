"""The rules of `differences.py` as kernels, on plain tensors and on columns."""

import functools
from collections.abc import Callable, Sequence

from akg_compare.api.extension import ColumnPair, Node, Rule, reduce
from akg_compare.verify.tensors import differences, surveys
from akg_compare.verify.tensors.extras import PairKernel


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


@functools.partial(PairKernel, measures=True)
def column_figures(pair: ColumnPair, rtol: Node, atol: Node) -> list[Node]:
    """Return the usual figures, then how often a null meets a value, and a NaT fails."""
    found = differences.figures(*pair[:2], rtol, atol, pair.equal_nan, pair.compared)
    return [*found, reduce("count", pair.null_mismatch), reduce("count", pair.nat_mismatch)]


def _finite_figures(on_gpu: bool, pair: ColumnPair, rtol: Node, atol: Node) -> list[Node]:
    return differences.finite_figures(*pair[:2], rtol, atol, False, on_gpu)


column_finite_figures, column_finite_figures_on_gpu = (
    PairKernel(functools.partial(_finite_figures, on_gpu), measures=True, is_finite=True)
    for on_gpu in (False, True)
)


@PairKernel
def column_failures(pair: ColumnPair, rtol: Node, atol: Node) -> Sequence[Node]:
    masks = pair.compared, pair.null_mismatch | pair.nat_mismatch
    return differences.failures(*pair[:2], rtol, atol, pair.equal_nan, masks)


@PairKernel
def column_scaled_sums(pair: ColumnPair, *scales: Node) -> list[Node]:
    return differences.sums(*pair[:2], pair.compared, scales)
