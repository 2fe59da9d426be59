"""A thread's strip of a tile: batches that lie wholly inside the tensor, then guarded ones."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from tvm import tirx

from akg_compare.schedules import cuda
from akg_compare.schedules.lowering.cuda.groups import FlatGroup, Group, Odometer
from akg_compare.schedules.lowering.cuda.tiles import Lets, Tiles, divided
from akg_compare.schedules.lowering.nest import unravel
from akg_compare.schedules.memory import Memory
from akg_compare.tir.buffers import Buffer, load, store
from akg_compare.tir.expressions import ZERO, Expr, both, int32, int64, smaller
from akg_compare.tir.statements import Statement, rolled, sequence, unrolled, when

if TYPE_CHECKING:
    from akg_compare.schedules.lowering.cuda.sinks import Sink
    from akg_compare.schedules.lowering.cuda.staging import Staged

# More than any tile is wide or high.
_FAR = 1 << 30
_LONG = 64


class Lanes:
    """Where a group's lanes are: side by side if all can move in vectors, and else interleaved.

    Interleaved, each load of a warp takes neighbouring elements, whatever their alignment.
    """

    def __init__(self, tiles: Tiles, moved: Iterable[Memory], results: Iterable[Memory]) -> None:
        space, places = tiles.space, [place for place in moved if not place.is_position]
        may_interleave = bool(tiles.tiling.notes[cuda.INTERLEAVE]) and space.lanes > 1
        has_gaps = any(space.shape(n)[0] > 1 and not space.is_run(n) for n in places)
        off = [space.misalignment(n) for n in (*places, *results) if space.vector(n) > 1]
        self.is_wide: Any = tiles.let("is_wide", both(*(n == 0 for n in off))) if off else False
        if may_interleave and has_gaps and not space.is_fused:
            self.is_wide = False
        # The distance between lanes that move singly: in a full batch, and in any.
        self.apart = tiles.most_interleaved if may_interleave else 1
        singly = tiles.interleaved if may_interleave else int32(1)
        either = singly if self.is_wide is False else tirx.Select(self.is_wide, int32(1), singly)
        self.distance = tiles.let("distance", either) if may_interleave else singly
        # A long kernel would take too long to compile a third time.
        is_short = self.is_wide is False or len(space.nest.definition.stage_sizes) < _LONG
        self.are_regular = both(is_short, singly == self.apart)

    def move(self, group: Group, moves: Callable[[Group, bool], Statement]) -> Statement:
        """Move a guarded group in vectors if it is whole."""
        if self.is_wide is False:
            return moves(group, False)
        is_whole = both(self.is_wide, group.has_lane(group.space.lanes - 1))
        return when(is_whole, moves(group.whole(1), True), moves(group, False))


class Registers:
    """The registers of the operands and the stored results, by slot."""

    def __init__(self, tiles: Tiles, staged: Mapping[int, "Staged"]) -> None:
        nest, self._space, self._staged = tiles.block.nest, tiles.space, staged
        definition, tiling = nest.definition, tiles.tiling
        inputs = [place for place in definition.inputs.values() if not place.part]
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


class Strip:
    """The `trips` groups that one thread takes of a tile."""

    def __init__(self, tiles: Tiles, lanes: Lanes, counters: dict[tuple[int, ...], Expr]) -> None:
        self._tiles, self._lanes, self.space = tiles, lanes, tiles.space
        tiling, nest = tiles.tiling, tiles.block.nest
        self._let = let = Lets(nest)
        self._at, is_inside = tiles.start(counters, lanes.distance, let)
        pairs = zip(tiles.extents, self._at, strict=True)
        *above, room = (int32(smaller(size - at, _FAR)) for size, at in pairs)
        self._room = let("room", tirx.if_then_else(is_inside, room, int32(0)))
        self._left = above[-1] if tiling.walks_rows else self._room
        self._left = let("left", tirx.if_then_else(self._room > 0, self._left, int32(0)))
        self._odometer = Odometer(nest, nest.definition.extents) if self.space.is_flat else None
        # How far the batches so far have gone in a tensor, by its stride on the axis of the walk.
        self._offsets: dict[Any, tuple[Buffer, Expr]] = {}

    def index(self, place: Memory, step: Expr, element: Expr) -> Expr:
        """Return where any element of the strip is."""
        at, walked = list(self._at), self._tiles.tiling.walked
        at[walked] += self._gone(int32(step)).astype("int64")
        group = Group(self.space, tuple(at), self._lanes.distance)
        return group.index(place, *self.space.split(element, self.space.depth))

    def walk(self, registers: Registers, sinks: Mapping[str, "Sink"]) -> Statement:
        """Return all of the thread's work on the tile."""
        tiling, lanes = self._tiles.tiling, self._lanes
        # Of the distance left, what a batch needs for its last lane to be inside.
        last_lane = lanes.distance * (self.space.lanes - 1)
        reach = self._gone(int32(tiling.unroll - 1)) + (0 if tiling.walks_rows else last_lane)
        is_whole = both(self._room > last_lane if tiling.walks_rows else True)
        step = self.space.nest.allocate("step", "int32")
        wide, singly, guarded = (
            self._batch(load(step), distance, registers, sinks)
            for distance in (0, lanes.apart, None)
        )
        held = lanes.move(
            self._group(int32(0), ZERO), partial(registers.move, registers.held, ZERO)
        )
        start, advance = self._counting()
        if tiling.steps == tiling.unroll:
            is_whole = both(is_whole, self._left > reach)
            singly = when(lanes.are_regular, singly)
            is_full = both(is_whole, tirx.any(both(lanes.is_wide), lanes.are_regular))
            work = when(is_full, when(lanes.is_wide, wide, singly), guarded)
        else:

            def until(end: Expr, batch: Statement) -> Statement:
                let = Lets(self.space.nest)
                advanced = sequence(batch, advance, store(step, load(step) + tiling.unroll))
                span = let("first", load(step)), let("end", self._steps(end))
                loop = rolled("batch", *span, lambda _: advanced, int32(tiling.unroll))
                return sequence(*let.statements, loop)

            loops = (until(self._left - reach, each) for each in (wide, singly))
            full = when(lanes.is_wide, next(loops), when(lanes.are_regular, next(loops)))
            work = sequence(when(is_whole, full), until(self._left, guarded))
        work = sequence(
            store(step, int32(0)),
            start,
            sequence(registers.cleared(registers.held), held) if registers.held else None,
            *(sink.start_strip() for sink in sinks.values()),
            work,
            *(sink.end_strip(self) for sink in sinks.values()),
        )
        return sequence(*self._let.statements, when(self._left > 0, work))

    def _counting(self) -> tuple[Statement, Statement]:
        """Return what starts the offsets or the coordinates, and what moves them on by a batch."""
        unroll, extents = self._tiles.tiling.unroll, self.space.nest.definition.extents
        starts = [store(offset, ZERO) for offset, _ in self._offsets.values()]
        moves = [store(n, load(n) + step * unroll) for n, step in self._offsets.values()]
        if self._odometer:
            step = unravel(self._gone(int32(1)).astype("int64"), extents)
            starts.append(self._odometer.set(unravel(self._at[0], extents)))
            moves.append(self._odometer.add([self._tiles.let("digit", each) for each in step]))
        return sequence(*starts), sequence(*moves)

    def _group(self, step: Expr, number: Expr) -> Group:
        """Return the guarded group of this number, in the batch that starts at a step."""
        tiling, gone = self._tiles.tiling, self._gone(step + int32(number))
        room = (
            tirx.Select(gone < self._left, self._room, 0)
            if tiling.walks_rows
            else self._room - gone
        )
        if self._odometer:
            first = self._at[0] + gone.astype("int64")
            return FlatGroup(self.space, first, self._odometer.digits, room)
        along = self._gone(int32(1)).astype("int64")
        if self.space.is_fused and not tiling.walks_rows:
            # A step is a whole number of short rows.
            along = tirx.truncdiv(along, int64(self.space.nest.definition.extents[-1]))

        def moved(place: Memory) -> Expr:
            stride = place.strides[tiling.walked]
            if place.has_stride(tiling.walked, 0):
                return ZERO
            if str(stride) not in self._offsets:
                offset = self.space.nest.allocate("offset", "int64")
                self._offsets[str(stride)] = offset, self._tiles.let("stride", along * stride)
            offset, each = self._offsets[str(stride)]
            return load(offset) + number * each

        return Group(self.space, self._at, self._lanes.distance, room, moved)

    def _batch(
        self, step: Expr, distance: int | None, registers: Registers, sinks: Mapping[str, "Sink"]
    ) -> Statement:
        """Return a batch whose lanes are that far apart, or in vectors for 0, or guarded for None.

        All loads come before any store, since a result may be an operand too.
        """
        nest = self.space.nest

        def each_group(act: Callable[[Expr, Group], Statement]) -> Statement:
            def one(number: Expr) -> Statement:
                group = self._group(step, number)
                group = group if distance is None else group.whole(distance or 1)
                return when(group.has_lane(0), act(number, group))

            return unrolled("group", self._tiles.tiling.unroll, one)

        def move(places: list[Memory], number: Expr, group: Group) -> Statement:
            moves = partial(registers.move, places, number)
            return (
                self._lanes.move(group, moves) if distance is None else moves(group, not distance)
            )

        def compute(number: Expr, group: Group) -> Statement:
            def element(own: Expr) -> Statement:
                def read(name: str, _: Expr) -> Expr:
                    return load(*registers.at(nest.definition.memory[name], number, own))

                def write(name: str, _: Expr, value: Expr) -> Statement:
                    if name in sinks:
                        return sinks[name].take(group, step + int32(number), own, value)
                    buffer, index = registers.at(nest.definition.memory[name], number, own)
                    return store(buffer, value, index)

                lane, _ = self.space.split(own, self.space.depth)
                return when(group.has_lane(lane), nest.element(read, write))

            return sequence(
                registers.cleared(registers.stored, number) if distance is None else None,
                *(sink.start_group(group) for sink in sinks.values()),
                unrolled("element", group.size, element),
                *(sink.end_group(group) for sink in sinks.values()),
                move(registers.stored, number, group) if registers.stored else None,
            )

        def fetch(number: Expr) -> Statement:
            return registers.cleared(registers.loaded, number)

        return sequence(
            unrolled("group", self._tiles.tiling.unroll, fetch) if distance is None else None,
            each_group(partial(move, registers.loaded)),
            each_group(compute),
        )

    def _gone(self, steps: Expr) -> Expr:
        """Return how far so many steps go along the axis that is walked."""
        factor, bits = self._tiles.stride
        return steps * (int32(factor) << bits)

    def _steps(self, left: Expr) -> Expr:
        """Return how many steps of the tile start within that distance."""
        factor, bits = self._tiles.stride
        steps = divided(tirx.max(left, 0) + (self._gone(int32(1)) - 1), factor) >> bits
        return tirx.min(steps, int32(1) << self._tiles.step_bits)
