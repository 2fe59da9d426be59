"""Plans one call, for its operands' shapes and strides."""

from collections.abc import Sequence

from akg_compare import dtypes
from akg_compare.errors import ShapeError
from akg_compare.ir.plan import passes, steps, variants
from akg_compare.ir.plan.passes import Pass
from akg_compare.ir.plan.steps import MAX_ELEMENTS, Plan
from akg_compare.ir.plan.strided import View
from akg_compare.ir.program import Program
from akg_compare.ir.shapes.dims import Dim
from akg_compare.ir.shapes.rules import surviving_axes


def plan(
    program: Program,
    operands: Sequence[View],
    out: View | None = None,
    c_order: bool = False,
    on_gpu: bool = False,
) -> Plan:
    """Plan a call. Results follow their inputs' memory order, unless `c_order` is set."""
    split = passes.split(program, [each.shape for each in operands], operands, on_gpu=on_gpu)
    c_order = c_order or split.needs_c_order
    views = dict(enumerate(operands)) | ({} if out is None else {split.results[0]: out})
    arrays = {n: passes.Array(view.shape, view.dtype) for n, view in views.items()} | split.arrays
    sizes, found, sized = variants.Sizes({}), list[steps.Step](), []
    lengths, _ = sizes.find(split)
    for work in split.passes:
        shapes = work.sizes, *(arrays[n].shape for n in work.inputs if n in arrays)
        if any(Dim in map(type, shape) for shape in shapes):
            # It sweeps a selection, whose length an earlier pass finds.
            views |= {n: sizes.dense(arrays[n]) for n in work.outputs if n not in views}
            both = variants.steps_of(work, arrays, views, sizes, {})
            found += (step for step in both if step.condition)
            sized.append(both[0].work)
            continue
        if work.elements > MAX_ELEMENTS:
            raise (MemoryError if work.stored else ShapeError)(
                f"{describe(program, operands)} broadcast to {work.shape}, more than the limit of "
                "2**62 elements; work on parts of them"
            )
        order = steps.memory_order(work, views)
        for array, axes, place in zip(work.outputs, work.reduced, work.places, strict=True):
            shape, dtype = tuple(map(sizes, arrays[array].shape)), arrays[array].dtype
            own = None if c_order or place else _order_of_result(work, order, axes, len(shape))
            views.setdefault(array, View.dense(dtype, shape, own))
        found += [steps.laid_out(work, views, order)] if work.elements else []
        sized.append(work)
    made = {array: views[array] for array in split.arrays}
    return Plan(split._replace(passes=tuple(sized)), made, found, lengths)


def _order_of_result(
    work: Pass, order: Sequence[int], axes: tuple[int, ...], rank: int
) -> list[int] | None:
    kept = surviving_axes(len(order), axes, keepdims=rank == len(order))
    own = [kept.index(axis) for axis in order if axis in kept]
    return own if len(own) == rank and not work.is_in_order else None


def describe(program: Program, operands: Sequence[View]) -> str:
    """Name a call's arrays with their shapes, for an error message."""
    # A column's bitmaps come before its values, under its name.
    given = zip(program.names, operands, strict=True)
    named = dict(given).items()
    arrays = ((name, view) for name, view in named if view.dtype not in dtypes.WEAK_DEFAULT)
    return " and ".join(f"{name} of shape {view.shape}" for name, view in arrays)
