"""Turns the plan of one call into that of its family, which `runtime/native/keys.c` finds.

Two calls are of one family if the same axes have the size 1 or equal sizes, their strides come in
the same order and pattern, and they have about as many elements.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from akg_compare import dtypes
from akg_compare.errors import ShapeError
from akg_compare.ir.inference import resolve
from akg_compare.ir.ops import SHAPING, Op
from akg_compare.ir.plan import commands, layout, passes, variants
from akg_compare.ir.plan.commands import Code, Command, Number, Status, at_most, compute, negation
from akg_compare.ir.plan.expressions import MustStore
from akg_compare.ir.plan.passes import Pass
from akg_compare.ir.plan.steps import Plan, reshape_gaps
from akg_compare.ir.plan.storing import NETWORK_AXIS
from akg_compare.ir.plan.strided import View
from akg_compare.ir.program import Program
from akg_compare.ir.reductions import Form
from akg_compare.ir.shapes.dims import Shape, Size, dim, symbols_in
from akg_compare.ir.shapes.sizes import Guard, of_arguments, substituted

# How far a pass may outgrow the call that was planned, whose threads and checks it keeps.
_GROWTH, _ALWAYS_SMALL = 4, 2048


def generalised(
    program: Program,
    plan: Plan,
    given: Mapping[int, View],
    geometry: Sequence[Command],
    guards: Sequence[Guard] = (),
) -> tuple[Plan, list[Number]] | None:
    """Return the family's plan, and checks that end it with `BAD_SIZE` if a call does not fit.

    `geometry` has the size and the stride in bytes of each axis of the `given` arrays, in turn.
    A call has no family if it reads a selection, or if its plan depends on a size's exact value.
    A call fits only if it gives the `guards` of the program's trace the same values.
    """
    if not all(isinstance(step.elements, int) and step.condition == 1 for step in plan.steps):
        return None
    own_sizes = [size for view in given.values() for size in view.shape]
    numbers = dict(zip(own_sizes[::-1], geometry[-2::-2], strict=True))
    indices = (index for work in plan.split.passes for index in work.indices if not index.moves)
    fixed = {1, *(n.size for n in indices if n.size in numbers and n.size <= layout.SHORT_AXIS)}
    symbols: dict[int, Size] = {n: n if n in fixed else dim(f"size{n}") for n in numbers}
    sizes = variants.Sizes({f"size{size}": number for size, number in numbers.items()})
    shapes = {n: tuple(symbols[size] for size in view.shape) for n, view in given.items()}
    operands = range(len(program.names))
    # With `array_equal`'s tests of the shapes decided, as they are for the whole family.
    decided, _ = resolve(program, [given[n].shape for n in operands])
    both = zip(program.terms, decided, strict=True)
    terms = tuple(new if old.op is Op.IF_SAME_SHAPE else old for old, new in both)
    has_views = any(term.op in SHAPING for term in terms)
    taken = {array for work in plan.split.passes for array, _ in work.taken(Op.INPUT)}
    reread = (plan.split.arrays[array].shape for array in taken & plan.split.arrays.keys())
    if plan.split.conditions or symbols_in(reread):
        return None
    if has_views and any(term.op is Op.IF_SAME_SHAPE for term in program.terms):
        return None
    named, own = [shapes[n] for n in operands], [given[n] for n in operands]
    choices = plan.split.kept, plan.split.on_gpu
    try:
        split = passes.split(program._replace(terms=terms), named, own, *choices)
    except (ShapeError, MustStore):
        # As symbols, the sizes of its views nest too deep, or no longer say which piece is read.
        return None
    outs = [str(shapes[n]) == str(split.arrays[n].shape) for n in given if n not in operands]
    pairs = [*itertools.zip_longest(split.passes, plan.split.passes)]
    alike = (a and b and _form(a) == _form(b) for a, b in pairs)
    if not (all(outs) and all(alike) and len(plan.steps) == len(pairs)) or split.relations:
        return None

    (lengths, _), strides = sizes.find(split), iter(geometry[1::2])
    views = {n: operand(v, tuple(map(sizes, shapes[n])), strides) for n, v in given.items()}
    holds = [compute(Code.EQUAL, numbers[size], size) for size in fixed - {1}]
    holds += [negation(sizes(size)) for size, _ in split.conditions]
    for size, value in guards:
        holds.append(compute(Code.EQUAL, sizes(substituted(size, of_arguments(named))), value))
    # A lone pass over all the arrays can grow only as they do, which the family's key bounds.
    is_bounded = (
        len(plan.steps) == 1
        and not has_views
        and all(
            n in plan.steps[0].work.inputs + plan.split.results for n, v in given.items() if v.shape
        )
    )
    steps = []
    for step, work in zip(plan.steps, split.passes, strict=True):
        work = work.sized(sizes)
        for array in (each for each in work.outputs if each not in given):
            shape = tuple(map(sizes, split.arrays[array].shape))
            views[array] = _in_the_order_of(plan.arrays[array], shape)
        holds += step.guards(work, views)
        holds += [*map(negation, reshape_gaps(work, views)), work.elements] if has_views else []
        if (row := next(iter(work.reductions), None)) and row[1].form is Form.RANKED:
            # A short axis gets a network instead.
            was, now = (math.prod(n.shape[a] for a in n.reduced[0]) for n in (step.work, work))
            holds += [at_most(NETWORK_AXIS + 1, now)] if was > NETWORK_AXIS else []
        if not is_bounded:
            holds.append(at_most(work.elements, max(_GROWTH * step.elements, _ALWAYS_SMALL)))
        steps.append(step.on(work, views))
    family = Plan(plan.split, {array: views[array] for array in plan.arrays}, steps, lengths)
    return family, [commands.require(each, Status.BAD_SIZE) for each in holds]


def _form(work: Pass) -> object:
    """Return all of a pass but its sizes."""
    return work._replace(shape=(), reads=(), numbers=(), places=()), [n.op for n in work.reads]


def _in_the_order_of(model: View, shape: Shape) -> View:
    dtype, sizes, strides = model
    order = sorted(range(len(sizes)), key=lambda axis: (-strides[axis], sizes[axis] != 1))
    is_in_order = strides == layout.dense_strides(sizes, range(len(sizes)), dtypes.width(dtype))
    return View.dense(dtype, shape, None if is_in_order else order)


def operand(view: View, shape: Shape, strides: Iterator[Command]) -> View:
    """Return a view for its whole family, which takes a stride in bytes for each axis."""
    in_bytes, width = list(itertools.islice(strides, len(shape))), dtypes.width(view.dtype)
    if view.is_dense:
        return View.dense(view.dtype, shape)
    unit, keyed = dtypes.itemsize(view.dtype) // width, (0, width, -width, 2 * width)
    axes = zip(view.shape, view.strides, in_bytes, strict=True)
    own = (stride if size == 1 or stride in keyed else free // unit for size, stride, free in axes)
    return View(view.dtype, shape, tuple(own))
