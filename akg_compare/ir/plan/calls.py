"""Plans a call, or every call of a compiled kernel, from the operands' shapes and strides."""

from collections.abc import Mapping, Sequence

from akg_compare import dtypes
from akg_compare.errors import ShapeError
from akg_compare.ir.inference import Shapes
from akg_compare.ir.plan import passes, steps, variants
from akg_compare.ir.plan.commands import Number
from akg_compare.ir.plan.passes import Pass
from akg_compare.ir.plan.steps import MAX_ELEMENTS, Plan
from akg_compare.ir.plan.strided import View
from akg_compare.ir.program import Program
from akg_compare.ir.shapes.dims import symbols_in
from akg_compare.ir.shapes.rules import surviving_axes


def plan(
    program: Program,
    operands: Sequence[View],
    out: View | None = None,
    c_order: bool = False,
    on_gpu: bool = False,
    symbols: Mapping[str, Number] | None = None,
    likely: Shapes | None = None,
) -> Plan:
    """Plan a call. Results follow their inputs' memory order, unless `c_order` is set.

    Given the `symbols` of the operands' shapes, plan every call that fits them instead. Each pass
    then has two steps: one for the `likely` strides, or else dense ones, and one for any others.
    """
    is_exact, shapes = symbols is None, [each.shape for each in operands]
    split = passes.split(program, shapes, operands if is_exact else (), on_gpu=on_gpu)
    c_order = c_order or split.needs_c_order
    given = dict(enumerate(operands)) | ({} if out is None else {split.results[0]: out})
    arrays: variants.Arrays = {**given, **split.arrays}
    sizes, found, sized = variants.Sizes(symbols or {}), list[steps.Step](), []
    lengths, checks = sizes.find(split)
    views = {n: view._replace(shape=tuple(map(sizes, view.shape))) for n, view in given.items()}
    for work in split.passes:
        # In an exact plan, a symbol is the length of a selection, which an earlier pass finds.
        inputs = (arrays[n].shape for n in work.inputs if n in arrays)
        if not is_exact or work.symbols or symbols_in(inputs):
            views |= {n: sizes.dense(arrays[n]) for n in work.outputs if n not in views}
            both = variants.steps_of(work, arrays, views, sizes, likely or {})
            found += (step for step in both if step.condition or not is_exact)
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
    return Plan(split._replace(passes=tuple(sized)), made, found, lengths, checks)


def _order_of_result(
    work: Pass, order: Sequence[int], axes: tuple[int, ...], rank: int
) -> list[int] | None:
    kept = surviving_axes(len(order), axes, keepdims=rank == len(order))
    own = [kept.index(axis) for axis in order if axis in kept]
    return own if len(own) == rank and not work.is_in_order else None


def describe(program: Program, operands: Sequence[View]) -> str:
    """Name a call's arrays with their shapes, for an error message."""
    # A column's bitmaps come before its values, under its name.
    named = dict(zip(program.names, operands, strict=True)).items()
    arrays = ((name, view) for name, view in named if view.dtype not in dtypes.WEAK_DEFAULT)
    return " and ".join(f"{name} of shape {view.shape}" for name, view in arrays)
