"""Turns the plan of one call into that of its family, which `runtime/native/keys.c` finds.

Two calls are of one family if the same axes have the size 1 or equal sizes, their strides come in
the same order and pattern, and they have about as many elements.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from akg_compare import dtypes
from akg_compare.ir.inference import resolve
from akg_compare.ir.program import Program
from akg_compare.plan import layout, passes, variants
from akg_compare.plan.commands import Code, Command, Number, Status, at_most, compute, require
from akg_compare.plan.expressions import Fixed
from akg_compare.plan.steps import Plan, seen_by
from akg_compare.plan.views import View
from akg_compare.shapes.dims import Shape, Size, dim

# How far a pass may outgrow the call that was planned, whose threads and checks it keeps.
_GROWTH, _ALWAYS_SMALL = 4, 2048


def generalised(
    program: Program, plan: Plan, given: Mapping[int, View], geometry: Sequence[Command]
) -> tuple[Plan, list[Number]] | None:
    """Return the family's plan, and checks that end it with `BAD_SIZE` if a call does not fit.

    `geometry` has the size and the stride in bytes of each axis of the `given` arrays, in turn.
    A call has no family if it sweeps a selection, or if its plan rests on a size's very value.
    """
    if not all(isinstance(step.elements, int) and step.condition == 1 for step in plan.steps):
        return None
    own_sizes = [size for view in given.values() for size in view.shape]
    numbers = dict(zip(own_sizes[::-1], geometry[-2::-2], strict=True))
    axes = (axis for work in plan.split.passes for read in work.reads for axis in read.axes)
    fixed = {1, *(axis.size for axis in axes if isinstance(axis, Fixed))}
    symbols: dict[int, Size] = {n: n if n in fixed else dim(f"size{n}") for n in numbers}
    sizes = variants.Sizes({f"size{size}": number for size, number in numbers.items()})
    shapes = {n: tuple(symbols[size] for size in view.shape) for n, view in given.items()}
    operands = range(len(program.names))
    # With `array_equal`'s tests of the shapes decided, as they are for the whole family.
    terms, _ = resolve(program, [given[n].shape for n in operands])
    split = passes.split(program._replace(terms=tuple(terms)), [shapes[n] for n in operands])
    outs = [str(shapes[n]) == str(split.arrays[n].shape) for n in given if n not in operands]
    pairs = [*itertools.zip_longest(split.passes, plan.split.passes)]
    alike = (a and b and a._replace(shape=()) == b._replace(shape=()) for a, b in pairs)
    if not (all(outs) and all(alike) and len(plan.steps) == len(pairs)) or split.relations:
        return None

    lengths, strides = sizes.find(split), iter(geometry[1::2])
    views = {n: _operand(v, tuple(map(sizes, shapes[n])), strides) for n, v in given.items()}
    holds = [compute(Code.EQUAL, numbers[size], size) for size in fixed - {1}]
    is_bounded = len(plan.steps) == 1 and all(
        n in plan.steps[0].work.inputs + plan.split.results for n, v in given.items() if v.shape
    )
    steps = []
    for step, work in zip(plan.steps, split.passes, strict=True):
        work = work._replace(shape=tuple(map(sizes, work.shape)))
        for array in (each for each in work.outputs if each not in given):
            shape = tuple(map(sizes, split.arrays[array].shape))
            views[array] = _in_the_order_of(plan.arrays[array], shape)
        needed = step.loops.requirements(work.shape, seen_by(work, views))
        holds += [compute(Code.EQUAL, *pair) for pair in needed]
        if not is_bounded:
            holds.append(at_most(work.elements, max(_GROWTH * step.elements, _ALWAYS_SMALL)))
        steps.append(step.on(work, views))
    family = Plan(plan.split, {array: views[array] for array in plan.arrays}, steps, lengths)
    return family, [require(each, Status.BAD_SIZE) for each in holds]


def _in_the_order_of(model: View, shape: Shape) -> View:
    dtype, sizes, strides = model
    order = sorted(range(len(sizes)), key=lambda axis: (-strides[axis], sizes[axis] != 1))
    is_in_order = strides == layout.dense_strides(sizes, range(len(sizes)), dtypes.width(dtype))
    return View.dense(dtype, shape, None if is_in_order else order)


def _operand(view: View, shape: Shape, strides: Iterator[Command]) -> View:
    in_bytes, width = list(itertools.islice(strides, len(shape))), dtypes.width(view.dtype)
    if view.is_dense:
        return View.dense(view.dtype, shape)
    unit, keyed = dtypes.itemsize(view.dtype) // width, (0, width, -width, 2 * width)
    axes = zip(view.shape, view.strides, in_bytes, strict=True)
    own = (stride if size == 1 or stride in keyed else free // unit for size, stride, free in axes)
    return View(view.dtype, shape, tuple(own))
