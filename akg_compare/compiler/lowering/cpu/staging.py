"""Copies of a tile's inputs in which the run is contiguous: transposed, repeated or gathered."""

from collections.abc import Iterable

from tvm import tirx

from akg_compare.compiler.lowering.cpu.passes import PIECE_BYTES
from akg_compare.compiler.lowering.cpu.tile import Tile
from akg_compare.compiler.lowering.cpu.vectors import CACHE_LINE, prefetch
from akg_compare.compiler.lowering.nest import Coordinates, moved
from akg_compare.ir.plan.layout import SHORT_AXIS
from akg_compare.schedules.cpu import COLUMNS_AHEAD
from akg_compare.te.tir.buffers import load, store
from akg_compare.te.tir.expressions import ZERO, Expr, int64
from akg_compare.te.tir.statements import Statement, repeat, sequence

# Room for the last row's vector to run on.
_OVERRUN = 2 * SHORT_AXIS
_LEAST_HEIGHT = 8


class StagedRow:
    """The part of a strided row that all of a tile's rows read."""

    def __init__(self, tile: Tile, name: str, depth: int) -> None:
        self.tile, self.depth, self.place = tile, depth, tile.nest.definition.memory[name]
        self.copy = tile.nest.allocate("staged", self.place.dtype, tile.capacity)

    def read(self, at: Coordinates, step: Expr) -> Expr:
        return load(self.copy, step)

    def fill_once(self) -> None: ...

    def fill(self, at: Coordinates) -> Statement:
        def copy(step: Expr) -> Statement:
            value = self.tile.nest.fetch(self.place, self.tile.index(self.place, at, step))
            return store(self.copy, value, step)

        return repeat("lane", self.tile.length(at), copy)


def staged(tile: Tile, name: str, depth: int) -> "StagedTile | StagedRow":
    is_row = name in tile.nest.definition.repeated_rows and not tile.is_flattened
    return (StagedRow if is_row else StagedTile)(tile, name, depth)


class StagedTile:
    """An input's copy for the two innermost loops, made just outside the loop at `depth`."""

    def __init__(self, tile: Tile, name: str, depth: int) -> None:
        self.tile, self.depth = tile, depth
        self.place = tile.nest.definition.memory[name]
        self.source = tile.nest.array(name)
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
        piece = PIECE_BYTES // self.place.itemsize
        height = max(piece, _LEAST_HEIGHT)
        width = piece * min(self.tile.nest.definition.vector_bytes // PIECE_BYTES, 2)
        blocks_down = tirx.truncdiv(rows, int64(height))
        blocks_across = tirx.truncdiv(int64(columns), int64(width))
        ahead = int(self.row.annotations[COLUMNS_AHEAD])

        def block(row: Expr, column: Expr) -> Statement:
            later = (self._index(at, row, column + ahead + n) for n in range(width))
            turns = (self._turn(at, row + n, column, width) for n in range(0, height, piece))
            return sequence(*(prefetch(self.source, each) for each in later), *turns)

        def down(across: Expr) -> Statement:
            return repeat("down", blocks_down, lambda n: block(n * height, across * width))

        squares = repeat("across", blocks_across, down)
        below = self._one_by_one(at, (blocks_down * height, rows), (0, columns))
        beside = self._one_by_one(at, (0, blocks_down * height), (blocks_across * width, columns))
        return sequence(squares, below, beside)

    def _index(self, at: Coordinates, row: Expr, column: Expr) -> Expr:
        return self.place.index(moved(moved(at, self.row, row), self.column, column))

    def _one_by_one(
        self, at: Coordinates, rows: tuple[Expr, Expr], columns: tuple[Expr, Expr]
    ) -> Statement:
        def copy(row: Expr, column: Expr) -> Statement:
            value = self.tile.nest.fetch(self.place, self._index(at, row, column))
            return store(self.copy, value, row * self.pitch + column)

        def down(column: Expr) -> Statement:
            return repeat("down", rows[1], lambda row: copy(row, column), start=rows[0])

        def across(row: Expr) -> Statement:
            if self.place.has_stride(-1, 0):
                # One whole vector. What it writes past the row, the next row overwrites.
                lanes = 1 << (self.pitch - 1).bit_length()
                value = self.tile.nest.fetch(self.place, self._index(at, row, ZERO))
                repeated = tirx.Broadcast(value, lanes)
                return store(self.copy, repeated, row * self.pitch, lanes)
            return repeat("across", columns[1], lambda column: copy(row, column), unroll=True)

        if self.tile.is_flattened:
            return repeat("down", rows[1], across)
        return repeat("across", columns[1], down, start=columns[0])

    def _turn(self, at: Coordinates, row: Expr, column: Expr, width: int) -> Statement:
        """Transpose squares of one piece a side, with `width` columns of them in each vector.

        Each round interleaves pairs of vectors within their pieces, which takes one instruction.
        """
        side, statements = PIECE_BYTES // self.place.itemsize, []
        half, starts = side // 2, range(0, width, side)

        def held(vectors: list[Expr], picks: Iterable[int]) -> Expr:
            register = self.tile.nest.allocate("turned", self.place.dtype, width)
            statements.append(store(register, tirx.Shuffle(vectors, list(picks)), lanes=width))
            return load(register, lanes=width)

        def pieces(first: Expr) -> list[Expr]:
            return [load(self.source, self._index(at, row, first + n), side) for n in starts]

        def interleaved(one: Expr, other: Expr, skipped: int) -> Expr:
            lanes = (start + skipped + lane for start in starts for lane in range(half))
            return held([one, other], (lane + offset for lane in lanes for offset in (0, width)))

        vectors = [held(pieces(column + n), range(width)) for n in range(side)]
        for _ in range(side.bit_length() - 1):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [interleaved(*pair, skipped) for pair in pairs for skipped in (0, half)]
        for n, vector in enumerate(vectors):
            statements.append(store(self.copy, vector, (row + n) * self.pitch + column, width))
        return sequence(*statements)
