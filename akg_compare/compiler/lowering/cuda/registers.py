"""Where a thread's lanes lie, and the registers that hold their operands and results."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from tvm import tirx

from akg_compare.compiler.lowering.cuda.groups import Group
from akg_compare.compiler.lowering.cuda.staging import SharedTile
from akg_compare.compiler.lowering.cuda.tiles import Tiles, divided
from akg_compare.schedules import cuda
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.tir.buffers import Buffer, store
from akg_compare.te.tir.expressions import ZERO, Expr, both, int32
from akg_compare.te.tir.statements import Statement, sequence, unrolled, when


class Lanes:
    """Where a group's lanes are: side by side if all can move in vectors, and else interleaved.

    Interleaved, each load of a warp takes neighbouring elements, whatever their alignment.
    """

    def __init__(self, tiles: Tiles, moved: Iterable[Memory], results: Iterable[Memory]) -> None:
        space, places = tiles.space, [place for place in moved if not place.is_position]
        may_interleave = bool(tiles.tiling.notes[cuda.INTERLEAVE]) and space.lanes > 1
        has_gaps = any(space.shape(n)[0] > 1 and not space.is_run(n) for n in places)
        off = [space.misalignment(n) for n in (*places, *results) if space.vector(n) > 1]
        self.is_wide: Expr = tiles.let("is_wide", both(*(n == 0 for n in off))) if off else False
        if may_interleave and has_gaps and not space.is_fused:
            self.is_wide = False
        self.apart = tiles.team if may_interleave else 1
        # Whether lanes that move singly are that far apart, and not side by side.
        self.are_apart = both(
            True if self.is_wide is False else tirx.Not(self.is_wide),
            tiles.has_team if may_interleave else True,
        )
        self.distance = int32(1)
        if may_interleave:
            self.distance = tiles.let("distance", tirx.if_then_else(self.are_apart, self.apart, 1))

    def count(self, room: Expr) -> Expr:
        """Return how many lanes there are within so many columns, or more than a group has."""
        apart = divided(tirx.max(room, 0) + (self.apart - 1), self.apart)
        return tirx.if_then_else(self.are_apart, apart, room) if self.apart > 1 else room

    def move(self, group: Group, moves: Callable[[Group, bool], Statement]) -> Statement:
        """Move a guarded group in the best way that is open to it, each with fixed offsets."""
        singly = moves(group.narrowed(1, False), False)
        if self.apart > 1:
            singly = when(self.are_apart, moves(group.narrowed(self.apart, False), False), singly)
        if self.is_wide is False:
            return singly
        is_whole = both(self.is_wide, group.has_lane(group.space.lanes - 1))
        return when(is_whole, moves(group.narrowed(1, True), True), singly)


class Registers:
    """The registers of the operands and the stored results, by slot."""

    def __init__(self, tiles: Tiles, staged: Mapping[int, SharedTile]) -> None:
        nest, self._space, self._staged = tiles.block.nest, tiles.space, staged
        definition, tiling = nest.definition, tiles.tiling
        inputs = definition.operands
        stored = (definition.memory[n] for n, sink in definition.sinks.items() if sink is None)
        self.stored = [place for place in stored if not place.part]
        # Those that no step changes are loaded once.
        axes = range(len(definition.extents)) if self._space.is_flat else [tiling.walked]
        self.held = [place for place in inputs if all(place.has_stride(n, 0) for n in axes)]
        self.loaded = [place for place in inputs if place not in self.held]
        self.in_memory = [n for n in (*inputs, *self.stored) if n.slot not in staged]
        self._buffers: dict[int, Buffer] = {}
        for place in (*inputs, *self.stored):
            size = self._size(place) * (1 if place in self.held else tiling.unroll)
            self._buffers[place.slot] = nest.allocate("operand", place.dtype, size)

    def move(self, places: list[Memory], number: Expr, group: Group, is_wide: bool) -> Statement:
        """Load or store these tensors' part of the batch's group of this number."""
        statements = []
        for place in places:
            own, first = self._buffers[place.slot], number * self._size(place)
            if place.slot in self._staged:
                statements.append(self._staged[place.slot].load(group, own, first))
            else:
                is_store = place in self.stored
                statements.append(group.move(place, own, first, is_store=is_store, is_wide=is_wide))
        return sequence(*statements)

    def cleared(self, places: list[Memory], number: Expr = ZERO) -> Statement:
        """Keep the compiler from carrying old values along, for the lanes that do not exist."""

        def clear(place: Memory, slot: Expr) -> Statement:
            own = number * self._size(place) + slot
            return store(self._buffers[place.slot], tirx.const(0, place.dtype), own)

        return sequence(*(unrolled("slot", self._size(n), partial(clear, n)) for n in places))

    def at(self, place: Memory, number: Expr, element: Expr) -> tuple[Buffer, Expr]:
        is_held = any(each.slot == place.slot for each in self.held)
        first = ZERO if is_held else number * self._size(place)
        own = self._space.register(place, element) * place.width + place.part
        return self._buffers[place.slot], first + own

    def _size(self, place: Memory) -> int:
        return self._space.size(place) * place.width
