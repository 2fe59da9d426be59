"""Lays out one pass for its operands' shapes and strides, for any target."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.ir.ops import Op
from akg_compare.ir.plan import commands, layout
from akg_compare.ir.plan.commands import Code, Command, Extent, Number, Numbers, Use, compute
from akg_compare.ir.plan.expressions import Axes, Expression
from akg_compare.ir.plan.layout import Channel, Layout, Loops, Shift, Strided
from akg_compare.ir.plan.passes import Pass, Passes
from akg_compare.ir.plan.strided import View
from akg_compare.ir.reductions import REDUCTIONS, Form
from akg_compare.ir.shapes.dims import Shape
from akg_compare.ir.shapes.rules import surviving_axes
from akg_compare.ir.shapes.views import along

MAX_ELEMENTS = 1 << 62
# The rows by which the inputs of a stencil may be apart.
_REACH = 8

Views = Mapping[int, View]


class Signature(NamedTuple):
    """All that the compiler needs to know of one kernel, apart from the target."""

    expression: Expression
    layout: Layout


class Step(NamedTuple):
    """One launch, if `condition` holds. Its frame is pointers, scalars, then `arguments`.

    Those are the extents, the strides that are not compiled in, the sizes that it takes as
    numbers, and those of its tables.
    """

    work: Pass
    loops: Loops
    arguments: Numbers
    traffic: Number
    condition: Number = 1
    # The bytes from each array's first element to the first that the kernel reads or writes.
    offsets: Shape = ()
    # What it touches of each array, from there.
    footprints: Sequence[Extent] = ()

    @property
    def signature(self) -> Signature:
        return Signature(self.work.expression, self.loops.layout)

    @property
    def elements(self) -> int:
        return self.work.elements

    def guards(self, work: Pass, views: Views) -> list[Number]:
        """Return the conditions under which its kernel serves these sizes and strides too."""
        seen = seen_by(work, views)
        pairs = [*self.loops.requirements(work.shape, seen)]
        for slot, first, start in self.loops.layout.channels:
            own, other = (_offset(views[work.inputs[n]], work.reads[n].axes) for n in (slot, first))
            pairs.append((own, other + start * dtypes.itemsize(work.reads[slot].dtype)))
            pairs += zip(seen[slot].strides, seen[first].strides, strict=True)
        return [compute(Code.EQUAL, *pair) for pair in pairs]

    def on(self, work: Pass, views: Views) -> "Step":
        """Return the step with its numbers taken from these sizes and strides."""
        arguments = self.loops.arguments(work.shape, seen_by(work, views))
        footprints = [*_footprints(work, views, self.loops.layout, arguments)]
        arguments += map(commands.as_int64, work.numbers)
        for array, read in work.taken(Op.TABLE):
            length = views[array].nbytes // dtypes.itemsize(read.dtype)
            # A table of several axes has no gaps.
            arguments += length, views[array].strides[0] if len(views[array].shape) == 1 else 1
        arguments += (views[n].size for n, row in work.reductions if row.form in SIZED)
        every = (*(read.axes for read in work.reads), *work.places)
        pairs = zip(work.inputs + work.outputs, every, strict=True)
        offsets = tuple(_offset(views.get(array), axes or ()) for array, axes in pairs)
        return self._replace(arguments=arguments, offsets=offsets, footprints=footprints)


def _footprints(work: Pass, views: Views, loops: Layout, arguments: Numbers) -> Iterator[Extent]:
    """Yield what a kernel touches of each array, by the extents and strides that it is given."""
    counts, free = arguments[: loops.rank], iter(arguments[loops.rank :])
    kinds = [*((Use.READ, each.dtype, each.op, ()) for each in work.reads)] + [
        (Use.WRITE, sink.dtype, sink.reduction, axes)
        for sink, axes in zip(work.expression.sinks, work.reduced, strict=True)
    ]
    arrays = work.inputs + work.outputs
    for array, access, (use, dtype, how, axes) in zip(arrays, loops.accesses, kinds, strict=True):
        size, unit = dtypes.itemsize(dtype), dtypes.itemsize(dtypes.part_of(dtype))
        strides = [(next(free) if each is None else each) * unit for each in access.strides]
        row = REDUCTIONS.get(how) if use is Use.WRITE and how else None
        if how is Op.TABLE or (row and row.form in SIZED):
            # The kernel is told its length.
            yield Extent(use, 0, views[array].nbytes)
        elif row and not row.form.keeps_axes:
            found = views[array].shape[0]
            yield Extent(use, 0, math.prod(row.shape(work.shape, axes, False, found)) * size)
        else:
            yield Extent(use, 0, size, [*zip(counts, strides, strict=True)])


# The forms of a result whose length a kernel is told.
SIZED = (Form.BINS, Form.SET, Form.RUNS, Form.ORDERED, Form.ATOMIC)


class Length(NamedTuple):
    """A size that a kernel finds, and what must hold once it is known."""

    size: Command
    checks: list[Number]


class Plan(NamedTuple):
    """A call's passes, the arrays that they write by number, and their launches."""

    split: Passes
    arrays: dict[int, View]
    steps: list[Step]
    # By the array that starts with each.
    lengths: dict[int, Length]
    # What must hold of the sizes that are given.
    checks: Numbers = ()


