"""Splits a program, for given shapes, into passes over memory, each of which is one kernel.

Results of one shape share a pass. One ends only where another step needs a whole array: a
reduction, a table, or a term that `storing` keeps.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from akg_compare.ir import inference
from akg_compare.ir.inference import Shapes
from akg_compare.ir.ops import SHAPING, Fault, Op
from akg_compare.ir.plan import storing
from akg_compare.ir.plan.expressions import (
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
from akg_compare.ir.shapes.dims import Dim, Shape, Size, SizeExpr, same_size, symbols_in
from akg_compare.ir.shapes.views import Condition, Index, Reshaped

_IN_C_ORDER = (Form.BITS, Form.SELECTION, Form.ORDERED, Form.MARKS, Form.SCAN)
# The operands of any other step broadcast to its shape.
_NOT_BROADCAST = (Op.REDUCE, Op.UNROLLED, Op.RANGE, Op.EXPAND, Op.MASKED, *SHAPING)
# The fields of a `Pass` that hold sizes.
_SIZED = ("shape", "reads", "numbers", "places")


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
    def symbols(self) -> set[str]:
        return symbols_in(getattr(self, field) for field in _SIZED)

    def sized(self, value_of: Callable[[Dim], SizeExpr]) -> "Pass":
        """Return it with a value in place of each symbolic size."""
        return self._replace(**{n: sizes.map_dims(getattr(self, n), value_of) for n in _SIZED})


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
    on_gpu: bool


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
    program = rewriting.program
    terms, shapes = inference.resolve(program, argument_shapes)
    storing.take_dense_tables(terms, views)
    storing.take_lengths(terms, shapes, argument_shapes)
    needed = reachable(terms, [*program.results, *program.faults])
    storing.unroll(terms, shapes, needed)
    storing.take_networks(terms, shapes, needed)
    results = program.results
    keeping = set(storing.to_keep(terms, shapes, needed, results, on_gpu) if kept is None else kept)
    keeping.update(rewriting.stored)
    while True:
        try:
            found = _split(rewriting, terms, shapes, needed, argument_shapes, keeping)
            for work in found.passes if kept is None else ():
                _check_reshapes(work, found.arrays, views)
            return found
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
        if broken := [seam for seam, gap in gaps.items() if not same_size(gap, 0)]:
            raise MustStore(reshape_of(broken[0]))


def _split(
    rewriting: Rewriting,
    terms: Sequence[Term],
    shapes: Shapes,
    needed: Sequence[int],
    argument_shapes: Sequence[Shape],
    kept: set[int],
) -> Passes:
    program, shared, depth = rewriting.program, rewriting.shared, dict[int, int]()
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
            key = (
                depth[write.end] - write.is_beneath,
                _group_key(terms, write, shared.get(write.end), rewriting.on_gpu),
            )
            groups.setdefault(key, []).append((array, write))
    # Callers know terms by their positions in the program that they gave.
    origins, passes, pairs = rewriting.origins, list[Pass](), []
    for key in sorted(groups, key=lambda key: key[0]):
        outputs, writes = zip(*groups[key], strict=True)
        body = KernelBody(terms, shapes, array_of, kept, writes)
        scalars = tuple(origins[each] for each in body.scalars)
        taken = tuple(body.inputs), tuple(body.reads), outputs, scalars
        reduced, places = zip(*((n.axes, n.place) for n in writes), strict=True)
        skipped = shared.get(writes[0].end, SharedPass(0)).skipped
        rest = reduced, tuple(body.numbers), places, len(passes)
        work = Pass(body.expression, writes[0].shape, *taken, *rest, skipped=skipped)
        passes.append(work._replace(lengths=frozenset(work.symbols & finders.keys())))
        pairs += body.relations

    arrays = {n: Array(shapes[p], terms[p].dtype) for n, p in enumerate(stored, first)}
    results = tuple(range(first, first + len(program.results)))
    causes = program.causes or [Fault.DIVISION_BY_ZERO] * len(program.faults)
    faults = {array_of[flag]: cause for flag, cause in zip(program.faults, causes, strict=True)}
    lengths = {name: array_of[length] for name, length in finders.items()}
    masked = (terms[position] for position in needed if terms[position].op is Op.MASKED)
    pairs += [pair for term in masked for pair in inference.relations(term, shapes)]
    array_shapes = [*argument_shapes, *(each.shape for each in arrays.values())]
    for array, read in (pair for work in passes for pair in work.taken(Op.INPUT)):
        pairs += zip(array_shapes[array][::-1], read.shape[::-1], strict=True)
    pairs += (pair for position in needed for pair in _absorbed(terms[position], position, shapes))
    unsure = (n for n in pairs if Dim in map(type, n) and not same_size(*n) and str(n[0]) != "1")
    relations = tuple({str(pair): pair for pair in unsure}.values())
    conditions = {
        str(each): each for n in needed for each in inference.conditions(terms[n], shapes)
    }
    is_reshaped = any(isinstance(terms[position].detail, Reshaped) for position in needed)
    is_reshaped |= any(base_of(terms[position]) is not None for position in needed)
    numbered = {array: origins[position] for array, position in enumerate(stored, first)}
    last = tuple(conditions.values()), frozenset(kept), is_reshaped, rewriting.on_gpu
    return Passes(tuple(passes), arrays, results, faults, lengths, relations, numbered, *last)


def _absorbed(term: Term, position: int, shapes: Shapes) -> Iterator[tuple[Size, Size]]:
    """Yield each symbolic size that a step broadcasts to a fixed one, even if nothing reads it."""
    for each in term.operands if term.op not in _NOT_BROADCAST else ():
        pairs = zip(shapes[each][::-1], shapes[position][::-1], strict=False)
        yield from (pair for pair in pairs if isinstance(pair[1], int))


def _stored_operands(terms: Sequence[Term], position: int, kept: set[int]) -> list[int]:
    """Return the operands of a term that an earlier pass must have finished."""
    op, operands, _, _ = terms[position]
    whole = operands if op is Op.TABLE else [_length_of(terms, terms[position])]
    computed = (each for each in operands if terms[each].op is not Op.ARGUMENT)
    return [n for n in computed if n in whole or n in kept or terms[n].op is Op.REDUCE]


def _group_key(terms: Sequence[Term], write: Write, own: SharedPass | None, on_gpu: bool) -> object:
    """Return what the writes that can share a pass have in common."""
    position, shape, axes = write.end, write.shape, write.axes
    if own and len(axes) == len(shape):
        return str(shape), own
    if (row := row_of(terms[position])) and row.form.is_scatter and not write.is_beneath:
        if row.form is Form.RANKED and not on_gpu:
            # Ranks among the same keys are found together.
            return str(shape), axes, terms[write.source].operands[0]
        # Columns under one mask are copied together.
        return (str(shape), terms[position].operands[1]) if row.form is Form.SELECTION else position
    return str(shape), () if len(axes) == len(shape) else axes


def _length_of(terms: Sequence[Term], term: Term) -> int | None:
    """Return the operand that holds a result's length, if the data decides that."""
    has_one = term.op is Op.REDUCE and len(term.operands) > 1 and base_of(term) is None
    return term.operands[1] if has_one and terms[term.operands[1]].op is not Op.SIZE else None
