"""The CPU's sink for a total of words, such as a float sum or a highest element with its index."""

import functools
import math
from collections.abc import Callable

from tvm import tirx

from akg_compare.compiler.lowering.cpu.sinks import Sink
from akg_compare.compiler.lowering.cpu.tile import Tile
from akg_compare.compiler.lowering.cpu.vectors import halving, in_lanes
from akg_compare.compiler.lowering.nest import Coordinates, Loop, counters_at, moved
from akg_compare.compiler.lowering.parts import Parts, Unit, fold_into
from akg_compare.schedules.cpu import SUM_LANES
from akg_compare.te.inlined.reducers import Reducer
from akg_compare.te.tir.buffers import Buffer, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, int64
from akg_compare.te.tir.statements import Statement, repeat, sequence


class Folded(Sink):
    """Gathers the innermost loops in registers, and those in the totals of a unit's results.

    Registers hold no index, but the count of a loop along which the index rises. That is narrower,
    and the first of equal elements stays with no test of it.
    """

    def __init__(self, tile: Tile, name: str, reducer: Reducer) -> None:
        super().__init__(tile, name)
        self.reducer, kept = reducer, tile.nest.definition.kept_axes
        self.is_row = tile.run[-1].axis in kept
        while self.depth and tile.middle[self.depth - 1].axis not in kept:
            self.depth -= 1
        self.starts = reducer.starts
        if reducer.position:
            self.depth = max(self.depth, len(tile.middle) - self.is_row)
            self.starts = [self.starts[0], tirx.const(0, reducer.dtypes[0])]
        self.own = [loop for loop in tile.inside if loop.axis in kept]
        self.partial = self._words("partial", self.starts, tile.capacity if self.is_row else 1)
        # With fewer running totals than lanes, a vector waits and is added a piece at a time.
        self.held_lanes, self.waiting = tile.lanes, None
        most = int(tile.inside[-1].annotations.get(SUM_LANES, tile.lanes))
        if most < tile.lanes and not (self.is_row or reducer.position):
            self.held_lanes = most
            self.waiting = tile.nest.allocate("waiting", reducer.dtypes[0], tile.lanes)
        self.lanes = self._words("lanes", self.starts, self.held_lanes)
        self.totals = self._words("totals", reducer.starts, math.prod(n.extent for n in self.own))

    def start_unit(self, corner: Coordinates) -> Statement:
        def clear(at: Coordinates) -> Statement:
            return _set(self.totals, self.reducer.starts, self._slot(at))

        return self._each_result(corner, clear)

    def open(self, at: Coordinates) -> Statement:
        if self.is_row:
            return repeat("lane", self._width(at), lambda n: _set(self.partial, self.starts, n))
        lanes = repeat(
            "lane", self.held_lanes, lambda n: _set(self.lanes, self.starts, n), unroll=True
        )
        return sequence(_set(self.partial, self.starts, ZERO), lanes)

    def take(self, at: Coordinates, step: Expr, value: Expr, lane: Expr | None) -> Statement:
        held, place = (self.partial, step if self.is_row else ZERO)
        if not self.is_row and lane is not None:
            if self.waiting is not None:
                return store(self.waiting, value.astype(self.reducer.dtypes[0]), lane)
            held, place = self.lanes, lane
        if not self.reducer.position:
            return fold_into(self.reducer, held, place, [value, *self.reducer.rest])
        best, later = self.reducer.combine([load(held[0], place), ZERO], [value, int64(1)])
        counter = self._counter(at) if self.is_row else step
        count = tirx.Select(later == 1, counter.astype(str(held[1].dtype)), load(held[1], place))
        return sequence(store(held[1], count, place), store(held[0], best, place))

    def end_vector(self) -> Statement | None:
        if self.waiting is None:
            return None

        def add(first: int, lane: Expr) -> Statement:
            words = [load(self.waiting, lane + first), *self.reducer.rest]
            return fold_into(self.reducer, self.lanes, lane, words)

        starts = range(0, self.tile.lanes, self.held_lanes)
        return sequence(*(in_lanes(self.held_lanes, functools.partial(add, n)) for n in starts))

    def close(self, at: Coordinates) -> Statement:
        if not self.is_row:
            gathered = None if self.tile.lanes == 1 else self._across_lanes()
            return sequence(gathered, self._add(self._slot(at), ZERO, at, self.tile.run[-1:]))

        def one(lane: Expr) -> Statement:
            own, column = at, tirx.truncmod(lane, int64(self.tile.run[-1].extent))
            for loop, counter in counters_at(lane, self.tile.run):
                own = moved(own, loop, counter)
            slot = self._slot(at) + (column if self.tile.is_flattened else lane)
            return self._add(slot, lane, own, self.tile.middle[self.depth :])

        return repeat("lane", self._width(at), one)

    def end_unit(self, parts: Parts, unit: Unit) -> Statement:
        def deliver(at: Coordinates) -> Statement:
            words = [load(each, self._slot(at)) for each in self.totals]
            return parts.deliver(self.name, unit, self.place.index(at), words)

        return self._each_result(parts.corner(unit), deliver)

    def _across_lanes(self) -> Statement:
        def merge(lane: Expr, other: Expr) -> Statement:
            return fold_into(self.reducer, self.lanes, lane, [load(n, other) for n in self.lanes])

        total = fold_into(self.reducer, self.partial, ZERO, [load(each) for each in self.lanes])
        return sequence(halving(self.held_lanes, merge), total)

    def _add(self, slot: Expr, lane: Expr, at: Coordinates, counted: list[Loop]) -> Statement:
        words = [load(each, lane) for each in self.partial]
        if self.reducer.position:
            for loop in counted:
                at = moved(at, loop, words[1].astype("int64"))
            words[1] = self.reducer.position.index(at)
        return fold_into(self.reducer, self.totals, slot, words)

    def _counter(self, at: Coordinates) -> Expr:
        for loop in self.tile.middle[self.depth :]:
            assert loop.axis is not None
            return tirx.truncmod(
                tirx.truncdiv(at[loop.axis], int64(loop.scale)), int64(loop.extent)
            )
        return ZERO

    def _width(self, at: Coordinates) -> Expr:
        return self.tile.capacity if self.tile.is_flattened else self.tile.length(at)

    def _slot(self, at: Coordinates) -> Expr:
        slot = ZERO
        for loop in self.own:
            assert loop.axis is not None
            slot = slot * loop.extent + tirx.truncmod(at[loop.axis], int64(loop.extent))
        return slot

    def _each_result(
        self, at: Coordinates, act: Callable[[Coordinates], Statement], depth: int = 0
    ) -> Statement:
        if depth == len(self.own):
            return act(at)
        loop = self.own[depth]
        trips = self.tile.nest.trips(loop, at)
        return repeat("own", trips, lambda n: self._each_result(moved(at, loop, n), act, depth + 1))

    def _words(self, name: str, starts: list[Expr], size: int) -> list[Buffer]:
        return [self.tile.nest.allocate(name, str(each.ty.dtype), size) for each in starts]


def _set(held: list[Buffer], words: list[Expr], at: Expr) -> Statement:
    return sequence(*(store(each, word, at) for each, word in zip(held, words, strict=True)))
