"""Follows each axis of a program's results back to the axes of its arguments."""

from __future__ import annotations

from collections.abc import Sequence

from akg_compare.ir.nodes import REDUCTIONS
from akg_compare.ir.program import Term, reachable
from akg_compare.shapes.rules import feeding_axes, surviving_axes

# Pairs of an argument's position and one of its axes; None where slicing cannot pass.
Feeders = frozenset[tuple[int, int]] | None


def sources(
    terms: Sequence[Term], ranks: Sequence[int], result: int
) -> list[list[tuple[int, int]] | None]:
    """Return what feeds each axis of one result."""
    found: dict[int, list[Feeders]] = {}
    consumed: set[tuple[int, int]] = set()
    for position in reachable(terms, [result]):
        op, operands, _, detail = terms[position]
        if op == "argument":
            found[position] = [frozenset({(detail, axis)}) for axis in range(ranks[detail])]
        elif op in REDUCTIONS:
            own, (axes, keepdims) = found[operands[0]], detail
            consumed.update(*(own[axis] or () for axis in axes))
            surviving = surviving_axes(len(own), axes, keepdims)
            kept = (frozenset() if axis in axes else own[axis] for axis in surviving)
            found[position] = [None] if op == "packbits" else list(kept)
        else:
            rank = max((len(found[each]) for each in operands), default=0)
            fed = [
                [
                    frozenset() if a is None else found[each][a]
                    for a in feeding_axes(len(found[each]), rank)
                ]
                for each in operands
            ]
            found[position] = [_union(several) for several in zip(*fed, strict=True)]
    every = [pair for feeders in found[result] for pair in feeders or ()]
    tangled = consumed | {pair for pair in every if every.count(pair) > 1}
    return [sorted(each) if each and not each & tangled else None for each in found[result]]


def _union(several: Sequence[Feeders]) -> Feeders:
    return None if None in several else frozenset().union(*filter(None, several))