def laid_out(work: Pass, views: Views, order: Sequence[int]) -> Step:
    """Return the step of a pass that has elements, with its axes in this order."""
    seen = seen_by(work, views)
    is_serial = any(row.form is Form.RUNS for _, row in work.reductions)
    loops = layout.choose(work.shape, order, seen, work.reduced_axes, work.is_in_order, is_serial)
    # Broadcast operands are read from the cache, but not for free.
    widest = max(dtypes.itemsize(term.dtype) for term in work.expression.terms)
    touched = Counter([*(array for array, _ in work.taken(Op.INPUT)), *work.stored])
    moved = {n: views[n].nbytes for n in (*touched, *work.outputs)}
    for array, times in touched.items():
        most = times * work.elements * dtypes.itemsize(views[array].dtype)
        moved[array] = min(moved[array], most) if isinstance(moved[array], int) else 0
    traffic = max(sum(n for n in moved.values() if isinstance(n, int)), work.elements * widest)
    if all(row.form is Form.RANKS for _, row in work.reductions) and work.reductions:
        traffic += sum(views[array].nbytes for array, _ in work.taken(Op.TABLE))
    step = Step(work, with_rows(work, loops), (), traffic).on(work, views)
    numbers = [*step.offsets, *(stride for each in seen for stride in each.strides)]
    if step.loops is not loops or Command in map(type, numbers):
        return step
    shifts = tuple(_shifts(work, loops, seen, step.offsets)) if loops.layout.rank > 1 else ()
    channels = tuple(_channels(work, loops.layout, seen, step.offsets))
    shared = loops.layout._replace(shifts=shifts, channels=channels)
    return step._replace(loops=loops._replace(layout=shared))


def _channels(
    work: Pass, loops: Layout, seen: Sequence[Strided], offsets: Shape
) -> Iterator[Channel]:
    """Yield the inputs that lie between two elements of another, as a pixel's green does."""
    firsts: dict[tuple[int, Strided], int] = {}
    for slot in sorted(range(len(work.inputs)), key=offsets.__getitem__):
        stride, read = loops.accesses[slot].strides[-1], work.reads[slot]
        if read.op is Op.INPUT and seen[slot].width == 1 and stride and stride > 1:
            first = firsts.setdefault(key := (work.inputs[slot], seen[slot]), slot)
            start = (offsets[slot] - offsets[first]) // dtypes.itemsize(read.dtype)
            if start >= stride:
                firsts[key] = slot
            elif slot != first:
                yield Channel(slot, first, start)


def _shifts(work: Pass, loops: Loops, seen: Sequence[Strided], offsets: Shape) -> Iterator[Shift]:
    """Yield the inputs that read the same array as an earlier one, a few rows apart."""
    firsts: dict[tuple[int, Strided], list[int]] = {}
    for slot, (array, read) in enumerate(zip(work.inputs, work.reads, strict=True)):
        row = seen[slot].strides[loops.groups[-2][-1]] * dtypes.itemsize(dtypes.part_of(read.dtype))
        if read.op is Op.INPUT and row:
            alike = firsts.setdefault((array, seen[slot]), [])
            gaps = ((first, *divmod(offsets[slot] - offsets[first], row)) for first in alike)
            near = [
                Shift(slot, n, rows) for n, rows, rest in gaps if abs(rows) <= _REACH and not rest
            ]
            yield from near[:1]
            alike += [] if near else [slot]


