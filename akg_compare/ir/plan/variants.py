"""Steps for sizes and strides that only the call knows: a guarded kernel and a general one."""

import functools
import math
from collections.abc import Mapping

from akg_compare.ir.inference import Shapes
from akg_compare.ir.ops import Op
from akg_compare.ir.plan import layout, scalars, steps
from akg_compare.ir.plan.commands import Code, Command, Number, Status, compute, negation, require
from akg_compare.ir.plan.layout import Loops
from akg_compare.ir.plan.passes import Array, Pass, Passes
from akg_compare.ir.plan.steps import Length, Step, Views, laid_out, memory_order, seen_by
from akg_compare.ir.plan.strided import View
from akg_compare.ir.shapes.dims import ARITHMETIC, Dim, Size, same_size, symbols_in
from akg_compare.ir.shapes.sizes import substituted
from akg_compare.ir.shapes.spec import Spec
from akg_compare.ir.shapes.views import along

Arrays = Mapping[int, Array | View]

# A run-time size is laid out as if it were this long.
_LIKELY_SIZE = layout.SHORT_AXIS_FROM
_equal = functools.partial(compute, Code.EQUAL)
_NAMES = {"+": "add", "-": "subtract", "*": "multiply", "//": "floor_divide", "%": "remainder"}
_NAMES |= {"max": "max", "min": "min"}


class Sizes:
    """The command that works out each size. Sizes that are written alike share theirs."""

    def __init__(self, symbols: Mapping[str, Number], clash: int = Status.BAD_SIZE) -> None:
        """`clash` is the status for sizes that do not broadcast."""
        self._known, self._clash = dict(symbols), clash

    def __call__(self, size: Size) -> Number:
        if not isinstance(size, Dim):
            return size
        if str(size) not in self._known:
            one, other = map(self, size.operands)
            if size.operator == "broadcast":
                full = compute(Code.SELECT, _equal(one, 1), other, one)
                self._known[str(size)] = require(broadcasts_to(other, full), self._clash, full)
            else:
                self._known[str(size)] = scalars.whole(_NAMES[size.operator], one, other)
        return self._known[str(size)]

    def find(self, split: Passes) -> tuple[dict[int, Length], list[Number]]:
        """Add the lengths that passes find. Return them by array, and the other sizes' checks."""
        written = [array for work in split.passes for array in work.outputs]
        lengths = {array: Length(Command(), []) for array in split.lengths.values()}
        self._known |= {name: lengths[array].size for name, array in split.lengths.items()}
        first: list[Number] = []

        def checks_of(*sizes: Size) -> list[Number]:
            found = [split.lengths[name] for name in symbols_in(sizes) & {*split.lengths}]
            return lengths[max(found, key=written.index)].checks if found else first

        for pair in (each for each in split.relations if checks_of(*each) is not first):
            checks_of(*pair).append(require(broadcasts_to(*map(self, pair)), Status.BAD_SIZE))
        for size, is_index in split.conditions:
            status = Status.BAD_INDEX if is_index else Status.BAD_SIZE
            checks_of(size).append(require(negation(self(size)), status))
        return lengths, first

    def dense(self, array: Array | Spec | View) -> View:
        return View.dense(array.dtype, [self(size) for size in array.shape])


def broadcasts_to(own: Number, full: Number) -> Number:
    """Say whether a size broadcasts to another."""
    return compute(Code.OR, _equal(own, 1), _equal(own, full))


def steps_of(work: Pass, arrays: Arrays, views: Views, sizes: Sizes, likely: Shapes) -> list[Step]:
    """Return a step for the `likely` strides, or else dense ones, and a step for any others."""
    sample, general = _sample(work, arrays, likely)
    work = work.sized(sizes)
    fits = math.prod(sample.guards(work, views))
    traffic = work.elements * ((sample.traffic - 1) // sample.elements + 1)
    both = (sample.loops, fits), (general, negation(fits))
    return [Step(work, loops, (), traffic, condition).on(work, views) for loops, condition in both]


def _sample(work: Pass, arrays: Arrays, likely: Shapes) -> tuple[Step, Loops]:
    """Return the step for operands of a likely shape, and loops that serve any strides."""
    # The sizes of a view must keep their differences, or its rows would seem to have no gaps.
    long = _likely if _has_views(work) else _long
    work, views = work.sized(long), {}
    work = work._replace(shape=tuple(size or _LIKELY_SIZE for size in work.shape))
    for array in (*dict(work.taken(Op.TABLE)), *work.outputs):
        shape = [long(size) or _LIKELY_SIZE for size in arrays[array].shape]
        views[array] = View.dense(arrays[array].dtype, shape)
    for array, read in work.taken(Op.INPUT):
        pairs = zip(arrays[array].shape, read.shape, strict=True)
        views[array] = View.dense(read.dtype, [1 if same_size(n, 1) else full for n, full in pairs])
    general = steps.with_rows(work, layout.general(len(work.shape), seen_by(work, views)))
    views |= {n: views[n]._replace(strides=likely[n]) for n in work.inputs if n in likely}
    order = memory_order(work, views) if likely and not work.stored else range(len(work.shape))
    return laid_out(work, views, order), general


def _has_views(work: Pass) -> bool:
    moving = (index for index in work.indices if index.moves)
    whole = {str(along(*each)) for each in enumerate(work.shape)}
    return any(str(index) not in whole for index in moving)


def _long(size: Size) -> int:
    return _LIKELY_SIZE if isinstance(size, Dim) else size


def _likely(size: Size) -> int:
    long = dict.fromkeys(symbols_in([size]), _LIKELY_SIZE)
    return substituted(size, long, ARITHMETIC | {"broadcast": max})
