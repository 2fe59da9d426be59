"""Transposed operands, which a block loads in their own order into a tile of shared memory."""

import dataclasses

from tvm import tirx

from akg_compare.compiler.lowering.cuda.groups import Group, generic, in_global
from akg_compare.compiler.lowering.cuda.tiles import Tiles, divided
from akg_compare.compiler.lowering.nest import Coordinates
from akg_compare.schedules import cuda
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.tir.buffers import Buffer, load, store
from akg_compare.te.tir.expressions import Expr, both, int32, smaller
from akg_compare.te.tir.statements import Statement, sequence, unrolled, when


class SharedTile:
    """One operand's tile. Each column is a row of it, padded by a word to spread it over banks."""

    def __init__(self, tiles: Tiles, place: Memory) -> None:
        self._tiles, nest = tiles, tiles.block.nest
        self._height, self._width = (int(side.span) for side in tiles.sides[-2:])
        self._pitch = (self._height + max(4 // (place.itemsize * place.width), 1)) * place.width
        self._shared = nest.allocate("tile", place.dtype, self._width * self._pitch, "shared")
        *outer, row, column = place.strides
        self._swapped = dataclasses.replace(place, strides=(*outer, column, row), is_dense=False)
        lanes = max(16 // (place.itemsize * place.width), 1)
        lanes = min(lanes, self._height * self._width // tiles.block.threads)
        self._space = dataclasses.replace(tiles.space, lanes=lanes)
        is_wide = both(self._space.misalignment(self._swapped) == 0)
        self._is_wide = tiles.let("is_wide", is_wide)
        self._corner: Coordinates = ()

    def fill(self, corner: Coordinates) -> Statement:
        """Load the tile that starts at these coordinates. Barriers must go round this."""
        self._corner = (*outer, row, column) = corner
        block, space, place = self._tiles.block, self._space, self._swapped
        across, size = self._height // space.lanes, space.lanes * place.width
        down = block.threads // across
        y, x = space.split(block.thread, across)
        registers = block.nest.allocate("staged", place.dtype, size * self._width // down)
        first = block.nest.allocate("cursor", "int64")
        rows, columns = (
            n - at for n, at in zip(self._tiles.extents[-2:], corner[-2:], strict=True)
        )

        def copy(start: Expr, distance: int, is_wide: bool) -> Statement:
            def cursor(step: Expr) -> Expr:
                return generic(load(first) + step * (down * place.itemsize * place.strides[-2]))

            def group(step: Expr) -> Group:
                own = y + step * down
                room = int32(smaller(rows - start, self._height)) * (own < columns).astype("int32")
                room = divided(tirx.max(room, 0) + (distance - 1), distance)
                at = (*outer, column + own, row + start)
                return Group(space, at, distance, None if is_wide else room, lambda _: cursor(step))

            def fetch(step: Expr) -> Statement:
                return group(step).move(
                    place, registers, step * size, is_store=False, is_wide=is_wide
                )

            def post(step: Expr) -> Statement:
                def one(number: Expr) -> Statement:
                    lane, part = space.split(number, place.width)
                    at = (y + step * down) * self._pitch + (start + lane * distance) * place.width
                    value = load(registers, step * size + number)
                    return when(group(step).has_lane(lane), store(self._shared, value, at + part))

                return unrolled("number", size, one)

            index = place.index((*outer, column + y, row + start))
            found = store(first, in_global(block.nest.arrays[place.slot], index))
            steps = (unrolled("step", self._width // down, each) for each in (fetch, post))
            return sequence(found, *steps)

        is_whole = both(self._is_wide, rows >= self._height, columns >= self._width)
        return when(is_whole, copy(x * space.lanes, 1, True), copy(x, across, False))

    def load(self, group: Group, registers: Buffer, first: Expr) -> Statement:
        """Load a group's elements from the tile."""
        width, start = self._swapped.width, self._tiles.block.nest.allocate("start", "int32")
        row, column = (int32(a - b) for a, b in zip(group.at[-2:], self._corner[-2:], strict=True))

        def one(number: Expr) -> Statement:
            lane, part = self._space.split(int32(number), width)
            value = load(self._shared, load(start) + (lane * (group.distance * self._pitch) + part))
            return when(group.has_lane(lane), store(registers, value, first + number))

        found = store(start, column * self._pitch + row * width)
        return sequence(found, unrolled("number", group.size * width, one))


def staged_operands(tiles: Tiles) -> dict[int, SharedTile]:
    """Return the tile of each operand that the schedule stages, by its slot."""
    places = tiles.block.nest.definition.transposed[: tiles.tiling.notes.get(cuda.STAGED, 0)]
    return {place.slot: SharedTile(tiles, place) for place in places}
