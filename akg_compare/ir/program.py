"""A finished expression: a flat list of terms, with repeats merged and faults made explicit."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from akg_compare.errors import ScalarOverflowError
from akg_compare.ir import scalars
from akg_compare.ir.conversions import widen
from akg_compare.ir.nodes import Node, in_order, literal, select, spread
from akg_compare.ir.ops import Detail, Encoding, Op, Reduce
from akg_compare.ir.reductions import reduce


class Term(NamedTuple):
    """A node whose operands are positions in a list of terms."""

    op: Op
    operands: tuple[int, ...]
    dtype: str
    detail: Detail = None

    @property
    def place(self) -> int:
        """The detail of a term that counts something: an argument, an input or a part."""
        assert isinstance(self.detail, int)
        return self.detail


class Program(NamedTuple):
    """Terms, the positions of the results, and those of flags that report a zero divisor."""

    terms: tuple[Term, ...]
    results: tuple[int, ...]
    faults: tuple[int, ...]
    names: tuple[str, ...]

    @property
    def writes_in_place(self) -> bool:
        """Whether the result may go straight to `out`: it is only stored, and cannot fail."""
        op = self.terms[self.results[0]].op
        return not self.faults and op not in (Op.REDUCE, Op.IF_SAME_SHAPE)

    def scalar_values(self, arguments: Sequence[Any], positions: Sequence[int]) -> list[float]:
        """Return the numbers that kernels see for these SCALAR terms, worked out by Python."""
        values: dict[int, Any] = {}
        for position in reachable(self.terms, positions):
            op, sources, _, detail = term = self.terms[position]
            operands = [values[each] for each in sources]
            if isinstance(detail, Encoding):
                try:
                    values[position] = scalars.encode(operands[0], detail, "")
                except ScalarOverflowError as error:
                    raise ScalarOverflowError(f"{self.describe(position)}{error}") from None
            elif isinstance(detail, str):
                values[position] = scalars.evaluate(detail, *operands)
            else:
                values[position] = arguments[term.place] if op is Op.ARGUMENT else detail
        return [values[position] for position in positions]

    def describe(self, position: int) -> str:
        """Name a term by the arguments that it is computed from, for an error message."""
        terms = (self.terms[each] for each in reachable(self.terms, [position]))
        names = [self.names[term.place] for term in terms if term.op is Op.ARGUMENT]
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
        if node.op is Op.CHECKED:
            positions[node] = operands[0]
            continue
        op = Op.SELECT if node.op is Op.WHERE else node.op
        # Equal constants stay apart, or changing one of them would change the kernel. The repr
        # tells 0.0 from -0.0.
        key = (node,) if op is Op.CONSTANT else (op, operands, node.dtype, repr(node.detail))
        if key not in known:
            known[key] = len(terms)
            terms.append(Term(op, operands, node.dtype, node.detail))
        positions[node] = known[key]
    given, flags = (tuple(positions[each] for each in roots) for roots in (results, faults))
    return Program(tuple(terms), given, flags, tuple(names))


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
        if node.op is Op.CHECKED:
            found.append(node.operands[1])
        if not found:
            continue
        if node.op is Op.WHERE:
            condition, *branches = node.operands
            chosen, other = (masks.get(each, literal(0, "bool")) for each in branches)
            found = [masks.get(condition, literal(0, "bool")), select(condition, chosen, other)]
        elif node.op is Op.IF_SAME_SHAPE:
            found = [Node(node.op, (found[0], *node.operands[1:]), "bool", rank=0)]
        elif isinstance(node.detail, Reduce):
            found = [reduce("any", spread(found[0], node.operands[0]), *node.detail[1:])]
        masks[node] = functools.reduce(operator.or_, found)
    return masks


def _one_flag(mask: Node, result: Node) -> Node:
    # Sweeping the same shape as the result lets the flag share its pass.
    return reduce("any", mask.operands[0] if result.op is Op.REDUCE else spread(mask, result))
