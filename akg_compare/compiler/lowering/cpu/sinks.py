"""What a CPU kernel does with each element of a result: store it, pack it or reduce it."""

import math
from collections.abc import Callable

from tvm import ir, tirx

from akg_compare.compiler.lowering.accumulators import INFINITY
from akg_compare.compiler.lowering.cpu import builtins
from akg_compare.compiler.lowering.cpu.shared import SharedResult
from akg_compare.compiler.lowering.cpu.tile import Tile
from akg_compare.compiler.lowering.cpu.vectors import halving
from akg_compare.compiler.lowering.nest import Coordinates, advanced, moved
from akg_compare.schedules.cpu import WIDE_LANES
from akg_compare.te.elements import all_ones, reinterpret
from akg_compare.te.inlined.reducers import Reducer
from akg_compare.te.tir.buffers import Buffer, load, store
from akg_compare.te.tir.expressions import Expr, all_of, ceil_div, int64
from akg_compare.te.tir.statements import Statement, repeat, sequence, when

_HIGHEST_INDEX = int64(2**63 - 1)
_ACROSS_LANES: dict[object, str] = {
    tirx.Add: "llvm.vector.reduce.add",
    tirx.BitwiseOr: "llvm.vector.reduce.or",
    tirx.Max: "llvm.vector.reduce.umax",
}

SweepTile = Callable[[int, Coordinates, dict[str, "TileSink"]], Statement]


class TileSink:
    """Stores each element. Other sinks `open` and `close` around the tile's loops from `depth`."""

    def __init__(self, tile: Tile, name: str) -> None:
        self.tile, self.name = tile, name
        self.place = tile.nest.definition.memory[name]
        self.array = tile.nest.array(name)
        self.depth, self.lane_count = len(tile.middle), _lanes_for(tile, name)

    def take(self, at: Coordinates, step: Expr, value: Expr, lane: Expr | None) -> Statement:
        """Take the element that is `step` into the run from `at`, and perhaps a vector's `lane`."""
        return store(self.array, value, self.tile.index(self.place, at, step))

    def start_task(self) -> Statement | None: ...
    def open(self, at: Coordinates) -> Statement | None: ...
    def close(self, at: Coordinates) -> Statement | None: ...
    def end_task(self) -> Statement | None: ...

    def is_settled(self, at: Coordinates) -> Expr | None:
        """Return a test of whether the elements from `at` can no longer change the result."""
        return None


def reducing(tile: Tile, name: str, reducer: Reducer, sweep: SweepTile) -> TileSink:
    """Return the sink of a reducer whose result tasks share."""
    if reducer.bits:
        return _Bits(tile, name, reducer.bits)
    if reducer.finds_place:
        return _Place(tile, name, reducer, sweep)
    return (_AlongAxes if tile.nest.definition.kept_axes else _Total)(tile, name, reducer)


def _lanes_for(tile: Tile, name: str) -> int:
    """Return a sink's lanes: fewer after 64-bit arithmetic, if the schedule says so."""
    if not (fewer := int(tile.inside[-1].annotations.get(WIDE_LANES, 0))):
        return tile.lanes
    wide = set[Buffer]()
    for stage in (each for each in tile.nest.statements if isinstance(each, tirx.BufferStore)):
        read = (each.source for each in all_of(stage.value, ir.TensorLoad))
        if stage.buffer.dtype.bits == 64 or wide.intersection(read):
            wide.add(stage.buffer)
    return min(fewer, tile.lanes) if any(each.name == name for each in wide) else tile.lanes


