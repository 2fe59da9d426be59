"""Splits a program, for given shapes, into passes: one kernel and one sweep over memory each.

Results of one shape share a pass. One ends only where another step needs a whole array: a
reduction, a table, or a term that `storing` keeps.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from akg_compare.ir import inference
from akg_compare.ir.inference import Shapes
from akg_compare.ir.ops import SHAPING, Fault, Op
from akg_compare.ir.plan import storing
from akg_compare.ir.plan.expressions import (
    Axes,
    Expression,
    KernelBody,
    MustStore,
    Read,
    reshape_of,
)
from akg_compare.ir.plan.rewriting import Rewriting, SharedPass
from akg_compare.ir.plan.strided import View
from akg_compare.ir.plan.writes import Place, Write, writes_of
from akg_compare.ir.program import Program, Term, reachable
from akg_compare.ir.reductions import REDUCTIONS, Form, Reduction, base_of, row_of
from akg_compare.ir.shapes import sizes
from akg_compare.ir.shapes.dims import Dim, Shape, Size, same_size, symbols_in
from akg_compare.ir.shapes.views import Condition, Index, Reshaped

_IN_C_ORDER = (Form.BITS, Form.SELECTION, Form.ORDERED, Form.MARKS, Form.SCAN)


class Pass(NamedTuple):
    """An expression, and the arrays, scalar terms and sizes of the program that it works on."""

    expression: Expression
    shape: Shape
    inputs: tuple[int, ...]
    reads: tuple[Read, ...]
    outputs: tuple[int, ...]
    scalars: tuple[int, ...]
    reduced: tuple[tuple[int, ...], ...]
    numbers: Shape
    # For each output, the part of it that is written, if not all.
    places: tuple[Place | None, ...]
    # Its turn among the call's passes.
    turn: int
    # The lengths that earlier passes must have found.
    lengths: frozenset[str] = frozenset()
    # Up to this many elements, nothing reads its results and it does not run.
    skipped: int = 0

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
        """Whether it packs bits, selects, scans or updates, and so must keep to C order."""
        return any(row.form in _IN_C_ORDER for _, row in self.reductions)

    def taken(self, op: Op) -> list[tuple[int, Read]]:
        """Return the inputs that it reads in one way."""
        return [pair for pair in zip(self.inputs, self.reads, strict=True) if pair[1].op is op]

    @property
    def indices(self) -> list[Index]:
        """Those of all its reads and places."""
        every = (*(read.axes for read in self.reads), *self.places)
        return [index for axes in every for index in axes or ()]

    @property
    def sizes(self) -> list[Any]:
        """All the sizes that it rests on."""
        own = ((n.start, n.size, *(step for _, step in n.moves)) for n in self.indices)
        return [*self.shape, *self.numbers, *(size for each in own for size in each)]

    def sized(self, value_of: Callable[[Any], Any]) -> "Pass":
        """Return it with a value in place of each of those."""

        def put(axes: Axes) -> Axes:
            return tuple(
                Index(value_of(start), tuple((n, value_of(s)) for n, s in moves), value_of(size))
                for start, moves, size in axes
            )

        return self._replace(
            shape=tuple(map(value_of, self.shape)),
            reads=tuple(read._replace(axes=put(read.axes)) for read in self.reads),
            numbers=tuple(map(value_of, self.numbers)),
            places=tuple(place and put(place) for place in self.places),
        )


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
    # What views need of symbolic sizes.
    conditions: tuple[Condition, ...]
    # The terms, reductions aside, that are read from their arrays and not computed anew.
    kept: frozenset[int]
    # Whether arrays must be made in C order, since some are indexed as if they were flat.
    needs_c_order: bool
    on_gpu: bool = False


def split(
    program: Program,
    argument_shapes: Sequence[Shape],
    views: Sequence[View] = (),
    kept: Collection[int] | None = None,
    on_gpu: bool = False,
) -> Passes:
    """Return the passes of a call, in the order in which they run.

    A reshape is stored unless the arguments' `views` show that it need not be. If the terms to be
    `kept` are given, that is for the caller to check.
    """
    rewriting = Rewriting(program, argument_shapes, views, on_gpu)
    program, origin = rewriting.program, rewriting.origins.__getitem__
    terms, shapes = inference.resolve(program, argument_shapes)
    storing.take_dense_tables(terms, views)
    needed = reachable(terms, [*program.results, *program.faults])
    storing.unroll(terms, shapes, needed)
    results = program.results
    keeping = set(storing.to_keep(terms, shapes, needed, results, on_gpu) if kept is None else kept)
    keeping.update(rewriting.stored)
    while True:
        try:
            found = _split(rewriting, terms, shapes, needed, argument_shapes, keeping)
            for work in found.passes if kept is None else ():
                _check_reshapes(work, found.arrays, views)
            # Callers know terms by their positions in the program that they gave.
            passes = tuple(n._replace(scalars=(*map(origin, n.scalars),)) for n in found.passes)
            numbered = {array: origin(position) for array, position in found.terms.items()}
            return found._replace(passes=passes, terms=numbered, on_gpu=on_gpu)
        except MustStore as error:
            if kept is not None:
                raise
            keeping.add(error.position)


def _check_reshapes(work: Pass, arrays: dict[int, Array], views: Sequence[View]) -> None:
    """Raise if axes that are read as one do not run straight on into each other in some array."""
    for array, read in zip(work.inputs, work.reads, strict=True):
        gaps: dict[int, Size] = {}
        for axis, index in enumerate(read.axes):
            for seam, step in (move for move in index.moves if move[0] < 0):
                if array in arrays or read.op is Op.POSITION:
                    shape = arrays[array].shape if array in arrays else read.shape
                    stride = sizes.times(*shape[axis + 1 :])
                elif views:
                    shape, stride = views[array].shape, views[array].strides[axis]
                else:
                    raise MustStore(reshape_of(seam))
                if not same_size(shape[axis], 1):
                    if not same_size(shape[axis], index.size):
                        raise MustStore(reshape_of(seam))
                    gaps[seam] = sizes.plus(gaps.get(seam, 0), sizes.times(step, stride))
        with contextlib.suppress(StopIteration):
            raise MustStore(reshape_of(next(n for n in gaps if not same_size(gaps[n], 0))))


def _split(
    rewriting: Rewriting,
    terms: Sequence[Term],
    shapes: Shapes,
    needed: Sequence[int],
    argument_shapes: Sequence[Shape],
    kept: set[int],
) -> Passes:
    program, sweeps, depth = rewriting.program, rewriting.sweeps, dict[int, int]()
    # Each length that the data decides, by its symbol: the term that starts with it.
    finders: dict[str, int] = {}
    stored = [*program.results, *dict.fromkeys(program.faults)]
    for position in needed:
        waits, (op, operands, _, _) = _stored_operands(terms, position, kept), terms[position]
        if (length := _length_of(terms, terms[position])) is not None:
            finders[shapes[position][0].name] = length
        after = [depth[finders[n]] + 1 for n in symbols_in(shapes[position]) & finders.keys()]
        depth[position] = max((*after, *(depth[n] + (n in waits) for n in operands)), default=0)
        # A patch goes over what is beneath it, which is written one pass earlier.
        depth[position] += op is Op.PATCHED or base_of(terms[position]) is not None
        stored += (each for each in waits if each not in stored)
    first = len(argument_shapes)
    array_of = {position: first + index for index, position in enumerate(stored)}

    groups: dict[tuple[int, object], list[tuple[int, Write]]] = {}
    for array, position in enumerate(stored, first):
        for write in writes_of(terms, shapes, position, kept):
            key = depth[write.end] - write.is_beneath, _sweep(terms, write, sweeps.get(write.end))
            groups.setdefault(key, []).append((array, write))
    passes, pairs = list[Pass](), []
    for key in sorted(groups, key=lambda key: key[0]):
        outputs, writes = zip(*groups[key], strict=True)
        cut = KernelBody(terms, shapes, array_of, kept, writes)
        taken = tuple(cut.inputs), tuple(cut.reads), outputs, tuple(cut.scalars)
        reduced, places = zip(*((_axes(terms, n), n.place) for n in writes), strict=True)
        rest = reduced, tuple(cut.numbers), places, len(passes)
        work = Pass(cut.expression, writes[0].shape, *taken, *rest)
        work = work._replace(skipped=sweeps.get(writes[0].end, SharedPass(0)).skipped)
        passes.append(work._replace(lengths=frozenset(symbols_in(work.sizes) & finders.keys())))
        pairs += cut.relations

    arrays = {n: Array(shapes[p], terms[p].dtype) for n, p in enumerate(stored, first)}
    results = tuple(range(first, first + len(program.results)))
    causes = program.causes or [Fault.DIVISION_BY_ZERO] * len(program.faults)
    faults = {array_of[flag]: cause for flag, cause in zip(program.faults, causes, strict=True)}
    lengths = {name: array_of[length] for name, length in finders.items()}
    masked = (terms[position] for position in needed if terms[position].op is Op.MASKED)
    pairs += [pair for term in masked for pair in inference.relations(term, shapes)]
    pairs += _broadcasts(passes, [*argument_shapes, *(each.shape for each in arrays.values())])
    pairs += (pair for position in needed for pair in _absorbed(terms[position], position, shapes))
    unsure = (n for n in pairs if Dim in map(type, n) and not same_size(*n) and str(n[0]) != "1")
    relations = tuple({str(pair): pair for pair in unsure}.values())
    conditions = {
        str(each): each for n in needed for each in inference.conditions(terms[n], shapes)
    }
    is_reshaped = any(isinstance(terms[position].detail, Reshaped) for position in needed)
    is_reshaped |= any(base_of(terms[position]) is not None for position in needed)
    numbered = dict(enumerate(stored, first))
    last = tuple(conditions.values()), frozenset(kept), is_reshaped
    return Passes(tuple(passes), arrays, results, faults, lengths, relations, numbered, *last)


def _broadcasts(passes: Sequence[Pass], shapes: Sequence[Shape]) -> Iterator[tuple[Size, Size]]:
    for work in passes:
        for array, read in work.taken(Op.INPUT):
            yield from zip(shapes[array][::-1], read.shape[::-1], strict=True)


def _absorbed(term: Term, position: int, shapes: Shapes) -> Iterator[tuple[Size, Size]]:
    """Yield each symbolic size that a step broadcasts to a fixed one, even if nothing reads it."""
    is_elementwise = term.op not in (
        Op.REDUCE,
        Op.UNROLLED,
        Op.RANGE,
        Op.EXPAND,
        Op.MASKED,
        *SHAPING,
    )
    for each in term.operands if is_elementwise else ():
        pairs = zip(shapes[each][::-1], shapes[position][::-1], strict=False)
        yield from (pair for pair in pairs if isinstance(pair[1], int))


def _stored_operands(terms: Sequence[Term], position: int, kept: set[int]) -> list[int]:
    """Return the operands of a term that an earlier pass must have finished."""
    op, operands, _, _ = terms[position]
    whole = operands if op is Op.TABLE else [_length_of(terms, terms[position])]
    computed = (each for each in operands if terms[each].op is not Op.ARGUMENT)
    return [n for n in computed if n in whole or n in kept or terms[n].op is Op.REDUCE]


def _sweep(terms: Sequence[Term], write: Write, own: SharedPass | None) -> object:
    """Return what the writes that can share a pass have in common."""
    position, shape, axes = write.end, write.shape, _axes(terms, write)
    if own and len(axes) == len(shape):
        return str(shape), own
    if (row := row_of(terms[position])) and row.form.is_scatter and not write.is_beneath:
        # Columns under one mask are copied together.
        return (str(shape), terms[position].operands[1]) if row.form is Form.SELECTION else position
    return str(shape), () if len(axes) == len(shape) else axes


def _axes(terms: Sequence[Term], write: Write) -> tuple[int, ...]:
    return reduce.axes if (reduce := write.reduce(terms[write.end])) else ()


def _length_of(terms: Sequence[Term], term: Term) -> int | None:
    """Return the operand that holds a result's length, if the data decides that."""
    has_one = term.op is Op.REDUCE and len(term.operands) > 1 and base_of(term) is None
    return term.operands[1] if has_one and terms[term.operands[1]].op is not Op.SIZE else None
