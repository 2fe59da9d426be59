"""What a CPU kernel does with each element of a result: store it, pack it or reduce it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tvm import ir, tirx

from akg_compare.schedules.lowering import reducing
from akg_compare.schedules.lowering.cpu import atomics
from akg_compare.schedules.lowering.cpu.tile import Tile
from akg_compare.schedules.lowering.nest import Coordinates, moved, unravel
from akg_compare.schedules.lowering.reducing import HIGHEST_INDEX
from akg_compare.schedules.statements import (
    Buffer,
    Expr,
    Statement,
    ceil_div,
    int64,
    load,
    repeat,
    sequence,
    store,
    when,
)

Sweep = Callable[[int, Coordinates, dict[str, "Sink"]], Statement]


class Sink:
    """Stores each element. Other sinks `open` and `close` around the tile's loops from `depth`."""

    def __init__(self, tile: Tile, name: str) -> None:
        self.tile, self.name = tile, name
        self.place = tile.nest.definition.memory[name]
        self.array = tile.nest.arrays[self.place.slot]
        self.depth = len(tile.middle)

    def take(self, at: Coordinates, step: Expr, value: Expr) -> Statement:
        return store(self.array, value, self.tile.index(self.place, at, step))

    def take_lane(self, at: Coordinates, step: Expr, lane: Expr, value: Expr) -> Statement:
        """Take an element that is one lane of a vector."""
        return self.take(at, step, value)

    def start_task(self) -> Statement | None:
        return None

    def open(self, at: Coordinates) -> Statement | None:
        return None

    def close(self, at: Coordinates) -> Statement | None:
        return None

    def end_task(self) -> Statement | None:
        return None

    def is_settled(self, at: Coordinates) -> Expr | None:
        """Return a test of whether the elements from `at` can no longer change the result."""
        return None


def sink_for(op: str, tile: Tile, name: str, sweep: Sweep) -> Sink:
    """Return the sink of one buffer that the element writes."""
    if op == "store":
        return Sink(tile, name)
    if op == "packbits":
        return _Bits(tile, name)
    if op == "argmax":
        return _Argmax(tile, name, sweep)
    return _AlongAxes(op, tile, name) if tile.nest.definition.kept_axes else _Total(op, tile, name)


