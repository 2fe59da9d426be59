"""Plans for sizes and strides that are not known yet: a pass gets a dense and a general kernel."""

import functools
import math
from collections.abc import Mapping, Sequence

from akg_compare.ir.inference import Shapes
from akg_compare.ir.program import Program
from akg_compare.plan import layout, passes, scalars
from akg_compare.plan.commands import Code, Number, Status, compute, negation, require
from akg_compare.plan.layout import Loops
from akg_compare.plan.passes import Array, Pass
from akg_compare.plan.steps import Plan, Step, laid_out, seen_by
from akg_compare.plan.views import View
from akg_compare.shapes.dims import Dim, Shape, Size, same_size
from akg_compare.shapes.rules import surviving_axes
from akg_compare.shapes.spec import Spec

# A run-time size is laid out as if it were this long.
_STAND_IN = layout.SHORT_AXIS_FROM
_equal = functools.partial(compute, Code.EQUAL)
_NAMES = {"+": "add", "-": "subtract", "*": "multiply", "//": "floor_divide", "%": "remainder"}


class Sizes:
    """The command that works out each size. Sizes that are written alike share theirs."""

    def __init__(self, symbols: Mapping[str, Number]) -> None:
        self._known = dict(symbols)

    def __call__(self, size: Size) -> Number:
        if not isinstance(size, Dim):
            return size
        if str(size) not in self._known:
            one, other = map(self, size.operands)
            if size.operator == "broadcast":
                full = compute(Code.SELECT, _equal(one, 1), other, one)
                self._known[str(size)] = require(stretches(other, full), Status.BAD_SIZE, full)
            else:
                self._known[str(size)] = scalars.whole(_NAMES[size.operator], one, other)
        return self._known[str(size)]

    def dense(self, array: Array | Spec) -> View:
        return View.dense(array.dtype, [self(size) for size in array.shape])


def stretches(own: Number, full: Number) -> Number:
    """Say whether a size broadcasts to another."""
    return compute(Code.OR, _equal(own, 1), _equal(own, full))


def plan(
    program: Program, inputs: Sequence[Array], sizes: Sizes, strides: Shapes, likely: Shapes
) -> Plan:
    """Return a plan that serves every call that fits these inputs. Results are in C order.

    A pass's first kernel is for the `likely` strides of the inputs that have some, else dense ones.
    """
    split = passes.split(program, [each.shape for each in inputs])
    arrays = dict(enumerate(inputs)) | split.arrays
    views = {n: sizes.dense(arrays[n]) for n in (*strides, *split.arrays)}
    views |= {n: views[n]._replace(strides=own) for n, own in strides.items()}
    sized, steps = [], []
    for work in split.passes:
        sample, general = _sample(work, arrays, likely)
        work = work._replace(shape=tuple(map(sizes, work.shape)))
        seen = seen_by(work, views | {n: _stretched(views[n], work.shape) for n in work.inputs})
        is_dense = math.prod(_equal(*pair) for pair in sample.loops.requirements(work.shape, seen))
        assert isinstance(sample.traffic, int)
        traffic = work.elements * -(-sample.traffic // sample.elements)
        for loops, condition in ((sample.loops, is_dense), (general, negation(is_dense))):
            steps.append(Step(work, loops, loops.arguments(work.shape, seen), traffic, condition))
        sized.append(work)
    return Plan(split._replace(passes=tuple(sized)), {n: views[n] for n in split.arrays}, steps)


def _sample(work: Pass, arrays: Mapping[int, Array], likely: Shapes) -> tuple[Step, Loops]:
    """Return the step for operands of a likely shape, and loops that serve any strides."""
    shape = [_STAND_IN if isinstance(size, Dim) or not size else size for size in work.shape]
    views = {}
    for array in work.inputs:
        own, dtype = arrays[array]
        pairs = zip(own, shape[len(shape) - len(own) :], strict=True)
        views[array] = View.dense(dtype, [1 if same_size(n, 1) else full for n, full in pairs])
    for array, axes in zip(work.outputs, work.reduced, strict=True):
        own, dtype = arrays[array]
        kept = surviving_axes(len(shape), axes, keepdims=len(own) == len(shape))
        views[array] = View.dense(dtype, [1 if axis in axes else shape[axis] for axis in kept])
    work = work._replace(shape=tuple(shape))
    general, order = layout.general(len(shape), seen_by(work, views)), [*range(len(shape))]
    views |= {n: views[n]._replace(strides=likely[n]) for n in work.inputs if n in likely}
    if likely and not (work.stored or work.packs_bits):
        order = layout.memory_order(shape, [views[n].against(work.shape) for n in work.inputs])
    return laid_out(work, views, order), general


def _stretched(view: View, shape: Shape) -> View:
    """Give a size that turns out to be a broadcast 1 the stride 0."""
    axes = zip(view.shape, shape[len(shape) - len(view.shape) :], view.strides, strict=True)
    strides = (s if n == full else s * _equal(n, full) for n, full, s in axes)
    return view._replace(strides=tuple(strides))
