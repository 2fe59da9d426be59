"""The CPU's totals whose order is fixed, such as a float sum or a maximum with its index.

The tiles of each total are cut into parts, by the sizes alone. One task gathers a part in order,
and the last task to end merges the parts in order. So no thread's timing reaches the result.
"""

import functools
import math
from collections.abc import Callable, Sequence

from tvm import tirx

from akg_compare.compiler.lowering.accumulators import RunningTotals, from_int64, to_int64
from akg_compare.compiler.lowering.cpu import builtins
from akg_compare.compiler.lowering.cpu.sinks import Reducing
from akg_compare.compiler.lowering.cpu.tile import Tile
from akg_compare.compiler.lowering.cpu.vectors import halving
from akg_compare.compiler.lowering.nest import Coordinates, Loop, advanced, moved
from akg_compare.ir.plan.launching import PART_BYTES
from akg_compare.te.inlined.reducers import Reducer
from akg_compare.te.tir.buffers import load, store, view
from akg_compare.te.tir.expressions import ZERO, Expr, int64, product, smaller
from akg_compare.te.tir.statements import Statement, repeat, sequence, when


class Folded(Reducing):
    """Accumulates the innermost loops in registers, and adds those to a unit's totals.

    In place of an index, a register holds the counter of a loop along which the index rises. That
    is narrower, and the first of equal elements wins with no comparison of indices.
    """

    def __init__(self, tile: Tile, name: str, reducer: Reducer) -> None:
        super().__init__(tile, name, reducer)
        nest, starts = tile.nest, reducer.starts
        if reducer.position:
            self.depth = max(self.depth, len(tile.middle) - self.is_row)
            starts[1] = tirx.const(0, reducer.dtypes[0])
        self.own = [loop for loop in tile.inside if loop.axis in self.kept]
        self.partial = RunningTotals(nest, "partial", starts, tile.capacity if self.is_row else 1)
        self.lanes = RunningTotals(nest, "lanes", starts, self.lane_count)
        self.totals = RunningTotals(
            nest, "totals", reducer.starts, math.prod(n.extent for n in self.own)
        )

    def clear(self, at: Coordinates) -> Statement:
        return self.totals.clear(self.slot(at))

    def open(self, at: Coordinates) -> Statement:
        if self.is_row:
            return repeat("lane", self.width(at), self.partial.clear)
        lanes = repeat("lane", self.lane_count, self.lanes.clear, unroll=True)
        return sequence(self.partial.clear(), lanes)

    def take(self, at: Coordinates, step: Expr, value: Expr, lane: Expr | None) -> Statement:
        held, place = (self.partial, step if self.is_row else ZERO)
        if not self.is_row and lane is not None:
            held, place = self.lanes, lane
        if not self.reducer.position:
            return held.add(self.reducer, [value, *self.reducer.rest], place)
        keys, counts = held.words
        best, later = self.reducer.combine([load(keys, place), ZERO], [value, int64(1)])
        counter = self._counter(at) if self.is_row else step
        count = tirx.Select(later == 1, counter.astype(str(counts.dtype)), load(counts, place))
        return sequence(store(counts, count, place), store(keys, best, place))

    def close(self, at: Coordinates) -> Statement:
        if not self.is_row:
            gathered = None if self.tile.lanes == 1 else self._across_lanes()
            return sequence(gathered, self._add(self.slot(at), ZERO, at, self.tile.run[-1:]))

        def one(lane: Expr) -> Statement:
            column = tirx.truncmod(lane, int64(self.tile.run[-1].extent))
            slot = self.slot(at) + (column if self.tile.is_flattened else lane)
            own = advanced(at, self.tile.run, lane)
            return self._add(slot, lane, own, self.tile.middle[self.depth :])

        return repeat("lane", self.width(at), one)

    def finish(self, index: Expr, words: Sequence[Expr]) -> Statement:
        return store(self.array, self.reducer.finished(words), index)

    def _across_lanes(self) -> Statement:
        def merge(lane: Expr, other: Expr) -> Statement:
            return self.lanes.add(self.reducer, self.lanes.get(other), lane)

        total = self.partial.add(self.reducer, self.lanes.get())
        return sequence(halving(self.lane_count, merge), total)

    def _add(self, slot: Expr, lane: Expr, at: Coordinates, counted: list[Loop]) -> Statement:
        words = self.partial.get(lane)
        if self.reducer.position:
            for loop in counted:
                at = moved(at, loop, words[1].astype("int64"))
            words[1] = self.reducer.position.index(at)
        return self.totals.add(self.reducer, words, slot)

    def _counter(self, at: Coordinates) -> Expr:
        for loop in self.tile.middle[self.depth :]:
            assert loop.axis is not None
            steps = tirx.truncdiv(at[loop.axis], int64(loop.scale))
            return tirx.truncmod(steps, int64(loop.extent))
        return ZERO

    def slot(self, at: Coordinates) -> Expr:
        slot = ZERO
        for loop in self.own:
            assert loop.axis is not None
            slot = slot * loop.extent + tirx.truncmod(at[loop.axis], int64(loop.extent))
        return slot


