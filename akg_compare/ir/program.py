"""A finished expression: a flat list of terms, with repeats merged and faults made explicit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from akg_compare.errors import ScalarOverflowError
from akg_compare.ir import faults, scalars
from akg_compare.ir.conversions import widen
from akg_compare.ir.nodes import Node, in_order
from akg_compare.ir.ops import Detail, Encoding, Fault, Op
from akg_compare.ir.reductions import row_of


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
    """Terms, the positions of the results, and those of flags that report faults."""

    terms: tuple[Term, ...]
    results: tuple[int, ...]
    faults: tuple[int, ...]
    names: tuple[str, ...]
    # What each flag reports. The first release's had none, and reported zero divisors.
    causes: tuple[Fault, ...] = ()

    @property
    def writes_in_place(self) -> bool:
        """Whether the result may go straight to `out`: it is only stored, and cannot fail."""
        op = self.terms[self.results[0]].op
        # These read other elements of an operand than the one that is written.
        reaches = any(
            term.op in (Op.TABLE, Op.EXPAND, Op.VIEW, Op.PATCHED, Op.JOINED)
            or ((row := row_of(term)) and row.unrolls)
            for term in self.terms
        )
        return not self.faults and not reaches and op not in (Op.REDUCE, Op.IF_SAME_SHAPE)

    def scalar_values(self, arguments: Sequence[complex], positions: Sequence[int]) -> list[float]:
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
    return numbered(results, names)[0]


def numbered(results: Sequence[Node], names: Sequence[str]) -> tuple[Program, dict[Node, int]]:
    """Return the program, and the position in it of each node."""
    results = [widen(each) if each.is_weak else each for each in results]
    flags = [(flag, fault) for fault in Fault for flag in faults.flags(results, fault)]
    terms: list[Term] = []
    known: dict[tuple[object, ...], int] = {}
    positions: dict[Node, int] = {}
    for node in in_order([*results, *(flag for flag, _ in flags)]):
        operands = tuple(positions[each] for each in node.operands)
        if node.op is Op.CHECKED:
            positions[node] = operands[0]
            continue
        positions[node] = known.setdefault(node.key(positions), len(terms))
        if positions[node] == len(terms):
            op = Op.SELECT if node.op is Op.WHERE else node.op
            terms.append(Term(op, operands, node.dtype, node.detail))
    given, raised = tuple(positions[n] for n in results), tuple(positions[n] for n, _ in flags)
    causes = tuple(fault for _, fault in flags)
    return Program(tuple(terms), given, raised, tuple(names), causes), positions


def reachable(terms: Sequence[Term], roots: Sequence[int]) -> list[int]:
    """Return, in order, the positions of `roots` and of all that they are computed from."""
    needed = set(roots)
    for position in range(max(roots, default=-1), -1, -1):
        if position in needed:
            needed.update(terms[position].operands)
    return sorted(needed)