class _Bits(TileSink):
    """Collects a run as bytes, placed so that each eight make one byte of the result."""

    _LANES = 64

    def __init__(self, tile: Tile, name: str, bits: tuple[int, ...]) -> None:
        super().__init__(tile, name)
        self.order = [lane - lane % 8 + bits.index(lane % 8) for lane in range(self._LANES)]
        self.bytes = tile.nest.allocate("bytes", "uint8", tile.capacity + 8 + 2 * self._LANES)
        self.bits = tile.nest.allocate("bits", "uint8", tile.capacity // 8 + 2 * self._LANES)

    def open(self, at: Coordinates) -> Statement:
        return store(self.bytes, self._zeros(8), lanes=8)

    def take(self, at: Coordinates, step: Expr, value: Expr, lane: Expr | None) -> Statement:
        return store(self.bytes, value.astype("uint8"), self._lead(at) + step)

    def close(self, at: Coordinates) -> Statement:
        lanes, lead, first = self._LANES, self._lead(at), self.place.index(at) >> int64(3)
        end = lead + self.tile.length(at)
        whole = tirx.truncdiv(end, int64(8))

        def pack(turn: Expr) -> Statement:
            ordered = tirx.Shuffle([load(self.bytes, turn * lanes, lanes)], self.order)
            mask = tirx.NE(ordered, self._zeros(lanes))
            packed = ir.Call("tirx.reinterpret", [mask], ret_ty=f"uint8x{lanes // 8}")
            return store(self.bits, packed, turn * (lanes // 8), lanes // 8)

        def copy(byte: Expr) -> Statement:
            return store(self.array, load(self.bits, byte), first + byte)

        def share(byte: Expr) -> Statement:
            # The byte's other bits belong to another row, and perhaps to another thread.
            return builtins.update("or", self.array, first + byte, load(self.bits, byte))

        padded = store(self.bytes, self._zeros(lanes), end, lanes)
        packed = repeat("turn", ceil_div(end, lanes), pack)
        if len(at) == 1:
            return sequence(padded, packed, repeat("byte", ceil_div(end, 8), copy))
        head, tail = when(lead != 0, share(0)), when(end != whole * 8, share(whole))
        middle = repeat("byte", whole, copy, start=ceil_div(lead, 8))
        return sequence(padded, packed, head, middle, tail)

    def _lead(self, at: Coordinates) -> Expr:
        return self.place.index(at) & int64(7)

    @staticmethod
    def _zeros(lanes: int) -> Expr:
        return tirx.Broadcast(tirx.const(0, "uint8"), lanes)


class Reducing(TileSink):
    """Reduces the innermost loops into a register, or into a row of them if the run is kept."""

    def __init__(self, tile: Tile, name: str, reducer: Reducer) -> None:
        super().__init__(tile, name)
        self.reducer, self.kept = reducer, tile.nest.definition.kept_axes
        self.is_row = tile.run[-1].axis in self.kept
        while self.depth and tile.middle[self.depth - 1].axis not in self.kept:
            self.depth -= 1

    def width(self, at: Coordinates) -> Expr:
        """Return how many of a row's registers are in use."""
        return self.tile.capacity if self.tile.is_flattened else self.tile.length(at)


class _Reduction(Reducing):
    """A total that any order gives alike, so that tasks can merge theirs with atomics."""

    def __init__(self, tile: Tile, name: str, reducer: Reducer) -> None:
        super().__init__(tile, name, reducer)
        nest = tile.nest
        self.shared = SharedResult(nest, reducer, self.array)
        spanned = tile.middle[self.depth :] + ([] if self.is_row else tile.run)
        most = math.prod(loop.extent for loop in spanned)
        self.way = reducer.partial(most, max(nest.definition.widest, self._mask_bytes()))
        self.partial = nest.allocate("partial", self.way.dtype, tile.capacity if self.is_row else 1)
        self.has_lanes = self.lane_count > 1 and not self.is_row
        # A lane sees few of the values, and so may count them in fewer bits.
        self.lane_way = reducer.partial(most // self.lane_count, self._mask_bytes())
        self.lanes = nest.allocate("lanes", self.lane_way.dtype, self.lane_count)

    def _mask_bytes(self) -> int:
        """Return how wide the lanes of a mask are. Those that fill several registers are packed."""
        definition = self.tile.nest.definition
        filling = max(definition.vector_bytes // self.lane_count, 1)
        if self.lane_count < self.tile.lanes:
            return filling
        narrowest = min((place.itemsize for place in definition.moved.values()), default=1)
        return min(max(filling, narrowest), definition.widest)

    def open(self, at: Coordinates) -> Statement:
        start, lanes = self.way.start, self.lane_count
        if self.is_row:
            return repeat("lane", self.width(at), lambda lane: store(self.partial, start, lane))
        starts = tirx.Broadcast(self.lane_way.start, lanes) if lanes > 1 else self.lane_way.start
        every = store(self.lanes, starts, lanes=lanes)
        return sequence(store(self.partial, start), every)

    def take(self, at: Coordinates, step: Expr, value: Expr, lane: Expr | None) -> Statement:
        way, total, place = self.way, self.partial, step if self.is_row else 0
        if self.has_lanes and lane is not None:
            way, total, place = self.lane_way, self.lanes, lane
            if way.merge is tirx.BitwiseOr:
                # A comparison gives all ones, which take a step less to gather than 1.
                found = way.add(way.start, value) * all_ones(way.dtype)
                return store(total, load(total, place) | found, place)
        return store(total, way.add(load(total, place), value), place)

    def close(self, at: Coordinates) -> Statement:
        def fold(value: Expr) -> Statement:
            return store(self.partial, self.way.merge(load(self.partial), value))

        folded = None
        if self.has_lanes and (across := _ACROSS_LANES.get(self.way.merge)):
            lanes = load(self.lanes, lanes=self.lane_count)
            lanes = lanes.astype(f"{self.way.dtype}x{self.lane_count}")
            found = tirx.call_llvm_pure_intrin(self.way.dtype, across, lanes)
            is_mask = self.way.merge is tirx.BitwiseOr
            folded = fold(found & tirx.const(1, self.way.dtype) if is_mask else found)
        elif self.has_lanes:
            folded = sequence(halving(self.lane_count, self._merge_lanes), fold(load(self.lanes)))
        return sequence(folded, self.report(at))

    def _merge_lanes(self, lane: Expr, other: Expr) -> Statement:
        merged = self.way.merge(load(self.lanes, lane), load(self.lanes, other))
        return store(self.lanes, merged, lane)

    def is_decided(self, index: Expr, at: Coordinates) -> Expr | None:
        return self.shared.is_decided(index, self.reducer.bound and self.reducer.bound.index(at))

    def report(self, at: Coordinates) -> Statement:
        """Merge the registers into the result."""
        raise NotImplementedError

    def result(self, lane: Expr = 0) -> Expr:
        """Return the reduction of what the loops have covered."""
        return self.way.total(load(self.partial, lane)).astype(self.place.dtype)


class _Total(_Reduction):
    """Reduces everything to one number, and shares it when the task ends."""

    def __init__(self, tile: Tile, name: str, reducer: Reducer) -> None:
        super().__init__(tile, name, reducer)
        self.total = tile.nest.allocate("total", self.place.dtype)

    def start_task(self) -> Statement:
        return store(self.total, self.reducer.identity)

    def report(self, at: Coordinates) -> Statement:
        if self.reducer.stops_early:
            # At once, so that other threads can stop.
            return self.shared.fold(int64(0), self.result())
        return store(self.total, self.reducer.merge(load(self.total), self.result()))

    def end_task(self) -> Statement:
        return self.shared.fold(int64(0), load(self.total))

    def is_settled(self, at: Coordinates) -> Expr | None:
        return self.is_decided(int64(0), at)


class _AlongAxes(_Reduction):
    """Reduces some axes and keeps the others."""

    def __init__(self, tile: Tile, name: str, reducer: Reducer) -> None:
        super().__init__(tile, name, reducer)
        self.revisits = [loop for loop in tile.outside if loop.axis not in self.kept]

    def report(self, at: Coordinates) -> Statement:
        if not self.revisits:
            return self._each_result(at, self._put)
        owned, shared = (self._each_result(at, write) for write in (self._add, self.shared.fold))
        return when(self.tile.is_owned, owned, shared)

    def is_settled(self, at: Coordinates) -> Expr | None:
        decided = self.is_decided(self.place.index(at), at)
        if decided is None or self.is_row or not self.revisits:
            return None
        return tirx.if_then_else(self._is_first_visit(), tirx.const(False, "bool"), decided)

    def _is_first_visit(self) -> Expr:
        """An owned element holds nothing until its task first writes it."""
        return tirx.all(*(loop.var == 0 for loop in self.revisits))

    def _put(self, index: Expr, value: Expr) -> Statement:
        return store(self.array, value, index)

    def _add(self, index: Expr, value: Expr) -> Statement:
        so_far = tirx.Select(self._is_first_visit(), self.reducer.identity, load(self.array, index))
        return self._put(index, self.reducer.merge(so_far, value))

    def _each_result(self, at: Coordinates, write: Callable[[Expr, Expr], Statement]) -> Statement:
        if not self.is_row:
            return write(self.place.index(at), self.result())
        column = self.tile.run[-1]

        def one_column(lane: Expr) -> Statement:
            index = self.place.index(moved(at, column, lane))
            if not self.tile.is_flattened:
                return write(index, self.result(lane))
            total = self.tile.nest.allocate("column", self.place.dtype)

            def add_row(row: Expr) -> Statement:
                value = self.result(row * column.extent + lane)
                return store(total, self.reducer.merge(load(total), value))

            start = store(total, self.reducer.identity)
            rows = repeat("row", self.tile.run[0].extent, add_row)
            return sequence(start, rows, write(index, load(total)))

        return repeat("lane", self.tile.nest.trips(column, at), one_column)


class _Place(_Reduction):
    """Finds each tile's maximum, and sweeps again for its index only if it is the best so far."""

    def __init__(self, tile: Tile, name: str, reducer: Reducer, sweep: SweepTile) -> None:
        super().__init__(tile, name, reducer)
        self.sweep = sweep

    def report(self, at: Coordinates) -> Statement:
        finder = _Finder(self.tile, self.name, self.reducer, load(self.partial))
        sweep = self.sweep(self.depth, at, {self.name: finder})
        offer = self.shared.offer([self.result(), load(finder.index)])
        search = sequence(store(finder.index, finder.worst), sweep, offer)
        # No element of the tile has a lower index than its first.
        return self.shared.if_beaten([self.result(), self.place.index(at)], search)


class PrunedPlace(TileSink):
    """Skips the tiles whose upper bound, from the `ceiling` sink, is below the current maximum."""

    def __init__(self, place: TileSink, ceiling: TileSink, sweep: SweepTile) -> None:
        assert isinstance(place, _Place)
        assert isinstance(ceiling, _Reduction)
        super().__init__(place.tile, place.name)
        self.exact, self.ceiling, self.sweep, self.depth = place, ceiling, sweep, place.depth

    def take(self, at: Coordinates, step: Expr, value: Expr, lane: Expr | None) -> Statement:
        return sequence()

    def close(self, at: Coordinates) -> Statement:
        bits = tirx.Min(self.ceiling.result().astype("uint32"), tirx.const(INFINITY, "uint32"))
        key = reinterpret("uint64", reinterpret("float32", bits).astype("float64"))
        sweep = self.sweep(self.depth, at, {self.name: self.exact})
        return self.exact.shared.if_beaten([key, self.place.index(at)], sweep)


class _Finder(TileSink):
    """Finds the index that the reducer prefers among the elements that equal `total`."""

    def __init__(self, tile: Tile, name: str, reducer: Reducer, total: Expr) -> None:
        super().__init__(tile, name)
        self.reducer, self.total = reducer, total
        self.index = tile.nest.allocate("index", "int64")
        self.worst = _HIGHEST_INDEX - self._preferred(int64(0), _HIGHEST_INDEX)

    def take(self, at: Coordinates, step: Expr, value: Expr, lane: Expr | None) -> Statement:
        at = advanced(at, self.tile.run, step)
        index = tirx.Select(value == self.total, self.place.index(at), self.worst)
        return store(self.index, self._preferred(load(self.index), index))

    def _preferred(self, one: Expr, other: Expr) -> Expr:
        return self.reducer.combine([self.reducer.identity, one], [self.reducer.identity, other])[1]


class Screen(TileSink):
    """Records whether any element differs from the reducer's identity."""

    def __init__(self, tile: Tile, name: str, reducer: Reducer) -> None:
        super().__init__(tile, name)
        self.identity, self.dtype = reducer.identity, f"uint{8 * tile.nest.definition.widest}"
        self.found = tile.nest.allocate("found", self.dtype, tile.lanes)

    def open(self, at: Coordinates) -> Statement:
        lanes = self.tile.lanes
        return store(self.found, tirx.Broadcast(tirx.const(0, self.dtype), lanes), lanes=lanes)

    def take(self, at: Coordinates, step: Expr, value: Expr, lane: Expr | None) -> Statement:
        place = 0 if lane is None else lane
        is_other = (value != self.identity).astype(self.dtype)
        return store(self.found, load(self.found, place) | is_other, place)

    def before(self, at: Coordinates, look: Statement, then: Statement) -> Statement:
        """Run `look`, which feeds this sink, and `then` only if it has found an element."""
        lanes = load(self.found, lanes=self.tile.lanes)
        found = tirx.call_llvm_pure_intrin(self.dtype, _ACROSS_LANES[tirx.BitwiseOr], lanes)
        return sequence(self.open(at), look, when(found != 0, then))
