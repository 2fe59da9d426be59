"""Plans for sizes and strides that are not known yet: a pass gets a dense and a general kernel."""

import functools
import math
from collections.abc import Mapping, Sequence

from akg_compare.ir.inference import Shapes
from akg_compare.ir.ops import Op
from akg_compare.ir.program import Program
from akg_compare.plan import layout, passes, scalars
from akg_compare.plan.commands import Code, Command, Number, Status, compute, negation, require
from akg_compare.plan.layout import Loops
from akg_compare.plan.passes import Array, Pass, Passes
from akg_compare.plan.steps import (
    Length,
    Plan,
    Step,
    Views,
    laid_out,
    memory_order,
    seen_by,
    with_rows,
)
from akg_compare.plan.views import View
from akg_compare.shapes.dims import Dim, Shape, Size, same_size, symbols_in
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

    def find(self, split: Passes) -> dict[int, Length]:
        """Add the sizes that these passes find. Returns them by the array that holds each."""
        written = [array for work in split.passes for array in work.outputs]
        lengths = {array: Length(Command(), []) for array in split.lengths.values()}
        self._known |= {name: lengths[array].size for name, array in split.lengths.items()}
        for pair in split.relations:
            if found := [split.lengths[name] for name in symbols_in(pair) & {*split.lengths}]:
                holds = require(stretches(*map(self, pair)), Status.BAD_SIZE)
                lengths[max(found, key=written.index)].checks.append(holds)
        return lengths

    def dense(self, array: Array | Spec) -> View:
        return View.dense(array.dtype, [self(size) for size in array.shape])


def stretches(own: Number, full: Number) -> Number:
    """Say whether a size broadcasts to another."""
    return compute(Code.OR, _equal(own, 1), _equal(own, full))


def plan(
    program: Program, inputs: Sequence[Array], sizes: Sizes, strides: Shapes, likely: Shapes
) -> Plan:
    """Return a plan that serves every call that fits these inputs. Results are in C order."""
    split = passes.split(program, [each.shape for each in inputs])
    arrays, lengths = dict(enumerate(inputs)) | split.arrays, sizes.find(split)
    views = {n: sizes.dense(arrays[n]) for n in (*strides, *split.arrays)}
    views |= {n: views[n]._replace(strides=own) for n, own in strides.items()}
    steps = [step for work in split.passes for step in steps_of(work, arrays, views, sizes, likely)]
    sized = split._replace(passes=tuple(step.work for step in steps[::2]))
    return Plan(sized, {n: views[n] for n in split.arrays}, steps, lengths)


def steps_of(
    work: Pass, arrays: Mapping[int, Array], views: Views, sizes: Sizes, likely: Shapes
) -> list[Step]:
    """Return a step for the `likely` strides, or else dense ones, and a step for any others."""
    sample, general = _sample(work, arrays, likely)
    work = work._replace(shape=tuple(map(sizes, work.shape)))
    needed = sample.loops.requirements(work.shape, seen_by(work, views))
    is_dense = math.prod(_equal(*pair) for pair in needed)
    assert isinstance(sample.traffic, int)
    traffic = work.elements * -(-sample.traffic // sample.elements)
    both = (sample.loops, is_dense), (general, negation(is_dense))
    return [Step(work, loops, (), traffic, condition).on(work, views) for loops, condition in both]


def _sample(work: Pass, arrays: Mapping[int, Array], likely: Shapes) -> tuple[Step, Loops]:
    """Return the step for operands of a likely shape, and loops that serve any strides."""
    work, views = work._replace(shape=_long(work.shape)), {}
    for array in (*dict(work.taken(Op.TABLE)), *work.outputs):
        views[array] = View.dense(arrays[array].dtype, _long(arrays[array].shape))
    for array, read in work.taken(Op.INPUT):
        pairs = zip(arrays[array].shape, work.sizes_under(read), strict=True)
        views[array] = View.dense(read.dtype, [1 if same_size(n, 1) else full for n, full in pairs])
    general = with_rows(work, layout.general(len(work.shape), seen_by(work, views)))
    views |= {n: views[n]._replace(strides=likely[n]) for n in work.inputs if n in likely}
    order = memory_order(work, views) if likely and not work.stored else range(len(work.shape))
    return laid_out(work, views, order), general


def _long(shape: Shape) -> Shape:
    return tuple(_STAND_IN if isinstance(size, Dim) or not size else size for size in shape)
