"""The extern stages that write sorted runs: the best of a stretch of a line, or two runs merged.

A task has a few numbers of its own, and reads its line at any index. An item of the line is one
word or several. The first decides its place: the highest leads, and equal ones keep their order.
"""

from collections.abc import Callable, Sequence
from functools import partial

from tvm import te, tirx

from akg_compare.ir.reductions import Form
from akg_compare.ir.shapes.dims import SizeExpr
from akg_compare.te.broadcasting import common_shape, copy, size_of
from akg_compare.te.externs import ROUTINE, At, extern, over
from akg_compare.te.routines import Locals
from akg_compare.te.tir.buffers import Buffer, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, int64
from akg_compare.te.tir.statements import Statement, repeat, sequence, when

# Around statements that each copy an input to a local, all at the same coordinates.
READS = "akg.reads"


class _Task(Locals):
    """A task's view of its line, of `length` items, and of the result, with `room` for so many."""

    def __init__(self, line: Sequence[Buffer], out: Buffer, at: At, axis: int | None) -> None:
        super().__init__()
        self._line, self._out, self._at, self._axis = line, out, at, axis
        self.length = int64(1) if axis is None else line[0].shape[axis].astype("int64")
        self.room = tirx.truncdiv(out.shape[0].astype("int64"), int64(len(line)))

    def taken(self, inputs: Sequence[Buffer], index: Expr) -> tuple[Statement, list[Expr]]:
        at = [index if axis == self._axis else each for axis, each in enumerate(self._at)]

        def element(each: Buffer) -> Expr:
            pairs = zip(map(size_of, each.shape), at, strict=True)
            return tirx.BufferLoad(each, [ZERO if str(size) == "1" else n for size, n in pairs])

        steps, words = zip(*(self.named("word", element(each)) for each in inputs), strict=True)
        return tirx.AttrStmt(0, READS, 1, sequence(*steps)), [*words]

    def read(self, index: Expr) -> tuple[Statement, list[Expr]]:
        return self.taken(self._line, index)

    def written(self, place: Expr) -> list[Expr]:
        return [load(self._out, place * len(self._line) + n) for n in range(len(self._line))]

    def write(self, place: Expr, item: Sequence[Expr]) -> Statement:
        return sequence(*(store(self._out, w, place * len(item) + n) for n, w in enumerate(item)))


def _best(task: _Task, start: Expr, stop: Expr, keep: Expr, target: Expr, least: Expr) -> Statement:
    """Insert the best `keep` of the items from `start` to `stop` that are not below `least`."""
    # Another thread may have changed the line since an earlier pass worked these numbers out.
    bounded, end = task.named("end", tirx.min(target + keep, task.room))
    (emptied, filled), (lowered, bar) = task.named("filled", target), task.named("bar", least)
    place, is_placed = task.local("place", "int64"), task.local("is_placed", "int32")

    def insert(index: Expr) -> Statement:
        read, item = task.read(index)
        before, no, yes = task.written(load(place) - 1), *(tirx.const(n, "int32") for n in (0, 1))
        moved = sequence(task.write(load(place), before), store(place, load(place) - 1))
        step = when(before[0] < item[0], moved, store(is_placed, yes))
        inserted = sequence(
            store(place, tirx.min(filled, end - 1)),
            store(filled.source, load(place) + 1),
            store(is_placed, no),
            tirx.While(tirx.all(load(is_placed) == no, load(place) > target), step),
            task.write(load(place), item),
            when(filled == end, store(bar.source, task.written(end - 1)[0])),
        )
        return sequence(
            read, when(item[0] >= bar, when((filled < end) | (item[0] > bar), inserted))
        )

    items = repeat("item", tirx.min(stop, task.length), insert, tirx.max(start, ZERO))
    return sequence(bounded, emptied, lowered, when(tirx.all(target >= 0, target < end), items))


def _merged(
    task: _Task, start: Expr, middle: Expr, stop: Expr, first: Expr, last: Expr, target: Expr
) -> Statement:
    """Write the places `first` to `last` of the merge of the two runs that meet at `middle`."""
    lowest, left = task.named("left", tirx.max(start, first - (stop - middle)))
    highest, bound = task.named("bound", tirx.min(first, middle))
    halved, half = task.named("half", (left + bound) >> int64(1))
    (one, (own, *_)), (two, (other, *_)) = task.read(half), task.read(middle + first - half - 1)
    stays = own >= other
    narrowed = (
        store(left.source, tirx.Select(stays, half + 1, left)),
        store(bound.source, tirx.Select(stays, bound, half)),
    )
    # Bisection finds how many items before `first` come from the left run.
    search = tirx.While(left < bound, sequence(halved, one, two, *narrowed))

    def take(place: Expr) -> Statement:
        right = middle + place - left
        (one, own), (two, other) = task.read(left), task.read(tirx.min(right, stop - 1))
        is_left = (right >= stop) | ((left < middle) & (own[0] >= other[0]))
        item = [tirx.Select(is_left, *pair) for pair in zip(own, other, strict=True)]
        moved = store(left.source, left + is_left.astype("int64"))
        return sequence(one, two, task.write(target + place, item), moved)

    return sequence(lowest, highest, search, repeat("place", last, take, first))


# By row of the reduction table: the routine, and how many numbers a task has.
ROUTINES: dict[str, tuple[Callable[..., Statement], int]] = {
    "_best_of_runs": (_best, 5),
    "_merged_runs": (_merged, 6),
}


def written(name: str, words: Sequence[te.Tensor], axis: int | None, length: SizeExpr) -> te.Tensor:
    """Return the flat array that the tasks write. `words` are their numbers, then an item's.

    Lines run along `axis`, and with none have one item. Each size of a word is the rest's, or 1.
    """
    (routine, count), full = ROUTINES[name], common_shape([each.shape for each in words])

    def body(inputs: list[Buffer], out: Buffer) -> Statement:
        def one(at: At) -> Statement:
            task = _Task(inputs[count:], out, at, axis)
            read, numbers = task.taken(inputs[:count], ZERO)
            steps = sequence(read, routine(task, *numbers))
            return task.around(tirx.AttrStmt(0, ROUTINE, 1, steps))

        return over([1 if n == axis else size for n, size in enumerate(full)], one)

    copies = [*map(partial(copy, name="word"), words)]
    return extern(name.strip("_"), [length], str(words[-1].dtype), copies, body, Form.RUNS)
