"""Splits a program, for given shapes, into passes: one kernel and one sweep over memory each.

Results of one shape share a pass. Only a reduction or a table that feeds another step ends one.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from akg_compare.ir import inference
from akg_compare.ir.inference import Shapes
from akg_compare.ir.ops import Fault, Op, Reduce
from akg_compare.ir.program import Program, Term, reachable
from akg_compare.ir.reductions import REDUCTIONS, Form, Reduction, row_of
from akg_compare.plan.expressions import Cut, Expression, Fixed, Read, source_of
from akg_compare.plan.layout import SHORT_AXIS_FROM
from akg_compare.shapes.dims import Dim, Shape, Size, same_size

# A reduction is written out along an axis of up to this size, while the kernel stays short.
_UNROLLED_AXIS, _UNROLLED_TERMS = 8, 1000


class Pass(NamedTuple):
    """An expression, and the arrays and scalar terms of the program that it works on."""

    expression: Expression
    shape: Shape
    inputs: tuple[int, ...]
    reads: tuple[Read, ...]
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
    def is_in_order(self) -> bool:
        """Whether it packs bits or selects, and so must visit elements in C order."""
        return any(row.form in (Form.BITS, Form.SELECTION) for _, row in self.reductions)

    def taken(self, op: Op) -> list[tuple[int, Read]]:
        """Return the inputs that it reads in one way."""
        return [pair for pair in zip(self.inputs, self.reads, strict=True) if pair[1].op is op]

    def sizes_under(self, read: Read) -> Shape:
        """Return the shape that an input is broadcast to."""
        return tuple(n.size if isinstance(n, Fixed) else self.shape[n] for n in read.axes)


class Array(NamedTuple):
    """A result, a fault flag or an intermediate value."""

    shape: Shape
    dtype: str


class Passes(NamedTuple):
    """Arrays are numbered: the call's operands first, then those in `arrays`."""

    passes: tuple[Pass, ...]
    arrays: dict[int, Array]
    results: tuple[int, ...]
    faults: dict[int, Fault]
    # Each length that the data decides, by its symbol: the array that starts with it.
    lengths: dict[str, int]
    # The symbolic sizes that only a call can check. The first of each must be 1 or the second.
    relations: tuple[tuple[Size, Size], ...]
    # The position in the program of each array's term.
    terms: dict[int, int]


def split(program: Program, argument_shapes: Sequence[Shape]) -> Passes:
    """Return the passes of a call, in the order in which they run."""
    terms, shapes = inference.resolve(program, argument_shapes)
    needed = reachable(terms, [*program.results, *program.faults])
    _unroll(terms, shapes, needed)
    depth: dict[int, int] = {}
    stored = [*program.results, *dict.fromkeys(program.faults)]
    for position in needed:
        waits = _stored_operands(terms, position)
        depth[position] = max(
            (depth[n] + (n in waits) for n in terms[position].operands), default=0
        )
        stored += (each for each in waits if each not in stored)
    first = len(argument_shapes)
    array_of = {position: first + index for index, position in enumerate(stored)}

    groups: dict[tuple[int, object], dict[int, int]] = {}
    for array, position in enumerate(stored, first):
        groups.setdefault((depth[position], _sweep(terms, shapes, position)), {})[array] = position
    passes = []
    for key in sorted(groups, key=lambda key: key[0]):
        cut = Cut(terms, shapes, array_of, ends := [*groups[key].values()])
        operands = tuple(cut.inputs), tuple(cut.reads), tuple(groups[key]), tuple(cut.scalars)
        reduced = tuple(_axes(terms[end]) for end in ends)
        passes.append(Pass(cut.expression, cut.shape, *operands, reduced))

    arrays = {n: Array(shapes[p], terms[p].dtype) for n, p in enumerate(stored, first)}
    results = tuple(range(first, first + len(program.results)))
    causes = program.causes or [Fault.DIVISION_BY_ZERO] * len(program.faults)
    faults = {array_of[flag]: cause for flag, cause in zip(program.faults, causes, strict=True)}
    sized = (p for p in stored if terms[p].op is Op.REDUCE and len(terms[p].operands) > 1)
    lengths = {shapes[p][0].name: array_of[terms[p].operands[1]] for p in sized}
    masked = (terms[position] for position in needed if terms[position].op is Op.MASKED)
    pairs = [pair for term in masked for pair in inference.relations(term, shapes)]
    pairs += _broadcasts(passes, [*argument_shapes, *(each.shape for each in arrays.values())])
    unsure = (n for n in pairs if Dim in map(type, n) and not same_size(*n) and str(n[0]) != "1")
    relations = tuple({str(pair): pair for pair in unsure}.values())
    return Passes(
        tuple(passes), arrays, results, faults, lengths, relations, dict(enumerate(stored, first))
    )


def _broadcasts(passes: Sequence[Pass], shapes: Sequence[Shape]) -> Iterator[tuple[Size, Size]]:
    for work in passes:
        for array, read in work.taken(Op.INPUT):
            yield from zip(shapes[array][::-1], work.sizes_under(read)[::-1], strict=True)


def _unroll(terms: list[Term], shapes: Shapes, needed: Sequence[int]) -> None:
    """Mark the reductions over a short axis, such as the coordinates of a point."""
    copies: dict[int, int] = {}
    rows = {position: row_of(terms[position]) for position in needed}
    # A program of masks alone keeps the kernels that its stored tuning records name.
    has_more = any(row.unrolls or row.form.is_scatter for row in rows.values() if row)
    feeds = {each for position in needed for each in terms[position].operands if has_more}
    for count, (position, row) in enumerate(rows.items(), 1):
        term = terms[position]
        below = max((copies[each] for each in term.operands), default=1)
        copies[position] = 1 if row else below
        if not (row and isinstance(term.detail, Reduce)) or term.detail.keepdims:
            continue
        if not (row.unrolls or (row.takes_mask and position in feeds)):
            continue
        shape, axes = shapes[term.operands[0]], term.detail.axes
        size = shape[axes[0]] if len(axes) == 1 < len(shape) else 1
        is_large = Dim in map(type, shape) or math.prod(shape) >= SHORT_AXIS_FROM
        is_short = isinstance(size, int) and 1 < size <= _UNROLLED_AXIS
        if is_large and is_short and count * below * size <= _UNROLLED_TERMS:
            terms[position], copies[position] = term._replace(op=Op.UNROLLED), below * size


def _stored_operands(terms: Sequence[Term], position: int) -> list[int]:
    """Return the operands of a term that an earlier pass must have finished."""
    op, operands, _, _ = terms[position]
    whole = operands if op is Op.TABLE else operands[1:] if op is Op.REDUCE else ()
    computed = (each for each in operands if terms[each].op is not Op.ARGUMENT)
    return [each for each in computed if each in whole or terms[each].op is Op.REDUCE]


def _sweep(terms: Sequence[Term], shapes: Shapes, position: int) -> object:
    """Return what the terms that can share a pass have in common."""
    shape, axes = shapes[source_of(terms, position)], _axes(terms[position])
    if (row := row_of(terms[position])) and row.form.is_scatter:
        # Columns under one mask are copied together.
        return (str(shape), terms[position].operands[1]) if row.form is Form.SELECTION else position
    return str(shape), () if len(axes) == len(shape) else axes


def _axes(term: Term) -> tuple[int, ...]:
    return term.detail.axes if term.op is Op.REDUCE and isinstance(term.detail, Reduce) else ()
