"""Turning a rule on nodes into a function on operands, and the indexing that rules need."""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from akg_compare.forks import no_fork
from akg_compare.frontend.annotated import nulls, times, units
from akg_compare.frontend.annotated.ticks import is_nat
from akg_compare.frontend.annotated.value import meaning_of
from akg_compare.frontend.dispatch.function import Function, Results
from akg_compare.frontend.tracing import Array
from akg_compare.frontend.values import fresh, lift
from akg_compare.frontend.whole import unwatched
from akg_compare.interop.columns.column import Time, Unit
from akg_compare.ir import aggregates, lookups
from akg_compare.ir.nodes import Node, blank, position, select, view
from akg_compare.ir.operands import kind_of
from akg_compare.ir.ops import Op
from akg_compare.ir.reductions import reduce
from akg_compare.ir.shapes.spec import Spec
from akg_compare.ir.shapes.views import Indexed, Reshaped, Slice


class Rule(Function):
    """A kernel with a tuple of results. `call(option, None, *operands)` runs it.

    `rule` gets the option, which is fixed at trace time, and then a node for each of `names`.
    """

    def __init__(self, names: str, rule: Callable[..., Sequence[Node]]) -> None:
        super().__init__()
        self._names, self._rule = names.split(), rule

    def names(self, options: Hashable, count: int) -> Sequence[str]:
        return self._names

    def trace(self, options: Hashable, operands: list[Node], shapes: object) -> Results:
        return Results(self._rule(options, *operands), True)


# Given specs, a call's keywords and whether it is for a GPU: the rule, its option and its operands.
Choice = Callable[..., tuple[Rule, Hashable, tuple[Spec | float, ...]]]


def tuned_as(function: object, choose: Choice) -> None:
    """Let `tune` take a function that runs one of several rules."""

    def trace(given: Sequence[object], options: dict[str, object], on_gpu: bool) -> object:
        with no_fork:
            from akg_compare.frontend import signatures
        specs, arrays = signatures.described(given)
        rule, option, inputs = choose(specs, options, on_gpu)
        program = rule.traced(option, tuple(map(kind_of, inputs))).runner.program
        return signatures.Call(program, True, inputs, arrays)

    vars(function)["trace_for_tuning"] = trace


class ColumnPair(NamedTuple):
    """Two operands as plain numbers, and which pairs are compared or fail without that."""

    actual: Node
    expected: Node
    equal_nan: bool
    compared: Node
    null_mismatch: Node
    nat_mismatch: Node


def column_rule(
    rule: Callable[..., Sequence[Node]], others: Mapping[str, str] | None = None
) -> Callable[..., Sequence[Array]]:
    """Return `call(equal_nan, actual, expected, *others, *numbers)`, for operands or columns.

    `rule` gets a `ColumnPair`, one more for each of `others`, and then a node for each number.
    `others` has the names of further operands, each with that of the one it is paired with.
    """
    partners = {"actual": "expected", **(others or {})}
    sides = ["actual", "expected", *(others or ())]

    def traced(nan: str, *given: Array) -> tuple[Array, ...]:
        named = dict(zip(sides, given, strict=False))
        pairs = (_aligned(named[a], named[b], nan == "equal") for a, b in partners.items())
        return tuple(map(fresh, rule(*pairs, *map(lift, given[len(sides) :]))))

    @functools.cache
    def kernel(count: int) -> Callable[..., Sequence[Array]]:
        names = ["equal_nan", *sides, *(f"number_{n}" for n in range(count - len(sides)))]
        return unwatched(lambda *operands: traced(*operands), names)

    def call(equal_nan: bool, *given: Array) -> Sequence[Array]:
        # A string is fixed at trace time, where a bool would be a run-time scalar.
        return kernel(len(given))(None, ("equal" if equal_nan else "unequal", *given))

    return call


def _aligned(actual: Array, expected: Array, equal_nan: bool) -> ColumnPair:
    has_actual, has_expected = map(nulls.validity, (actual, expected))
    meanings = [meaning_of(each) for each in (actual, expected)]
    if own := [each for each in meanings if isinstance(each, Unit)]:
        units.require_alike("diff", own)
    actual, expected = map(nulls.known, (actual, expected))
    compared = has_actual & has_expected
    failed = compared & False
    if any(isinstance(each, Time) for each in meanings):
        _, (actual, expected) = times.aligned(actual, expected)
        one, other = is_nat(actual), is_nat(expected)
        failed = compared & (one ^ other if equal_nan else one | other)
        compared = compared & ~(one | other)
    masks = map(lift, (compared, has_actual ^ has_expected, failed))
    return ColumnPair(lift(actual), lift(expected), equal_nan, *masks)


def arange(length: int) -> Node:
    return position(blank([length]), [0])


def sliced(node: Node, *keys: int | slice | None) -> Node:
    """Return `node[keys]`. A slice has no step."""
    own = (Slice(n.start, n.stop) if isinstance(n, slice) else n for n in keys)
    return view(node, Indexed(tuple(own)))


def take_flat(node: Node, index: Node) -> Node:
    """Return the elements at these indices in C order."""
    return lookups.take(view(node, Reshaped((-1,))) if node.rank > 1 else node, index)


def first_true(mask: Node) -> Node:
    """Return the first flat index at which a mask holds, or -1."""
    return aggregates.first(mask, aggregates.Over(tuple(range(mask.rank)), False))


def nth_true(mask: Node, number: Node) -> Node:
    """Return the flat index at which a mask holds for that time, from 0, if it does so often."""
    bits = reduce("packbits", mask)

    def word_at(index: Node) -> Node:
        # By bytes, so that no padding is filled. Any past the end come after all that are real.
        eight = (lookups.take(bits, index * 8 + n).cast("uint64") for n in range(8))
        shifted = (each.apply(Op.SHIFT_LEFT, 8 * n) for n, each in enumerate(eight))
        return functools.reduce(operator.or_, shifted)

    def ones(word: Node) -> Node:
        return word.apply(Op.POPCOUNT).cast("int64")

    each = Node(Op.RANGE, (mask,), "int64", 64, rank=1)
    totals = lookups.running("add", ones(word_at(each)))
    at = lookups.searchsorted(totals, number, "right")
    word, flat = word_at(at), at * 64
    left = number - (lookups.take(totals, at) - ones(word))
    for half in (32, 16, 8, 4, 2, 1):
        below = ones(word & (1 << half) - 1)
        is_above = left >= below
        word = select(is_above, word.apply(Op.SHIFT_RIGHT, half), word)
        left, flat = select(is_above, left - below, left), select(is_above, flat + half, flat)
    return flat
