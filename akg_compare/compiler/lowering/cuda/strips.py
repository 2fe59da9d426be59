"""A thread's strip of a tile: batches that lie wholly inside the tensor, then guarded ones."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from tvm import tirx

from akg_compare.compiler.lowering.cuda.groups import (
    FlatGroup,
    Group,
    Odometer,
    Visit,
    generic,
    in_global,
)
from akg_compare.compiler.lowering.cuda.registers import Lanes, Registers
from akg_compare.compiler.lowering.cuda.sinks import GroupSink
from akg_compare.compiler.lowering.cuda.tables import Lookups
from akg_compare.compiler.lowering.cuda.tiles import Counters, Lets, Tiles, divided
from akg_compare.schedules import cuda
from akg_compare.te.broadcasting import unravel
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.tir.buffers import Buffer, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, both, int32, int64, smaller
from akg_compare.te.tir.statements import Statement, rolled, sequence, unrolled, when

# More than any tile is wide or high.
_FAR = 1 << 30
# With more stages, a kernel would take long to compile once more for lanes that move singly.
_LONG = 40


class Strip:
    """The groups that one thread takes of a tile."""

    def __init__(
        self, tiles: Tiles, lanes: Lanes, counters: Counters, lookups: Lookups | None
    ) -> None:
        self._tiles, self._lanes, self.space, self._lookups = tiles, lanes, tiles.space, lookups
        tiling, nest = tiles.tiling, tiles.block.nest
        self._let = let = Lets(nest)
        self._at, is_inside = tiles.start(counters, lanes.distance, let)
        pairs = zip(tiles.extents, self._at, strict=True)
        *above, room = (int32(smaller(size - at, _FAR)) for size, at in pairs)
        # The columns from its first on, and the distance to the end of the axis that it walks.
        self._room, self._is_full = let("room", room), tiles.is_full(counters)
        self._left = let("left", above[-1]) if tiling.walks_rows else self._room
        self._is_inside = both(is_inside, self._room > 0)
        self._odometer = Odometer(nest, nest.definition.extents) if self.space.is_flat else None
        self._step = nest.allocate("step", "int32")
        inputs = {place.slot: place for place in nest.definition.operands}
        shifts = (n for n in nest.definition.shifts if {n.slot, n.first} <= inputs.keys())
        self._shifts = {n.slot: (inputs[n.first], n.rows) for n in shifts if tiles.shares_rows}
        # By slot: the address that the next batch starts at, that of the first, and a step's bytes.
        self._cursors: dict[int, tuple[Buffer, Expr, Expr]] = {}

    def _index(self, place: Memory, step: Expr, element: Expr) -> Expr:
        """Return where any element of the strip is."""
        at, walked = list(self._at), self._tiles.tiling.walked
        at[walked] += self._gone(int32(step)).astype("int64")
        group = Group(self.space, tuple(at), self._lanes.distance)
        return group.index(place, *self.space.split(element, self.space.depth))

    def walk(self, registers: Registers, sinks: Mapping[str, GroupSink]) -> Statement:
        """Return all of the thread's work on the tile."""
        tiling, lanes, nest = self._tiles.tiling, self._lanes, self.space.nest
        is_long = len(nest.definition.stage_sizes) >= _LONG
        has_singly = lanes.is_wide is False or not (is_long or self._lookups)
        ragged = 1 if is_long else min(tiling.unroll, cuda.LEAST_STEPS)
        batch = partial(self._batch, registers, sinks)
        wide = None if lanes.is_wide is False else batch(tiling.unroll, 0)
        singly = batch(tiling.unroll, lanes.apart) if has_singly else None
        guarded, hints = batch(ragged, None), list(self._hints())
        held = lanes.move(self._group(ZERO, False), partial(registers.move, registers.held, ZERO))
        # Of the distance left, what a batch needs for its last lane to be inside.
        last_lane = lanes.distance * (self.space.lanes - 1)
        reach = self._gone(int32(tiling.unroll - 1)) + (0 if tiling.walks_rows else last_lane)
        has_way = both(tirx.any(both(lanes.is_wide), both(has_singly, lanes.are_apart)), *hints)
        is_inside = self._is_inside
        guarded = guarded if tiling.steps == ragged else self._until(self._left, ragged, guarded)
        if tiling.steps == tiling.unroll and self._is_full is not None:
            # One test for the whole block is cheaper than each thread's own.
            full = when(lanes.is_wide, sequence(wide), singly)
            work = when(both(self._is_full, has_way), full, when(is_inside, guarded))
            is_inside = tirx.any(self._is_full, is_inside) if sinks or registers.held else True
        else:
            is_whole = both(self._room > last_lane if tiling.walks_rows else True, has_way)
            loops = [self._until(self._left - reach, tiling.unroll, n) for n in (wide, singly)]
            full = when(is_whole, when(lanes.is_wide, *loops))
            has_rest = load(self._step) < tiling.steps if tiling.steps == ragged else True
            work = sequence(full, when(has_rest, guarded))
        work = sequence(
            store(self._step, int32(0)),
            *(store(cursor, first) for cursor, first, _ in self._cursors.values()),
            self._odometer and self._odometer.set(unravel(self._at[0], nest.definition.extents)),
            sequence(registers.cleared(registers.held), held) if registers.held else None,
            *(sink.start_strip() for sink in sinks.values()),
            work,
            *(sink.end_strip(self._index) for sink in sinks.values()),
        )
        return sequence(*self._let.statements, when(is_inside, work))

    def _until(self, end: Expr, size: int, batch: Statement | None) -> Statement:
        """Repeat a batch of so many groups while it starts within that distance."""
        if batch is None:
            return sequence()
        let, step = Lets(self.space.nest), self._step
        moves = [store(n, load(n) + each * size) for n, _, each in self._cursors.values()]
        if self._odometer:
            stride = self._gone(int32(1)).astype("int64")
            digits = unravel(stride, self.space.nest.definition.extents)
            moves.append(self._odometer.add([self._tiles.let("digit", each) for each in digits]))
        advanced = sequence(batch, *moves, store(step, load(step) + size))
        span = let("first", load(step)), let("end", self._steps(end))
        return sequence(*let.statements, rolled("batch", *span, lambda _: advanced, int32(size)))

    def _hints(self) -> Iterator[Expr]:
        """Yield what must hold for full batches to take one operand's rows from another's."""
        places = self.space.nest.definition.operands
        for place in (each for each in places if each.slot in self._shifts):
            other, rows = self._shifts[place.slot]
            (_, start, step), (_, first, own) = self._cursor(place), self._cursor(other)
            yield from (start == first + step * rows, step == own)

    def _group(self, number: Expr, is_full: bool) -> Group:
        """Return the guarded group of this number in the batch."""
        tiling, gone = self._tiles.tiling, self._gone(load(self._step) + int32(number))
        room = self._room - gone
        room = tirx.Select(gone < self._left, self._room, 0) if tiling.walks_rows else room
        at, count = list(self._at), self._lanes.count(room)
        at[tiling.walked] += gone.astype("int64")
        if self._odometer:
            return FlatGroup(self.space, at[0], self._odometer.digits, count)

        def cursor(place: Memory) -> Expr:
            # The compiler merges the loads whose addresses are then written alike.
            place, rows = self._shifts.get(place.slot, (place, 0)) if is_full else (place, 0)
            own, _, each = self._cursor(place)
            return generic(load(own) + (number + rows) * each)

        return Group(self.space, tuple(at), self._lanes.distance, count, cursor, self._at[-1])

    def _cursor(self, place: Memory) -> tuple[Buffer, Expr, Expr]:
        nest, tiling = self.space.nest, self._tiles.tiling
        if place.slot not in self._cursors:
            along = self._gone(int32(1)).astype("int64")
            if self.space.is_fused and not tiling.walks_rows:
                # A step is a whole number of short rows.
                along = tirx.truncdiv(along, int64(nest.definition.extents[-1]))
            first = in_global(nest.arrays[place.slot], self.space.index(place, self._at))
            step = self._tiles.let("stride", along * place.strides[tiling.walked] * place.itemsize)
            self._cursors[place.slot] = nest.allocate("cursor", "int64"), first, step
        return self._cursors[place.slot]

    def _batch(
        self, registers: Registers, sinks: Mapping[str, GroupSink], size: int, distance: int | None
    ) -> Statement:
        """Return groups whose lanes are that far apart, or in vectors for 0, or guarded for None.

        All loads come before any store, since a result may be an operand too.
        """

        def each_group(act: Callable[[Expr, Group], Statement]) -> Statement:
            def one(number: Expr) -> Statement:
                group = self._group(number, is_full=distance is not None)
                group = group if distance is None else group.narrowed(distance or 1, True)
                return when(group.has_lane(0), act(number, group))

            return unrolled("group", size, one)

        def move(places: list[Memory], number: Expr, group: Group) -> Statement:
            moves = partial(registers.move, places, number)
            if distance is None and places:
                return self._lanes.move(group, moves)
            return moves(group, not distance)

        def read(name: str, element: Expr) -> Expr:
            place = self.space.nest.definition.memory[name]
            return load(*registers.at(place, *self.space.split(element, in_a_group)))

        # Lookups take the whole batch at once, with zeros for the elements that do not exist.
        in_a_group, known = self.space.lanes * self.space.depth, dict[str, Buffer]()
        ahead = self._lookups and self._lookups.evaluate(read, size * in_a_group, known)

        def work(number: Expr, group: Group) -> Statement:
            computed = self._computed(registers, sinks, number, group, known)
            return sequence(computed, move(registers.stored, number, group))

        cleared = partial(registers.cleared, registers.loaded + registers.stored)
        return sequence(
            unrolled("group", size, cleared) if distance is None else None,
            each_group(partial(move, registers.loaded)),
            ahead,
            each_group(work),
        )

    def _computed(
        self,
        registers: Registers,
        sinks: Mapping[str, GroupSink],
        number: Expr,
        group: Group,
        known: Mapping[str, Buffer],
    ) -> Statement:
        """Compute a group's results, unless they are `known`, and hand them on."""
        nest, step = self.space.nest, load(self._step) + int32(number)

        def elements(write: Callable[[str, Expr, Expr], Statement | None]) -> Statement:
            def one(own: Expr) -> Statement:
                def read(name: str, _: Expr) -> Expr:
                    return load(*registers.at(nest.definition.memory[name], number, own))

                lane, _ = self.space.split(own, self.space.depth)
                at = number * group.size + own
                statements = [write(name, own, load(each, at)) for name, each in known.items()] or [
                    nest.element(read, lambda name, _, value: write(name, own, value))
                ]
                return when(group.has_lane(lane), sequence(*statements))

            return unrolled("element", group.size, one)

        def take(name: str, own: Expr, value: Expr) -> Statement:
            if name in sinks:
                return sinks[name].take(group, step, own, value)
            buffer, index = registers.at(nest.definition.memory[name], number, own)
            return store(buffer, value, index)

        def again(name: str, visit: Visit) -> Statement:
            """The compiler drops the first copy of what only such a sink needs."""
            return elements(lambda sink, own, value: visit(own, value) if sink == name else None)

        return sequence(
            *(sink.start_group(group) for sink in sinks.values()),
            elements(take),
            *(sink.revisit(group, partial(again, name)) for name, sink in sinks.items()),
            *(sink.end_group(group) for sink in sinks.values()),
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