def in_parts(
    tile: Tile, sinks: Sequence[Folded], one_tile: Callable[[Expr], Statement]
) -> tuple[Statement, Statement]:
    """Return a task's setting up and its work. A unit of work is a part of a tile of the result.

    The workspace has a counter, and then each sink's words for each part and element.
    """
    nest, definition = tile.nest, tile.nest.definition
    *_, address, most = definition.parameters
    (workspace, declared), parts = view("workspace", "int64", address), tirx.Var("parts", "int64")
    kept = [loop for loop in tile.outside if loop.axis in definition.kept_axes]
    steps = product(loop.extent for loop in tile.outside if loop.axis not in definition.kept_axes)
    results = product(definition.extents[axis] for axis in definition.kept_axes)

    def cell(sink: Folded, part: Expr, index: Expr) -> Expr:
        return ((parts * sinks.index(sink) + part) * results + index) * int64(PART_BYTES // 8) + 1

    def deliver(sink: Folded, part: Expr, at: Coordinates) -> Statement:
        index, words = sink.place.index(at), sink.totals.get(sink.slot(at))
        first = cell(sink, part, index)
        posted = (store(workspace, to_int64(word), first + n) for n, word in enumerate(words))
        return when(parts == 1, sink.finish(index, words), sequence(*posted))

    def unit(number: Expr) -> Statement:
        result, part = tirx.truncdiv(number, parts), tirx.truncmod(number, parts)
        corner = advanced(nest.origin, kept, result)
        first, end = (result * steps + tirx.truncdiv(steps * n, parts) for n in (part, part + 1))
        return sequence(
            *(nest.over(sink.own, corner, sink.clear) for sink in sinks),
            repeat("tile", end, one_tile, start=first),
            *(nest.over(n.own, corner, functools.partial(deliver, n, part)) for n in sinks),
        )

    def merge(sink: Folded, index: Expr) -> Statement:
        total = RunningTotals(nest, "merged", sink.reducer.starts)

        def add(part: Expr) -> Statement:
            first, starts = cell(sink, part, index), enumerate(total.starts)
            words = [from_int64(load(workspace, first + n), like) for n, like in starts]
            return total.add(sink.reducer, words)

        return sequence(total.clear(), repeat("part", parts, add), sink.finish(index, total.get()))

    first, end = tile.share(product(loop.extent for loop in kept) * parts)
    merged = repeat("result", results, lambda index: sequence(*(merge(n, index) for n in sinks)))
    last = when(parts > 1, when(builtins.is_last(workspace, ZERO, tile.tasks), merged))
    setup = declared, tirx.Bind(parts, smaller(most, steps)), tirx.Bind(tile.is_owned, parts == 1)
    return sequence(*setup), sequence(repeat("unit", end, unit, start=first), last)
