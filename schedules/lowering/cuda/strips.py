"""A thread's strip of a tile: batches that lie wholly inside the tensor, then guarded ones."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from tvm import tirx

from akg_compare.schedules import cuda
from akg_compare.schedules.lowering.cuda.groups import FlatGroup, Group, Odometer
from akg_compare.schedules.lowering.cuda.tables import Lookups
from akg_compare.schedules.lowering.cuda.tiles import Lets, Tiles, divided
from akg_compare.schedules.lowering.nest import unravel
from akg_compare.schedules.memory import Memory
from akg_compare.tir.buffers import Buffer, address, load, pointer_type, store
from akg_compare.tir.expressions import ZERO, Expr, both, int32, int64, smaller
from akg_compare.tir.statements import Statement, rolled, sequence, unrolled, when

if TYPE_CHECKING:
    from akg_compare.schedules.lowering.cuda.sinks import Sink
    from akg_compare.schedules.lowering.cuda.staging import Staged

# More than any tile is wide or high.
_FAR = 1 << 30
# With more stages, a kernel would take long to compile once more for lanes that move singly.
_LONG = 40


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
    """The groups that one thread takes of a tile."""

    def __init__(
        self,
        tiles: Tiles,
        lanes: Lanes,
        counters: dict[tuple[int, ...], Expr],
        lookups: Lookups | None,
    ) -> None:
        self._tiles, self._lanes, self.space, self._lookups = tiles, lanes, tiles.space, lookups
        tiling, nest = tiles.tiling, tiles.block.nest
        self._let = let = Lets(nest)
        self._at, is_inside = tiles.start(counters, lanes.distance, let)
        pairs = zip(tiles.extents, self._at, strict=True)
        *above, room = (int32(smaller(size - at, _FAR)) for size, at in pairs)
        self._room = let("room", tirx.if_then_else(is_inside, room, int32(0)))
        self._left = above[-1] if tiling.walks_rows else self._room
        self._left = let("left", tirx.if_then_else(self._room > 0, self._left, int32(0)))
        self._odometer = Odometer(nest, nest.definition.extents) if self.space.is_flat else None
        # By slot: the address that the next batch starts at, that of the first, and a step's bytes.
        self._cursors: dict[int, tuple[Buffer, Expr, Expr]] = {}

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
        is_short = len(self.space.nest.definition.stage_sizes) < _LONG and not self._lookups
        is_short |= lanes.is_wide is False
        are_apart = both(is_short, lanes.are_apart)
        if tiling.steps == tiling.unroll:
            is_whole = both(is_whole, self._left > reach)
            singly = when(is_short, singly)
            is_full = both(is_whole, tirx.any(both(lanes.is_wide), are_apart))
            work = when(is_full, when(lanes.is_wide, wide, singly), guarded)
        else:

            def until(end: Expr, batch: Statement) -> Statement:
                let = Lets(self.space.nest)
                advanced = sequence(batch, advance, store(step, load(step) + tiling.unroll))
                span = let("first", load(step)), let("end", self._steps(end))
                loop = rolled("batch", *span, lambda _: advanced, int32(tiling.unroll))
                return sequence(*let.statements, loop)

            loops = (until(self._left - reach, each) for each in (wide, singly))
            full = when(lanes.is_wide, next(loops), when(are_apart, next(loops)))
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
        starts = [store(cursor, first) for cursor, first, _ in self._cursors.values()]
        moves = [store(n, load(n) + step * unroll) for n, _, step in self._cursors.values()]
        if self._odometer:
            step = unravel(self._gone(int32(1)).astype("int64"), extents)
            starts.append(self._odometer.set(unravel(self._at[0], extents)))
            moves.append(self._odometer.add([self._tiles.let("digit", each) for each in step]))
        return sequence(*starts), sequence(*moves)

    def _group(self, step: Expr, number: Expr) -> Group:
        """Return the guarded group of this number, in the batch that starts at a step."""
        tiling, gone = self._tiles.tiling, self._gone(step + int32(number))
        room = self._room - gone
        room = tirx.Select(gone < self._left, self._room, 0) if tiling.walks_rows else room
        at, count = list(self._at), self._lanes.count(room)
        if self._odometer:
            first = self._at[0] + gone.astype("int64")
            return FlatGroup(self.space, first, self._odometer.digits, count)
        at[tiling.walked] += gone.astype("int64")

        def cursor(place: Memory) -> Expr:
            own, _, each = self._cursors.get(place.slot) or self._new_cursor(place)
            at = (load(own) + number * each).astype("uint64")
            return tirx.call_pure_extern(pointer_type("void"), "__cvta_global_to_generic", at)

        return Group(self.space, tuple(at), self._lanes.distance, count, cursor, self._at[-1])

    def _new_cursor(self, place: Memory) -> tuple[Buffer, Expr, Expr]:
        """Given indices, the compiler would multiply 64-bit numbers at each step."""
        nest, tiling = self.space.nest, self._tiles.tiling
        along = self._gone(int32(1)).astype("int64")
        if self.space.is_fused and not tiling.walks_rows:
            # A step is a whole number of short rows.
            along = tirx.truncdiv(along, int64(nest.definition.extents[-1]))
        start = address(nest.arrays[place.slot], self.space.index(place, self._at))
        first = tirx.call_pure_extern("int64", "__cvta_generic_to_global", start)
        step = self._tiles.let("stride", along * place.strides[tiling.walked] * place.itemsize)
        self._cursors[place.slot] = nest.allocate("cursor", "int64"), first, step
        return self._cursors[place.slot]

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
                group = group if distance is None else group.narrowed(distance or 1, True)
                return when(group.has_lane(0), act(number, group))

            return unrolled("group", self._tiles.tiling.unroll, one)

        def move(places: list[Memory], number: Expr, group: Group) -> Statement:
            moves = partial(registers.move, places, number)
            return (
                self._lanes.move(group, moves) if distance is None else moves(group, not distance)
            )

        def read_any(name: str, element: Expr) -> Expr:
            place = nest.definition.memory[name]
            return load(*registers.at(place, *self.space.split(element, size)))

        # Lookups take the whole batch at once, with zeros for the elements that do not exist.
        size, unroll = self.space.lanes * self.space.depth, self._tiles.tiling.unroll
        values: dict[str, Buffer] = {}
        ahead = self._lookups and self._lookups.evaluate(read_any, unroll * size, values)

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
                known = [write(n, own, load(v, number * size + own)) for n, v in values.items()]
                statements = known or [nest.element(read, write)]
                for sink in sinks.values():
                    # The compiler then drops the first copy of what only this sink needs.
                    def again(
                        name: str, _: Expr, value: Expr, sink: "Sink" = sink
                    ) -> Statement | None:
                        return sink.retake(group, own, value) if name == sink.name else None

                    if (condition := sink.wants_again()) is not None:
                        statements.append(when(condition, nest.element(read, again)))
                return when(group.has_lane(lane), sequence(*statements))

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
            ahead,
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
