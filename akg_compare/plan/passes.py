"""Splits a program, for given shapes, into passes: one kernel and one sweep over memory each.

Results of one shape share a pass. Only a reduction that feeds another step ends one early.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from akg_compare.errors import ShapeError, UndeterminedError
from akg_compare.ir.nodes import REDUCTIONS
from akg_compare.ir.program import Program, Term, reachable
from akg_compare.shapes import rules as shapes
from akg_compare.shapes.dims import Dim, same_size

Shape = tuple[Any, ...]


class Sink(NamedTuple):
    """What a pass does with a term: `store`, or one of the reductions."""

    op: str
    term: int
    dtype: str


class Expression(NamedTuple):
    """What one kernel computes. Terms `input` and `scalar` count the kernel's own operands."""

    terms: tuple[Term, ...]
    sinks: tuple[Sink, ...]


class Pass(NamedTuple):
    """An expression, and the arrays and scalar terms of the program that it works on."""

    expression: Expression
    shape: Shape
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scalars: tuple[int, ...]
    reduced: tuple[tuple[int, ...], ...]


class Array(NamedTuple):
    """A result, a fault flag or a reduction's intermediate value."""

    shape: Shape
    dtype: str


class Passes(NamedTuple):
    """Arrays are numbered: the call's operands first, then those in `arrays`."""

    passes: tuple[Pass, ...]
    arrays: tuple[Array, ...]
    results: tuple[int, ...]
    faults: tuple[int, ...]


def split(program: Program, argument_shapes: Sequence[Shape]) -> Passes:
    """Return the passes of a call, in the order in which they run."""
    terms, term_shapes = resolve(program, argument_shapes)
    roots = [*program.results, *program.faults]
    needed = reachable(terms, roots)
    feeds = {each for position in needed for each in terms[position].operands}
    stored = [*program.results, *dict.fromkeys(program.faults)]
    stored += [p for p in needed if terms[p].op in REDUCTIONS and p in feeds and p not in roots]
    first = len(argument_shapes)
    array_of = {position: first + index for index, position in enumerate(stored)}

    depth: dict[int, int] = {}
    for position in needed:
        below = (depth[each] + (terms[each].op in REDUCTIONS) for each in terms[position].operands)
        depth[position] = max(below, default=0)
    groups: dict[tuple[int, str, tuple[int, ...]], list[int]] = {}
    for index, position in enumerate(stored):
        shape = term_shapes[_source(terms, position)]
        axes = _axes(terms[position])
        key = (depth[position], str(shape), () if len(axes) == len(shape) else axes)
        groups.setdefault(key, []).append(index)

    passes = []
    for key in sorted(groups, key=operator.itemgetter(0)):
        sinks = [stored[index] for index in groups[key]]
        expression, inputs, scalars = _extract(terms, sinks, array_of)
        shape = term_shapes[_source(terms, sinks[0])]
        outputs = tuple(first + index for index in groups[key])
        reduced = tuple(_axes(terms[position]) for position in sinks)
        passes.append(Pass(expression, shape, inputs, outputs, scalars, reduced))
    return Passes(
        tuple(passes),
        tuple(Array(term_shapes[position], terms[position].dtype) for position in stored),
        tuple(range(first, first + len(program.results))),
        tuple(dict.fromkeys(array_of[position] for position in program.faults)),
    )


def resolve(
    program: Program, argument_shapes: Sequence[Shape]
) -> tuple[list[Term], dict[int, Shape]]:
    """Return the terms with `array_equal`'s shape tests decided, and the shape of each term."""
    terms = list(program.terms)
    found: dict[int, Shape] = {}
    clashes: dict[int, int] = {}
    for position, (op, operands, dtype, detail) in enumerate(program.terms):
        needs = operands[1:] if op == "if_same_shape" else operands
        clash = next((clashes[each] for each in needs if each in clashes), None)
        if clash is not None:
            clashes[position] = clash
        elif op == "argument":
            found[position] = tuple(argument_shapes[detail])
        elif op == "if_same_shape":
            is_same = _same_shape(*(found[each] for each in needs))
            terms[position] = terms[operands[0]] if is_same else Term("literal", (), dtype, 0)
            found[position] = ()
        elif op in REDUCTIONS:
            found[position] = _reduced_shape(op, found[operands[0]], *detail)
        else:
            # A clash may be no error: `array_equal` answers False without its elements.
            try:
                found[position] = shapes.broadcast([found[p] for p in operands], [""] * 3)
            except ShapeError:
                clashes[position] = position
    for position in program.results:
        if position in clashes:
            operands = terms[clashes[position]].operands
            shapes.broadcast([found[p] for p in operands], [program.describe(p) for p in operands])
    return terms, found


def _same_shape(left: Shape, right: Shape) -> bool:
    if len(left) != len(right):
        return False
    unlike = [pair for pair in zip(left, right, strict=True) if not same_size(*pair)]
    if unlike and all(isinstance(one, Dim) or isinstance(other, Dim) for one, other in unlike):
        raise UndeterminedError(
            f"array_equal of shapes {left} and {right} depends on whether they are equal; give "
            "both operands the same sizes"
        )
    return not unlike


def _reduced_shape(op: str, shape: Shape, axes: tuple[int, ...], keepdims: bool) -> Shape:
    if op == "packbits":
        return ((math.prod(shape) + 7) // 8,)
    if op == "argmax":
        return (3,)
    kept = shapes.surviving_axes(len(shape), axes, keepdims)
    return tuple(1 if axis in axes else shape[axis] for axis in kept)


def _source(terms: Sequence[Term], position: int) -> int:
    return terms[position].operands[0] if terms[position].op in REDUCTIONS else position


def _axes(term: Term) -> tuple[int, ...]:
    return term.detail[0] if term.op in REDUCTIONS else ()


def _extract(
    terms: Sequence[Term], sinks: Sequence[int], array_of: dict[int, int]
) -> tuple[Expression, tuple[int, ...], tuple[int, ...]]:
    """Cut out the terms of one pass, and number its inputs and scalars from zero."""
    cut = [_as_seen_by_kernel(term) for term in terms]
    sources = [_source(terms, position) for position in sinks]
    local: list[Term] = []
    renumbered: dict[int, int] = {}
    inputs: list[int] = []
    scalars: list[int] = []
    for position in reachable(cut, sources):
        op, operands, dtype, detail = cut[position]
        if op == "spread":
            renumbered[position] = renumbered[operands[0]]
            continue
        if op == "argument" or op in REDUCTIONS:
            inputs.append(detail if op == "argument" else array_of[position])
            op, detail = "input", len(inputs) - 1
        elif op == "scalar":
            scalars.append(position)
            detail = len(scalars) - 1
        renumbered[position] = len(local)
        local.append(Term(op, tuple(renumbered[each] for each in operands), dtype, detail))
    sink = functools.partial(_sink, terms, renumbered)
    return Expression(tuple(local), tuple(map(sink, sinks))), tuple(inputs), tuple(scalars)


def _as_seen_by_kernel(term: Term) -> Term:
    if term.op == "scalar" or term.op in REDUCTIONS:
        return term._replace(operands=())
    return term._replace(operands=term.operands[:1]) if term.op == "spread" else term


def _sink(terms: Sequence[Term], renumbered: dict[int, int], position: int) -> Sink:
    term = terms[position]
    op = term.op if term.op in REDUCTIONS else "store"
    return Sink(op, renumbered[_source(terms, position)], term.dtype)
