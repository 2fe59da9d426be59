"""Turns the plan of one call into that of its family, which `runtime/native/keys.c` finds.

Two calls are of one family if the same axes have the size 1 or equal sizes, their strides come in
the same order and pattern, and they have about as many elements.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from akg_compare import dtypes
from akg_compare.ir.ops import Reduce
from akg_compare.ir.program import Program
from akg_compare.ir.reductions import REDUCTIONS, Form
from akg_compare.plan.commands import Code, Command, Number, Status, at_most, compute, require
from akg_compare.plan.steps import Plan, seen_by
from akg_compare.plan.views import View
from akg_compare.shapes.dims import Shape

# How far a pass may outgrow the call that was planned, whose threads and checks it keeps.
_GROWTH, _ALWAYS_SMALL = 4, 2048


def has_family(program: Program, has_out: bool) -> bool:
    """Say whether a plan depends on no size but the operands' own, such as that of packed bits."""
    used = {position for term in program.terms for position in term.operands}
    details = (program.terms[each].detail for each in used.union(program.results * has_out))
    return all(REDUCTIONS[d.name].form is Form.TOTALS for d in details if isinstance(d, Reduce))


def generalised(
    plan: Plan, given: Mapping[int, View], geometry: Sequence[Command]
) -> tuple[Plan, list[Number]]:
    """Return the family's plan, and checks that end it with `BAD_SIZE` if a call does not fit.

    `geometry` has the size and the stride in bytes of each axis of the `given` arrays, in turn.
    """
    own_sizes = [size for view in given.values() for size in view.shape]
    numbers: dict[int, Number] = dict(zip(own_sizes[::-1], geometry[-2::-2], strict=True)) | {1: 1}

    def sized(shape: Shape) -> Shape:
        return tuple(numbers[size] for size in shape)

    strides = iter(geometry[1::2])
    views = {n: _operand(view, sized(view.shape), strides) for n, view in given.items()}
    steps, holds = [], []
    is_bounded = len(plan.steps) == 1 and all(
        n in plan.steps[0].work.inputs + plan.split.results for n, v in given.items() if v.shape
    )
    for step in plan.steps:
        work = step.work._replace(shape=sized(step.work.shape))
        rows = {array: row for array, row in work.reductions if row.form is not Form.TOTALS}
        for array in (each for each in work.outputs if each not in given):
            dtype, shape, own = plan.arrays[array]
            order = sorted(range(len(shape)), key=lambda axis: (-own[axis], shape[axis] != 1))
            shape = rows[array].shape(work.shape, (), False) if array in rows else sized(shape)
            views[array] = View.dense(dtype, shape, order)
        seen = seen_by(work, views)
        pairs = step.loops.requirements(work.shape, seen)
        holds += [compute(Code.EQUAL, *pair) for pair in pairs if pair[0] is not pair[1]]
        if not is_bounded:
            holds.append(at_most(work.elements, max(_GROWTH * step.elements, _ALWAYS_SMALL)))
        steps.append(step._replace(arguments=step.loops.arguments(work.shape, seen)))
    family = Plan(plan.split, {array: views[array] for array in plan.arrays}, steps)
    return family, [require(each, Status.BAD_SIZE) for each in holds]


def _operand(view: View, shape: Shape, strides: Iterator[Command]) -> View:
    in_bytes, width = list(itertools.islice(strides, len(shape))), dtypes.width(view.dtype)
    if view.is_dense:
        return View.dense(view.dtype, shape)
    unit, keyed = dtypes.itemsize(view.dtype) // width, (0, width, -width, 2 * width)
    axes = zip(view.shape, view.strides, in_bytes, strict=True)
    own = (stride if size == 1 or stride in keyed else free // unit for size, stride, free in axes)
    return View(view.dtype, shape, tuple(own))
