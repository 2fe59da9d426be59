"""Splits a program, for given shapes, into passes: one kernel and one sweep over memory each.

Results of one shape share a pass. Only a reduction that feeds another step ends one early.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from akg_compare.ir.inference import Shapes, resolve
from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.program import Program, Term, reachable
from akg_compare.ir.reductions import REDUCTIONS, Form, Reduction
from akg_compare.shapes.dims import Shape

Numbering = dict[int, int]


class Sink(NamedTuple):
    """What a pass does with a term: reduce it by a row of the table, or else store it."""

    reduction: str | None
    term: int
    dtype: str


class Expression(NamedTuple):
    """What one kernel computes. Its INPUT and SCALAR terms count the kernel's own operands."""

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

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def reductions(self) -> list[tuple[int, Reduction]]:
        """The outputs that are reduced, each with its row."""
        pairs = zip(self.outputs, self.expression.sinks, strict=True)
        return [(array, REDUCTIONS[sink.reduction]) for array, sink in pairs if sink.reduction]

    @property
    def stored(self) -> list[int]:
        """The other outputs."""
        return sorted(set(self.outputs).difference(dict(self.reductions)))

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        """The axes that it reduces while it keeps others."""
        return next((axes for axes in self.reduced if 0 < len(axes) < len(self.shape)), ())

    @property
    def packs_bits(self) -> bool:
        """Whether it packs bits, and so must visit elements in C order."""
        return any(row.form is Form.BITS for _, row in self.reductions)


class Array(NamedTuple):
    """A result, a fault flag or a reduction's intermediate value."""

    shape: Shape
    dtype: str


class Passes(NamedTuple):
    """Arrays are numbered: the call's operands first, then those in `arrays`."""

    passes: tuple[Pass, ...]
    arrays: dict[int, Array]
    results: tuple[int, ...]
    faults: tuple[int, ...]


def split(program: Program, argument_shapes: Sequence[Shape]) -> Passes:
    """Return the passes of a call, in the order in which they run."""
    terms, term_shapes = resolve(program, argument_shapes)
    roots = [*program.results, *program.faults]
    needed = reachable(terms, roots)
    feeds = {each for position in needed for each in terms[position].operands}
    stored = [*program.results, *dict.fromkeys(program.faults)]
    stored += [p for p in needed if terms[p].op is Op.REDUCE and p in feeds and p not in roots]
    first = len(argument_shapes)
    array_of = {position: first + index for index, position in enumerate(stored)}

    depth: dict[int, int] = {}
    for position in needed:
        below = (depth[each] + (terms[each].op is Op.REDUCE) for each in terms[position].operands)
        depth[position] = max(below, default=0)
    groups: dict[tuple[int, str, tuple[int, ...]], Numbering] = {}
    for array, position in enumerate(stored, first):
        shape = term_shapes[_source(terms, position)]
        axes = _axes(terms[position])
        key = (depth[position], str(shape), () if len(axes) == len(shape) else axes)
        groups.setdefault(key, {})[array] = position

    by_depth = sorted(groups, key=lambda key: key[0])
    passes = tuple(_extract(terms, term_shapes, groups[key], array_of) for key in by_depth)
    arrays = {n: Array(term_shapes[p], terms[p].dtype) for n, p in enumerate(stored, first)}
    faults = tuple(dict.fromkeys(array_of[position] for position in program.faults))
    return Passes(passes, arrays, tuple(range(first, first + len(program.results))), faults)


def _source(terms: Sequence[Term], position: int) -> int:
    return terms[position].operands[0] if terms[position].op is Op.REDUCE else position


def _axes(term: Term) -> tuple[int, ...]:
    return term.detail.axes if isinstance(term.detail, Reduce) else ()


def _extract(terms: list[Term], shapes: Shapes, sinks: Numbering, array_of: Numbering) -> Pass:
    """Cut out the pass that gives each array in `sinks` its term. Its operands count from zero."""
    cut = [_as_seen_by_kernel(term) for term in terms]
    sources = [_source(terms, position) for position in sinks.values()]
    local: list[Term] = []
    renumbered: Numbering = {}
    inputs: list[int] = []
    scalars: list[int] = []
    for position in reachable(cut, sources):
        op, operands, dtype, detail = cut[position]
        if op is Op.SPREAD:
            renumbered[position] = renumbered[operands[0]]
            continue
        if op in (Op.ARGUMENT, Op.REDUCE):
            inputs.append(cut[position].place if op is Op.ARGUMENT else array_of[position])
            op, detail = Op.INPUT, len(inputs) - 1
        elif op is Op.SCALAR:
            scalars.append(position)
            detail = len(scalars) - 1
        renumbered[position] = len(local)
        local.append(Term(op, tuple(renumbered[each] for each in operands), dtype, detail))
    ends = [terms[position] for position in sinks.values()]
    names = (end.detail.name if isinstance(end.detail, Reduce) else None for end in ends)
    made = map(Sink, names, (renumbered[each] for each in sources), (end.dtype for end in ends))
    expression, reduced = Expression(tuple(local), tuple(made)), tuple(map(_axes, ends))
    shape = shapes[sources[0]]
    return Pass(expression, shape, tuple(inputs), tuple(sinks), tuple(scalars), reduced)


def _as_seen_by_kernel(term: Term) -> Term:
    if term.op in (Op.SCALAR, Op.REDUCE):
        return term._replace(operands=())
    return term._replace(operands=term.operands[:1]) if term.op is Op.SPREAD else term
