"""A finished expression: a flat list of terms, with repeats merged and faults made explicit."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from akg_compare import dtypes
from akg_compare.errors import ScalarOverflowError
from akg_compare.ir import scalars
from akg_compare.ir.conversions import widen
from akg_compare.ir.nodes import (
    REDUCTIONS,
    Node,
    in_order,
    literal,
    reduce_whole,
    reduction,
    select,
    spread,
)


class Term(NamedTuple):
    """A node whose operands are positions in a list of terms."""

    op: str
    operands: tuple[int, ...]
    dtype: str
    detail: Any = None


class Program(NamedTuple):
    """Terms, the positions of the results, and those of flags that report a zero divisor."""

    terms: tuple[Term, ...]
    results: tuple[int, ...]
    faults: tuple[int, ...]
    names: tuple[str, ...]

    @property
    def writes_in_place(self) -> bool:
        """Whether the result may go straight to `out`: it is only stored, and cannot fail."""
        return not self.faults and self.terms[self.results[0]].op not in (
            *REDUCTIONS,
            "if_same_shape",
        )

    def scalar_values(self, arguments: Sequence[Any]) -> dict[int, Any]:
        """Work out every Python scalar of a call, by its position among the terms."""
        values: dict[int, Any] = {}
        for position, (op, operands, dtype, detail) in enumerate(self.terms):
            if op == "python":
                values[position] = scalars.evaluate(detail, *(values[each] for each in operands))
            elif dtype in dtypes.WEAK_DEFAULT:
                values[position] = arguments[detail] if op == "argument" else detail
        return values

    def scalar_words(self, arguments: Sequence[Any], positions: Sequence[int]) -> list[int]:
        """Return the words in which these `scalar` terms reach their kernels."""
        values = self.scalar_values(arguments) if positions else {}
        words = []
        for position in positions:
            _, (source,), _, encoding = self.terms[position]
            try:
                words.append(encoding.word(values[source], ""))
            except ScalarOverflowError as error:
                raise ScalarOverflowError(f"{self.describe(source)}{error}") from None
        return words

    def describe(self, position: int) -> str:
        """Name a term by the arguments that it is computed from, for an error message."""
        names = [
            self.names[self.terms[each].detail]
            for each in reachable(self.terms, [position])
            if self.terms[each].op == "argument"
        ]
        if len(names) > 1:
            return f"the expression of {', '.join(names)}"
        return names[0] if names else "a constant"


def finish(results: Sequence[Node], names: Sequence[str]) -> Program:
    """Freeze nodes into a program. `names` are those of its arguments."""
    results = [widen(each) if each.is_weak else each for each in results]
    masks = fault_masks(results)
    faults = [_one_flag(masks[each], each) for each in results if each in masks]
    terms: list[Term] = []
    known: dict[tuple[Any, ...], int] = {}
    positions: dict[Node, int] = {}
    for node in in_order([*results, *faults]):
        operands = tuple(positions[each] for each in node.operands)
        if node.op == "checked":
            positions[node] = operands[0]
            continue
        op = "select" if node.op == "where" else node.op
        # Equal constants stay apart, or changing one of them would change the kernel. The repr
        # tells 0.0 from -0.0.
        key = (node,) if op == "constant" else (op, operands, node.dtype, repr(node.detail))
        if key not in known:
            known[key] = len(terms)
            terms.append(Term(op, operands, node.dtype, node.detail))
        positions[node] = known[key]
    return Program(
        tuple(terms),
        tuple(positions[each] for each in results),
        tuple(positions[each] for each in faults),
        tuple(names),
    )


def reachable(terms: Sequence[Term], roots: Sequence[int]) -> list[int]:
    """Return, in order, the positions of `roots` and of all that they are computed from."""
    needed = set(roots)
    for position in range(max(roots, default=-1), -1, -1):
        if position in needed:
            needed.update(terms[position].operands)
    return sorted(needed)


def fault_masks(results: Sequence[Node]) -> dict[Node, Node]:
    """Map each node that depends on an integer division to a mask of where that failed."""
    masks: dict[Node, Node] = {}
    for node in in_order(results):
        found = [masks[each] for each in node.operands if each in masks]
        if node.op == "checked":
            found.append(node.operands[1])
        if not found:
            continue
        if node.op == "where":
            condition, *branches = node.operands
            chosen, other = (masks.get(each, literal(0, "bool")) for each in branches)
            found = [masks.get(condition, literal(0, "bool")), select(condition, chosen, other)]
        elif node.op == "if_same_shape":
            found = [Node(node.op, (found[0], *node.operands[1:]), "bool", rank=0)]
        elif node.op in REDUCTIONS:
            found = [reduction("any", spread(found[0], node.operands[0]), *node.detail)]
        masks[node] = functools.reduce(operator.or_, found)
    return masks


def _one_flag(mask: Node, result: Node) -> Node:
    # Sweeping the same shape as the result lets the flag share its pass.
    return reduce_whole(
        "any", mask.operands[0] if result.op in REDUCTIONS else spread(mask, result)
    )
