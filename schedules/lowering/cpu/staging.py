"""Copies of a tile's inputs in which the run is contiguous: turned round, or repeated."""

from typing import Any

from tvm import tirx

from akg_compare.plan.layout import SHORT_AXIS
from akg_compare.schedules.buffers import load, store
from akg_compare.schedules.expressions import ZERO, Expr, int64
from akg_compare.schedules.lowering.cpu.tile import Tile
from akg_compare.schedules.lowering.cpu.vectors import CACHE_LINE, prefetch
from akg_compare.schedules.lowering.nest import Coordinates, moved
from akg_compare.schedules.statements import Statement, repeat, sequence

# Room for the last row's vector to run on.
_OVERRUN = 2 * SHORT_AXIS


class Staged:
    """An input's copy for the two innermost loops, made just outside the loop at `depth`."""

    def __init__(self, tile: Tile, name: str, depth: int) -> None:
        self.tile, self.depth = tile, depth
        self.place = tile.nest.definition.memory[name]
        self.source = tile.nest.arrays[self.place.slot]
        self.row, self.column = tile.inside[-2:]
        # Rows a power of two apart would all fall in a few sets of the cache.
        padding = 0 if tile.is_flattened else CACHE_LINE // self.place.itemsize
        self.pitch = self.column.extent + padding
        size = self.row.extent * self.pitch + _OVERRUN
        self.copy = tile.nest.allocate("staged", self.place.dtype, size)
        outer_axes = range(len(self.place.strides) - 1)
        self.is_constant = all(self.place.has_stride(axis, 0) for axis in outer_axes)

    def read(self, at: Coordinates, step: Expr) -> Expr:
        """Return the element that is `step` into the run from `at`."""
        if self.tile.is_flattened:
            return load(self.copy, step)
        return load(self.copy, tirx.truncmod(at[-2], int64(self.row.extent)) * self.pitch + step)

    def fill_once(self) -> Statement | None:
        """Return the copy of an input that is the same in every tile."""
        if not self.is_constant:
            return None
        origin = (ZERO,) * len(self.place.strides)
        return self._one_by_one(origin, (0, self.row.extent), (0, self.column.extent))

    def fill(self, at: Coordinates) -> Statement | None:
        """Return the copy of the part that starts at `at`."""
        if self.is_constant:
            return None
        rows, columns = (self.tile.nest.trips(loop, at) for loop in (self.row, self.column))
        if self.tile.is_flattened or self.place.width > 1:
            return self._one_by_one(at, (0, rows), (0, columns))
        side = min(16 if self.place.itemsize <= 2 else 8, self.row.extent)
        blocks_down, blocks_across = (tirx.truncdiv(int64(n), int64(side)) for n in (rows, columns))

        def down(across: Expr) -> Statement:
            column = across * side
            return repeat("down", blocks_down, lambda n: self._turn(at, n * side, column, side))

        squares = repeat("across", blocks_across, down)
        below = self._one_by_one(at, (blocks_down * side, rows), (0, columns))
        beside = self._one_by_one(at, (0, blocks_down * side), (blocks_across * side, columns))
        return sequence(squares, below, beside)

    def _index(self, at: Coordinates, row: Expr, column: Expr) -> Expr:
        return self.place.index(moved(moved(at, self.row, row), self.column, column))

    def _one_by_one(self, at: Coordinates, rows: Any, columns: Any) -> Statement:
        def copy(row: Expr, column: Expr) -> Statement:
            value = load(self.source, self._index(at, row, column))
            return store(self.copy, value, row * self.pitch + column)

        def down(column: Expr) -> Statement:
            return repeat("down", rows[1], lambda row: copy(row, column), start=rows[0])

        def across(row: Expr) -> Statement:
            if self.place.has_stride(-1, 0):
                # One whole vector. What it writes past the row, the next row overwrites.
                lanes = 1 << (self.pitch - 1).bit_length()
                repeated = tirx.Broadcast(load(self.source, self._index(at, row, ZERO)), lanes)
                return store(self.copy, repeated, row * self.pitch, lanes)
            return repeat("across", columns[1], lambda column: copy(row, column), unroll=True)

        if self.tile.is_flattened:
            return repeat("down", rows[1], across)
        return repeat("across", columns[1], down, start=columns[0])

    def _turn(self, at: Coordinates, row: Expr, column: Expr, side: int) -> Statement:
        """Transpose a square in registers: each round interleaves the two halves of its vectors."""
        half, statements = side // 2, []

        def held(value: Expr) -> Expr:
            register = self.tile.nest.allocate("turned", self.place.dtype, side)
            statements.append(store(register, value, lanes=side))
            return load(register, lanes=side)

        def interleaved(one: Expr, other: Expr, start: int) -> Expr:
            picks = [lane + offset for lane in range(start, start + half) for offset in (0, side)]
            return held(tirx.Shuffle([one, other], picks))

        # The square that is turned two columns of squares later.
        later = column + 2 * side
        statements += [prefetch(self.source, self._index(at, row, later + n)) for n in range(side)]
        vectors = [load(self.source, self._index(at, row, column + n), side) for n in range(side)]
        for _ in range(side.bit_length() - 1):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [interleaved(*pair, start) for pair in pairs for start in (0, half)]
        for n, vector in enumerate(vectors):
            statements.append(store(self.copy, vector, (row + n) * self.pitch + column, side))
        return sequence(*statements)