def with_rows(work: Pass, loops: Loops) -> Loops:
    """Give a selection a loop over its mask, even if that has one element."""
    (terms, (sink, *_)), rows = work.expression, work.reductions
    if not rows or rows[0][1].form is not Form.SELECTION:
        return loops
    row = terms[terms[sink.term].operands[1]].place
    accesses = loops.layout.accesses
    if any(stride != 0 for stride in accesses[row].strides):
        return loops
    longer = (own._replace(strides=(int(n == row), *own.strides)) for n, own in enumerate(accesses))
    wider = loops.layout._replace(rank=loops.layout.rank + 1, accesses=tuple(longer))
    return Loops(wider, ((), *loops.groups))


def memory_order(work: Pass, views: Views) -> list[int]:
    """Return a pass's axes, outermost first, by the vote of those of its arrays that exist."""
    rank, whole = len(work.shape), tuple(along(*each) for each in enumerate(work.shape))
    pairs = [(array, read.axes) for array, read in work.taken(Op.INPUT)]
    outputs = zip(work.outputs, work.places, strict=True)
    pairs += ((n, place or whole) for n, place in outputs if n in work.stored and n in views)
    known = [_seen(rank, views[array], axes) for array, axes in pairs]
    return [*range(rank)] if work.is_in_order else layout.memory_order(work.shape, known)


def seen_by(work: Pass, views: Views) -> list[Strided]:
    """Return a pass's inputs and outputs with a stride for each of its axes."""
    rank, forms = len(work.shape), {array: row.form for array, row in work.reductions}
    seen = [_seen(rank, views.get(n), read.axes) for n, read in zip(*work[2:4], strict=True)]
    for array, axes, place in zip(work.outputs, work.reduced, work.places, strict=True):
        view, form = views[array], forms.get(array, Form.TOTALS)
        if place is not None:
            seen.append(_seen(rank, view, place))
        elif form.keeps_axes:
            kept = surviving_axes(rank, axes, keepdims=len(view.shape) == rank)
            strides = dict(zip(kept, view.strides, strict=True))
            own = tuple(0 if axis in axes else strides[axis] for axis in range(rank))
            seen.append(Strided(own, dtypes.width(view.dtype)))
        elif form is Form.SCAN:
            # These strides count lines, so the scanned axis keeps a loop of its own.
            lines = [1 if axis in axes else size for axis, size in enumerate(work.shape)]
            own = layout.dense_strides(lines, range(rank))
            seen.append(Strided(tuple(0 if n in axes else own[n] for n in range(rank))))
        elif form.is_scatter:
            rows = view.strides[1:] if form is Form.SELECTION else ()
            seen.append(Strided((*[0] * len(axes), *rows), dtypes.width(view.dtype)))
        else:
            seen.append(Strided(layout.dense_strides(work.shape, range(rank))))
    return seen


def reshape_gaps(work: Pass, views: Views) -> Iterator[Number]:
    """Yield the numbers that are 0 if each input has the strides that its reshapes need."""
    for array, read in zip(work.inputs, work.reads, strict=True):
        yield from (gap for axis, gap in _strides(views.get(array), read.axes).items() if axis < 0)


def _seen(rank: int, view: View | None, axes: Axes) -> Strided:
    strides, width = _strides(view, axes), dtypes.width(view.dtype) if view else 1
    fixed = (each.size for each in axes if not each.moves and isinstance(each.size, int))
    turns = [size for size in fixed if 1 < size <= layout.SHORT_AXIS]
    own = tuple(strides.get(axis, 0) for axis in range(rank))
    return Strided(own, width, turns[-1] if turns else None)


def _strides(view: View | None, axes: Axes) -> dict[int, Number]:
    """Return the stride on each axis that some index moves along. A position has no view."""
    full, strides = [index.size for index in axes], dict[int, Number]()
    own = _moves(view, full) if view and axes else layout.dense_strides(full, range(len(full)))
    for index, stride in zip(axes, own, strict=True):
        for axis, step in index.moves:
            strides[axis] = strides.get(axis, 0) + stride * step
    return strides


def _moves(view: View, full: Sequence[Number]) -> list[Number]:
    """Return the strides, with 0 for an axis of size 1 that is broadcast."""
    axes = zip(view.shape, full, view.strides, strict=True)
    return [
        s if n == size else 0 if n == 1 else s * compute(Code.EQUAL, n, size) for n, size, s in axes
    ]


def _offset(view: View | None, axes: Axes) -> Number:
    if view is None or all(index.start == 0 for index in axes):
        return 0
    moves = view._replace(strides=tuple(_moves(view, [index.size for index in axes])))
    return sum(index.start * move for index, move in zip(axes, moves.byte_strides, strict=True))