class _Bits(Sink):
    """Collects a run as bytes, placed so that each eight make one byte of the result."""

    _LANES = 64

    def __init__(self, tile: Tile, name: str) -> None:
        super().__init__(tile, name)
        self.bytes = tile.nest.allocate("bytes", "uint8", tile.capacity + 8 + 2 * self._LANES)
        self.bits = tile.nest.allocate("bits", "uint8", tile.capacity // 8 + 2 * self._LANES)

    def open(self, at: Coordinates) -> Statement:
        return store(self.bytes, self._zeros(8), lanes=8)

    def take(self, at: Coordinates, step: Expr, value: Expr) -> Statement:
        return store(self.bytes, value, self._lead(at) + step)

    def close(self, at: Coordinates) -> Statement:
        lanes, lead, first = self._LANES, self._lead(at), self.place.index(at) >> int64(3)
        end = lead + self.tile.length(at)
        whole = tirx.truncdiv(end, int64(8))

        def pack(word: Expr) -> Statement:
            mask = tirx.NE(load(self.bytes, word * lanes, lanes), self._zeros(lanes))
            packed = ir.Call("tirx.reinterpret", [mask], ret_ty=f"uint8x{lanes // 8}")
            return store(self.bits, packed, word * (lanes // 8), lanes // 8)

        def copy(byte: Expr) -> Statement:
            return store(self.array, load(self.bits, byte), first + byte)

        def share(byte: Any) -> Statement:
            # The byte's other bits belong to another row, and perhaps to another thread.
            return atomics.update("or", self.array, first + byte, load(self.bits, byte))

        statements = [
            store(self.bytes, self._zeros(lanes), end, lanes),
            repeat("word", ceil_div(end, lanes), pack),
        ]
        if len(at) == 1:
            return sequence([*statements, repeat("byte", ceil_div(end, 8), copy)])
        return sequence(
            [
                *statements,
                when(lead != 0, share(0)),
                repeat("byte", whole, copy, start=ceil_div(lead, 8)),
                when(end != whole * 8, share(whole)),
            ]
        )

    def _lead(self, at: Coordinates) -> Expr:
        return self.place.index(at) & int64(7)

    @staticmethod
    def _zeros(lanes: int) -> Expr:
        return tirx.Broadcast(tirx.const(0, "uint8"), lanes)


class _Reduction(Sink):
    """Reduces the innermost loops into a register, or into a row of them if the run is kept."""

    def __init__(self, op: str, tile: Tile, name: str) -> None:
        super().__init__(tile, name)
        self.op, self.kept = op, tile.nest.definition.kept_axes
        while self.depth and tile.middle[self.depth - 1].axis not in self.kept:
            self.depth -= 1
        self.is_row = tile.run[-1].axis in self.kept
        # As narrow as the operands if it can be, so that the vectors have as many lanes.
        spanned = tile.middle[self.depth :] + ([] if self.is_row else tile.run)
        most = math.prod(loop.extent for loop in spanned) if op == "count" else 1
        widths = (size for size in (1, 2, 4, 8) if size >= tile.nest.definition.widest)
        self.dtype = f"uint{8 * next(size for size in widths if most < 256**size)}"
        self.dtype = tile.nest.dtype_written(name) if op == "max" else self.dtype
        self.partial = tile.nest.allocate(
            "partial", self.dtype, tile.capacity if self.is_row else 1
        )
        self.has_lanes = tile.lanes > 1 and not self.is_row
        self.lanes = tile.nest.allocate("lanes", self.dtype, tile.lanes)
        # `all` gathers failures, since LLVM does not vectorise the loop that gathers successes.
        self.gather = "any" if op == "all" else op

    def open(self, at: Coordinates) -> Statement:
        zero = tirx.const(0, self.dtype)
        if self.is_row:
            length = self.tile.capacity if self.tile.is_flattened else self.tile.length(at)
            return repeat("lane", length, lambda lane: store(self.partial, zero, lane))
        lanes = self.tile.lanes
        zeros = (
            store(self.lanes, tirx.Broadcast(zero, lanes), lanes=lanes) if self.has_lanes else None
        )
        return sequence([store(self.partial, zero), zeros])

    def take(self, at: Coordinates, step: Expr, value: Expr) -> Statement:
        return self._gather(self.partial, step if self.is_row else 0, value)

    def take_lane(self, at: Coordinates, step: Expr, lane: Expr, value: Expr) -> Statement:
        return (
            self._gather(self.lanes, lane, value) if self.has_lanes else self.take(at, step, value)
        )

    def close(self, at: Coordinates) -> Statement:
        if not self.has_lanes:
            return self.report(at)
        across = {"count": "add", "max": "umax", "any": "or"}[self.gather]
        lanes = load(self.lanes, lanes=self.tile.lanes)
        folded = tirx.call_llvm_pure_intrin(self.dtype, f"llvm.vector.reduce.{across}", lanes)
        total = reducing.combine(self.gather, load(self.partial), folded)
        return sequence([store(self.partial, total), self.report(at)])

    def report(self, at: Coordinates) -> Statement:
        """Pass on what the loops have gathered."""
        raise NotImplementedError

    def result(self, lane: Any = 0) -> Expr:
        """Return the reduction of what the loops have covered."""
        return self._flipped(load(self.partial, lane))

    def _gather(self, total: Buffer, lane: Any, value: Expr) -> Statement:
        return store(
            total, reducing.combine(self.gather, load(total, lane), self._flipped(value)), lane
        )

    def _flipped(self, value: Expr) -> Expr:
        return value ^ tirx.const(1, value.ty.dtype) if self.op == "all" else value

    def identity(self, dtype: str) -> Expr:
        return reducing.identity(self.op, dtype)

    def combine(self, total: Expr, value: Expr) -> Expr:
        return reducing.combine(self.op, total, value)

    def share(self, index: Expr, value: Expr) -> Statement:
        return reducing.share(atomics, self.op, self.array, index, value)

    def is_decided(self, index: Expr) -> Expr | None:
        if self.op not in ("any", "all") or self.is_row:
            return None
        return atomics.read(self.array, index) != self.identity("uint8")


class _Total(_Reduction):
    """Reduces everything to one number."""

    def __init__(self, op: str, tile: Tile, name: str) -> None:
        super().__init__(op, tile, name)
        # `any` and `all` report after each tile instead, so that other threads can stop.
        self.total = None if op in ("any", "all") else tile.nest.allocate("total", self.place.dtype)

    def start_task(self) -> Statement | None:
        return None if self.total is None else store(self.total, self.identity(self.place.dtype))

    def report(self, at: Coordinates) -> Statement:
        if self.total is None:
            return self.share(int64(0), self.result())
        return store(self.total, self.combine(load(self.total), self.result()))

    def end_task(self) -> Statement | None:
        return None if self.total is None else self.share(int64(0), load(self.total))

    def is_settled(self, at: Coordinates) -> Expr | None:
        return self.is_decided(int64(0))


class _AlongAxes(_Reduction):
    """Reduces some axes and keeps the others."""

    def __init__(self, op: str, tile: Tile, name: str) -> None:
        super().__init__(op, tile, name)
        self.revisits = [loop for loop in tile.outside if loop.axis not in self.kept]

    def report(self, at: Coordinates) -> Statement:
        if not self.revisits:
            return self._each_result(at, self._put)
        return when(
            self.tile.is_owned,
            self._each_result(at, self._add),
            self._each_result(at, self.share),
        )

    def is_settled(self, at: Coordinates) -> Expr | None:
        decided = self.is_decided(self.place.index(at)) if self.revisits else None
        if decided is None:
            return None
        return tirx.if_then_else(self._is_first_visit(), tirx.const(False, "bool"), decided)

    def _is_first_visit(self) -> Expr:
        """An owned element holds nothing until its task first writes it."""
        return tirx.all(*(loop.var == 0 for loop in self.revisits))

    def _put(self, index: Expr, value: Expr) -> Statement:
        return store(self.array, value.astype(self.place.dtype), index)

    def _add(self, index: Expr, value: Expr) -> Statement:
        start = self.identity(self.place.dtype)
        so_far = tirx.Select(self._is_first_visit(), start, load(self.array, index))
        return self._put(index, self.combine(so_far, value))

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
                return store(total, self.combine(load(total), value))

            start = store(total, self.identity(self.place.dtype))
            rows = repeat("row", self.tile.run[0].extent, add_row)
            return sequence([start, rows, write(index, load(total))])

        return repeat("lane", self.tile.nest.trips(column, at), one_column)


class _Argmax(_Reduction):
    """Finds each tile's largest key, and sweeps again for its index only if that is a record."""

    def __init__(self, tile: Tile, name: str, sweep: Sweep) -> None:
        super().__init__("max", tile, name)
        self.sweep = sweep
        self.record = reducing.Record(atomics, tile.nest, self.array)
        self.finder = _Finder(tile, name, self.result())

    def report(self, at: Coordinates) -> Statement:
        key = self.result().astype("uint64")
        search = [
            store(self.finder.lowest, int64(HIGHEST_INDEX)),
            self.sweep(self.depth, at, {self.name: self.finder}),
            self.record.offer(key, load(self.finder.lowest)),
        ]
        # No element of the tile has a lower index than its first.
        return self.record.if_beaten(key, self.place.index(at), sequence(search))


class _Finder(Sink):
    """Finds the lowest flat index that holds `key`."""

    def __init__(self, tile: Tile, name: str, key: Expr) -> None:
        super().__init__(tile, name)
        self.key = key
        self.lowest = tile.nest.allocate("lowest", "int64")

    def take(self, at: Coordinates, step: Expr, value: Expr) -> Statement:
        run = self.tile.run
        for loop, counter in zip(run, unravel(step, [each.extent for each in run]), strict=True):
            at = moved(at, loop, counter)
        index = tirx.Select(value == self.key, self.place.index(at), int64(HIGHEST_INDEX))
        return store(self.lowest, tirx.Min(load(self.lowest), index))
