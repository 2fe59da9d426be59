"""Lays out one pass for its operands' shapes and strides, for any target."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.ir.ops import Op
from akg_compare.ir.reductions import Form
from akg_compare.plan import layout
from akg_compare.plan.commands import Code, Command, Number, Numbers, compute
from akg_compare.plan.expressions import Expression, Fixed, Read
from akg_compare.plan.layout import Layout, Loops, Operand
from akg_compare.plan.passes import Pass, Passes
from akg_compare.plan.views import View
from akg_compare.shapes.rules import surviving_axes

MAX_ELEMENTS = 1 << 62

Views = Mapping[int, View]


class Signature(NamedTuple):
    """All that the compiler needs to know of one kernel, apart from the target."""

    expression: Expression
    layout: Layout


class Step(NamedTuple):
    """One launch, if `condition` holds. Its frame is pointers, scalars, then `arguments`.

    Those are the extents, the strides that are not compiled in, and the sizes of its tables.
    """

    work: Pass
    loops: Loops
    arguments: Numbers
    traffic: Number
    condition: Number = 1
    # The bytes from each input's first element to the first that the kernel reads.
    offsets: Numbers = ()

    @property
    def signature(self) -> Signature:
        return Signature(self.work.expression, self.loops.layout)

    @property
    def elements(self) -> int:
        return self.work.elements

    def on(self, work: Pass, views: Views) -> "Step":
        """Return the step with its numbers taken from these sizes and strides."""
        arguments = self.loops.arguments(work.shape, seen_by(work, views))
        for array, read in work.taken(Op.TABLE):
            length = views[array].nbytes // dtypes.itemsize(read.dtype)
            arguments += length, views[array].strides[0]
        arguments += (views[n].size for n, row in work.reductions if row.form in SIZED)
        offsets = [_offset(views.get(n), read) for n, read in zip(*work[2:4], strict=True)]
        return self._replace(arguments=arguments, offsets=offsets)


# The forms of a result whose length a kernel is told.
SIZED = (Form.BINS, Form.SET)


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


def laid_out(work: Pass, views: Views, order: Sequence[int]) -> Step:
    """Return the step of a pass that has elements, with its axes in this order."""
    seen = seen_by(work, views)
    loops = layout.choose(work.shape, order, seen, work.reduced_axes, work.is_in_order)
    # Broadcast operands are read from the cache, but not for free.
    widest = max(dtypes.itemsize(term.dtype) for term in work.expression.terms)
    moved = (views[n].nbytes for n in (*dict(work.taken(Op.INPUT)), *work.outputs))
    traffic = max(sum(each for each in moved if isinstance(each, int)), work.elements * widest)
    if all(row.form is Form.RANKS for _, row in work.reductions) and work.reductions:
        traffic += sum(views[array].nbytes for array, _ in work.taken(Op.TABLE))
    return Step(work, with_rows(work, loops), (), traffic).on(work, views)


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
    whole = Read(Op.INPUT, tuple(range(len(work.shape))), "")
    pairs = [*work.taken(Op.INPUT), *((n, whole) for n in work.stored if n in views)]
    known = [_seen(work, views[array], read) for array, read in pairs]
    return [*whole.axes] if work.is_in_order else layout.memory_order(work.shape, known)  # type: ignore[list-item]


def seen_by(work: Pass, views: Views) -> list[Operand]:
    """Return a pass's inputs and outputs with a stride for each of its axes."""
    seen = [_seen(work, views.get(n), read) for n, read in zip(*work[2:4], strict=True)]
    rank, forms = len(work.shape), {array: row.form for array, row in work.reductions}
    for array, axes in zip(work.outputs, work.reduced, strict=True):
        view, form = views[array], forms.get(array, Form.TOTALS)
        if form is Form.TOTALS:
            kept = surviving_axes(rank, axes, keepdims=len(view.shape) == rank)
            strides = dict(zip(kept, view.strides, strict=True))
            own = tuple(0 if axis in axes else strides[axis] for axis in range(rank))
            seen.append(Operand(own, dtypes.width(view.dtype)))
        elif form.is_scatter:
            seen.append(Operand((*[0] * len(axes), *view.strides[1:]), dtypes.width(view.dtype)))
        else:
            seen.append(Operand(layout.dense_strides(work.shape, range(rank))))
    return seen


def _seen(work: Pass, view: View | None, read: Read) -> Operand:
    full = work.sizes_under(read)
    own = _moves(view, full) if view and read.axes else layout.dense_strides(full, range(len(full)))
    strides = dict(zip(read.axes, own, strict=True))
    width = dtypes.width(read.dtype if view is None else view.dtype)
    turns = next((each.size for each in read.axes if isinstance(each, Fixed)), None)
    return Operand(tuple(strides.get(axis, 0) for axis in range(len(work.shape))), width, turns)


def _moves(view: View, full: Sequence[Number]) -> list[Number]:
    """Return the strides, with 0 for an axis of size 1 that is broadcast."""
    axes = zip(view.shape, full, view.strides, strict=True)
    return [
        s if n == size else 0 if n == 1 else s * compute(Code.EQUAL, n, size) for n, size, s in axes
    ]


def _offset(view: View | None, read: Read) -> Number:
    if view is None or not any(isinstance(each, Fixed) for each in read.axes):
        return 0
    full = [
        n.size if isinstance(n, Fixed) else own
        for n, own in zip(read.axes, view.shape, strict=True)
    ]
    moves = view._replace(strides=tuple(_moves(view, full))).byte_strides
    return sum(
        n.at * move for n, move in zip(read.axes, moves, strict=True) if isinstance(n, Fixed)
    )
