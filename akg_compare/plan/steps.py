"""Lays out a program's passes for its operands' shapes and strides, for any target."""

from collections.abc import Sequence
from typing import NamedTuple

from akg_compare import dtypes
from akg_compare.errors import ShapeError
from akg_compare.ir.program import Program
from akg_compare.ir.reductions import Form
from akg_compare.plan import layout, passes
from akg_compare.plan.commands import Number
from akg_compare.plan.layout import Layout, Loops, Operand
from akg_compare.plan.passes import Expression, Pass, Passes
from akg_compare.plan.views import View
from akg_compare.shapes.rules import surviving_axes

MAX_ELEMENTS = 1 << 62


class Signature(NamedTuple):
    """All that the compiler needs to know of one kernel, apart from the target."""

    expression: Expression
    layout: Layout


class Step(NamedTuple):
    """One launch, if `condition` holds. Its frame is pointers, scalars, then `arguments`."""

    work: Pass
    loops: Loops
    arguments: Sequence[Number]
    traffic: Number
    condition: Number = 1

    @property
    def signature(self) -> Signature:
        return Signature(self.work.expression, self.loops.layout)

    @property
    def elements(self) -> int:
        return self.work.elements


class Plan(NamedTuple):
    """A call's passes, the arrays that they write by number, and their launches."""

    split: Passes
    arrays: dict[int, View]
    steps: list[Step]


def plan(
    program: Program, operands: Sequence[View], out: View | None = None, c_order: bool = False
) -> Plan:
    """Plan a call. Results follow their inputs' memory order, unless `c_order` is set."""
    split = passes.split(program, [each.shape for each in operands])
    views = dict(enumerate(operands)) | ({} if out is None else {split.results[0]: out})
    steps = []
    for work in split.passes:
        if work.elements > MAX_ELEMENTS:
            raise (MemoryError if work.stored else ShapeError)(
                f"{describe(program, operands)} broadcast to {work.shape}, more than the limit of "
                "2**62 elements; work on parts of them"
            )
        known = [views[n].against(work.shape) for n in (*work.inputs, *work.stored) if n in views]
        rank = len(work.shape)
        order = list(range(rank)) if work.packs_bits else layout.memory_order(work.shape, known)
        for array, axes in zip(work.outputs, work.reduced, strict=True):
            shape, dtype = split.arrays[array]
            kept = surviving_axes(rank, axes, keepdims=len(shape) == rank)
            own = [kept.index(axis) for axis in order if axis in kept]
            follows = len(own) == len(shape) and not c_order
            views.setdefault(array, View.dense(dtype, shape, own if follows else None))
        if work.elements:
            steps.append(laid_out(work, views, order))
    return Plan(split, {array: views[array] for array in split.arrays}, steps)


def laid_out(work: Pass, views: dict[int, View], order: Sequence[int]) -> Step:
    """Return the step of a pass that has elements, with its axes in this order."""
    seen = seen_by(work, views)
    loops = layout.choose(work.shape, order, seen, work.reduced_axes, work.packs_bits)
    # Broadcast operands are read from the cache, but not for free.
    widest = max(dtypes.itemsize(term.dtype) for term in work.expression.terms)
    traffic = max(sum(views[n].nbytes for n in work.inputs + work.outputs), work.elements * widest)
    return Step(work, loops, loops.arguments(work.shape, seen), traffic)


def describe(program: Program, operands: Sequence[View]) -> str:
    """Name a call's arrays with their shapes, for an error message."""
    named = zip(program.names, operands, strict=True)
    arrays = ((name, view) for name, view in named if view.dtype not in dtypes.WEAK_DEFAULT)
    return " and ".join(f"{name} of shape {view.shape}" for name, view in arrays)


def seen_by(work: Pass, views: dict[int, View]) -> list[Operand]:
    """Return a pass's inputs and outputs with a stride for each of its axes."""
    seen, rank = [views[each].against(work.shape) for each in work.inputs], len(work.shape)
    indexed = [array for array, row in work.reductions if row.form is not Form.TOTALS]
    for array, axes in zip(work.outputs, work.reduced, strict=True):
        view = views[array]
        if array in indexed:
            seen.append(Operand(layout.dense_strides(work.shape, range(rank))))
        else:
            kept = surviving_axes(rank, axes, keepdims=len(view.shape) == rank)
            strides = dict(zip(kept, view.strides, strict=True))
            own = tuple(0 if axis in axes else strides[axis] for axis in range(rank))
            seen.append(Operand(own, dtypes.width(view.dtype)))
    return seen
