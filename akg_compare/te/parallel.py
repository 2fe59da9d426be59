"""The extern stages of the forms that `ir/plan/rewriting.py` makes.

Each is written as plain loops that name their steps, by storing each in a local of its own. The
lowering replaces the loops, and takes those steps from here.
"""

import functools
from collections.abc import Callable, Sequence

from tvm import te, tirx

from akg_compare import dtypes
from akg_compare.ir.nodes import Node, Nodes
from akg_compare.ir.operands import argument
from akg_compare.ir.reductions import REDUCTIONS, TILE, Form
from akg_compare.ir.scans import accumulator, is_associative
from akg_compare.te import elements, externs
from akg_compare.te.broadcasting import copy, size_of
from akg_compare.te.externs import At, extern, over
from akg_compare.te.routines import Locals
from akg_compare.te.rules import applied, typed
from akg_compare.te.tir.buffers import Buffer, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, int64, product
from akg_compare.te.tir.statements import Statement, repeat, sequence, when

_WORD = 64
# A GPU wraps unsigned integers, and has an atomic operation for most of these nodes.
_BARE = elements.BARE


class _Steps(Locals):
    def words(self, name: str, values: Sequence[Expr]) -> tuple[Statement, list[Expr]]:
        pairs = [self.named(f"{name}{n}", value) for n, value in enumerate(values)]
        return sequence(*(statement for statement, _ in pairs)), [result for _, result in pairs]


def first_bits(length: Expr) -> Expr:
    """Return where the bits start in marks of this many words."""
    return tirx.truncdiv(length, int64(1 + TILE // _WORD)) + 1


def is_marked(marks: Buffer, index: Expr) -> Expr:
    word = load(marks, first_bits(marks.shape[0]) + (index >> int64(6)))
    return tirx.Cast("bool", (word >> (index & int64(_WORD - 1))) & int64(1))


def marks(mask: te.Tensor) -> te.Tensor:
    """Return how many elements are set, how many before each tile, and then their bits."""
    sizes = [int64(size_of(size)) for size in mask.shape]

    def body(inputs: list[Buffer], out: Buffer) -> Statement:
        steps = _Steps()

        def element(at: At) -> Statement:
            index = sum((n * product(sizes[axis + 1 :]) for axis, n in enumerate(at)), ZERO)
            read, value = steps.named("value", tirx.BufferLoad(inputs[0], at))
            tested, bit = steps.named("bit", _bit(value))
            tile, word = tirx.truncdiv(index, TILE), first_bits(out.shape[0]) + (index >> int64(6))
            return sequence(
                read,
                tested,
                when(index == tile * TILE, store(out, load(out), tile + 1)),
                store(out, load(out, word) | (bit << (index & int64(_WORD - 1))), word),
                store(out, load(out) + bit),
            )

        loops = over(mask.shape, element)
        return steps.around(externs.cleared(out), loops)

    length = REDUCTIONS["_marks"].shape((product(sizes),), (), False)
    return extern("marks", length, "int64", [mask], body, Form.MARKS)


def running_count(position: te.Tensor, table: te.Tensor, dtype: str) -> te.Tensor:
    """Return how many of a mask's elements are set up to each, from its marks."""

    def body(inputs: list[Buffer], out: Buffer) -> Statement:
        steps = _Steps()
        cleared, count = steps.named("count", ZERO)
        converted, result = steps.named("result", _counted(count, dtype))

        def element(at: At) -> Statement:
            bit = is_marked(inputs[1], tirx.BufferLoad(inputs[0], at)).astype("int64")
            return sequence(store(count.source, count + bit), converted, store(out, result, *at))

        return steps.around(cleared, over(position.shape, element))

    return extern("counts", position.shape, dtype, [position, table], body, Form.RUNNING_COUNT)


def scan(name: str, values: te.Tensor, dtype: str, axis: int | None) -> te.Tensor:
    """Return the running totals along an axis. With none, each element is a line of its own."""
    own, shape = accumulator(name, dtype), [*values.shape, 1]
    along = len(shape) - 1 if axis is None else axis

    def body(inputs: list[Buffer], out: Buffer) -> Statement:
        steps = _Steps()
        started, starts = steps.words("start", applied(lambda: own.init))
        cleared, totals = steps.words("total", starts)

        def element(line: At, index: Expr) -> Statement:
            at = [*line[:along], index, *line[along:]][:-1]
            read, value = steps.named("value", tirx.BufferLoad(inputs[0], at))
            tested, is_first = steps.named("is_first", tirx.EQ(index, ZERO))
            given = (value, dtype), (is_first, "bool")
            entered, words = steps.words("word", applied(own.consume, *given))
            merging, merged = steps.words("merged", _merged(own.merge, totals, words))
            kept = (store(total.source, each) for total, each in zip(totals, merged, strict=True))
            finished, result = steps.named("result", applied(own.finalize, *typed(*totals)))
            written = tirx.BufferStore(out, result, at)
            return sequence(read, tested, entered, merging, *kept, finished, written)

        def line(at: At) -> Statement:
            length = int64(size_of(shape[along]))
            return sequence(cleared, repeat("k", length, functools.partial(element, at)))

        loops = over([*shape[:along], *shape[along + 1 :]], line)
        return steps.around(started, loops)

    marks = () if is_associative(name, dtype) else (externs.KEEPS_ORDER,)
    return extern("scan", values.shape, str(values.dtype), [values], body, Form.SCAN, *marks)


def atomic(name: str, values: te.Tensor, target: te.Tensor, length: Expr) -> te.Tensor:
    """Return a flat array with each value combined into any element at its `target`."""
    row, dtype = REDUCTIONS[name], str(values.dtype)
    copies = [copy(each, "word") for each in (values, target)]

    def body(inputs: list[Buffer], out: Buffer) -> Statement:
        steps = _Steps()
        # Any total of some of the values, from this one on, may be combined in their place.
        started, _ = steps.words("start", [elements.literal(int(row.identity(dtype)), dtype)])

        def element(at: At) -> Statement:
            index = tirx.BufferLoad(inputs[1], at)
            found, total = steps.words("total", [load(out, index)])
            read, word = steps.words("word", [tirx.BufferLoad(inputs[0], at)])
            both = _merged(lambda one, other: (row.combine(*one, *other),), total, word)
            merging, (merged,) = steps.words("merged", both)
            updated = sequence(found, read, merging, store(out, merged, index))
            return when(tirx.all(index >= 0, index < length), updated)

        loops = over(values.shape, element)
        return steps.around(started, loops)

    return extern("scatter", [length], dtype, copies, body, Form.ATOMIC)


def _bit(value: Expr) -> Expr:
    return value.astype("int64")


def _counted(count: Expr, dtype: str) -> Expr:
    return count.astype(dtype)


def _merged(
    merge: Callable[[Nodes, Nodes], Nodes], one: Sequence[Expr], other: Sequence[Expr]
) -> Sequence[Expr]:
    dtype, count = str(one[0].ty.dtype), len(one)
    if dtype in dtypes.INTEGERS:
        word: Node = argument(0, (dtype, 0))
        return [_BARE[merge((word,), (word,))[0].op](*one, *other)]
    return [*applied(lambda *words: merge(words[:count], words[count:]), *typed(*one, *other))]
