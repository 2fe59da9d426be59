"""Gives a program a leading axis, so that one call serves a whole batch of `vmap`."""

from collections.abc import Collection, Sequence
from typing import Any

from akg_compare import dtypes
from akg_compare.ir.inference import Shapes
from akg_compare.ir.ops import SHAPING, Op, Reduce
from akg_compare.ir.program import Program, Term, reachable
from akg_compare.ir.reductions import row_of
from akg_compare.ir.shapes import sizes
from akg_compare.ir.shapes.dims import Dim, dim
from akg_compare.ir.shapes.views import WHOLE, Indexed, Permuted, Reshaped, Viewing, Windows

# These take an operand as a whole, or place its elements by their own rule.
_NO_RULE = (Op.TABLE, Op.RANGE, Op.PATCHED, Op.JOINED, Op.IF_SAME_SHAPE, Op.UNROLLED)


def moved_sizes(ranks: Sequence[int], mapped: Collection[int]) -> dict[str, Dim]:
    """Return what the symbols of these arguments' sizes become, behind the new axis."""
    axes = ((at, axis) for at in mapped for axis in range(ranks[at]))
    return {sizes.of_argument(at, n): dim(sizes.of_argument(at, n + 1)) for at, n in axes}


def batched(
    program: Program, shapes: Shapes, ranks: Sequence[int], mapped: Collection[int]
) -> Program | None:
    """Return the program for a first axis on the `mapped` arguments, and on every result.

    `shapes` are those of its terms. Returns None if a step has no rule.
    """
    moved, batch = moved_sizes(ranks, mapped), dim(sizes.of_argument(min(mapped), 0))
    terms: list[Term] = []
    now: dict[int, int] = {}
    has_batch: set[int] = set()

    def add(term: Term) -> int:
        terms.append(term)
        return len(terms) - 1

    def lined_up(old: int, rank: int) -> int:
        """Broadcasting lines up from the right, so axes of size 1 go behind the batch's."""
        own = len(shapes[old])
        if old not in has_batch or own >= rank:
            return now[old]
        viewing = Indexed((WHOLE, *[None] * (rank - own), *[WHOLE] * own))
        return add(Term(Op.VIEW, (now[old],), program.terms[old].dtype, viewing))

    def spread(old: int) -> int:
        if old in has_batch:
            return now[old]
        blank = add(Term(Op.BLANK, (), "bool", (batch, *[1] * len(shapes[old]))))
        return add(Term(Op.SPREAD, (now[old], blank), program.terms[old].dtype))

    for at in reachable(program.terms, [*program.results, *program.faults]):
        op, operands, dtype, _ = term = program.terms[at]
        detail: Any = sizes.substituted(term.detail, moved) if op in SHAPING else term.detail
        if not (term.place in mapped if op is Op.ARGUMENT else has_batch.intersection(operands)):
            now[at] = add(Term(op, tuple(now[each] for each in operands), dtype, detail))
            continue
        row = row_of(term)
        if op in _NO_RULE or dtype in dtypes.WEAK_DEFAULT or at not in shapes:
            return None
        if row and (not row.form.keeps_axes or len(operands) > 1):
            return None
        if op is Op.MASKED and (detail == "mask" or operands[0] not in has_batch):
            return None
        if isinstance(detail, Reduce):
            detail = detail._replace(axes=_shifted(detail.axes))
        elif op is Op.POSITION:
            detail = _shifted(detail)
        elif op is Op.VIEW:
            detail = _viewing(detail, batch)
        rank = 0 if row or op in (Op.VIEW, Op.EXPAND) else len(shapes[at])
        now[at] = add(Term(op, tuple(lined_up(each, rank) for each in operands), dtype, detail))
        has_batch.add(at)
    results = tuple(map(spread, program.results))
    anywhere = Reduce("any", (0,), False)
    faults = tuple(
        add(Term(Op.REDUCE, (now[at],), "bool", anywhere)) if at in has_batch else now[at]
        for at in program.faults
    )
    return program._replace(terms=tuple(terms), results=results, faults=faults)


def _shifted(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def _viewing(viewing: Viewing, batch: Dim) -> Viewing:
    if isinstance(viewing, Indexed):
        return Indexed((WHOLE, *viewing.items))
    if isinstance(viewing, Permuted):
        return Permuted((0, *_shifted(viewing.axes)))
    if isinstance(viewing, Windows):
        return Windows(viewing.axis + 1, viewing.width)
    return Reshaped((batch, *viewing.sizes))
