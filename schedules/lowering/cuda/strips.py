"""A thread's strip of a tile: batches that lie wholly inside the tensor, then guarded ones."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tvm import tirx

from akg_compare.schedules import cuda
from akg_compare.schedules.lowering.cuda.groups import FlatGroup, Group, Odometer
from akg_compare.schedules.lowering.cuda.tiles import Lets, Tiles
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
        self.are_regular = tirx.any(both(self.is_wide), singly == self.apart)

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

    def at(self, place: Memory, number: Expr, element: Expr) -> tuple[Buffer, Expr]:
        is_held = any(each.slot == place.slot for each in self.held)
        first = ZERO if is_held else number * self._size(place)
        own = self._space.register(place, element) * place.width + place.part
        return self._buffers[place.slot], first + own

    def _size(self, place: Memory) -> int:
        return self._space.size(place) * place.width


class Strip:
    """The groups that one thread takes of a tile: `trips` of them, of which `whole` lack no lane."""

    def __init__(self, tiles: Tiles, lanes: Lanes, counters: dict[tuple[int, ...], Expr]) -> None:
        self._tiles, self._lanes, self.space, self.let = tiles, lanes, tiles.space, Lets()
        let, tiling = self.let, tiles.tiling
        self.at, is_inside = tiles.start(counters, lanes.distance, let)
        left = (int32(smaller(n - at, _FAR)) for n, at in zip(tiles.extents, self.at, strict=True))
        *above, room = left
        self._room = let("room", tirx.if_then_else(is_inside, room, int32(0)))
        after_last = self._room - lanes.distance * (self.space.lanes - 1)
        if tiling.walks_rows:
            steps = let("steps", self._steps(above[-1]))
            trips, whole = (tirx.Select(n > 0, steps, int32(0)) for n in (self._room, after_last))
        else:
            trips, whole = self._steps(self._room), self._steps(after_last)
        self.trips = let("trips", trips)
        self._whole = tirx.if_then_else(lanes.are_regular, whole, int32(0))
        extents = self.space.nest.definition.extents
        self._odometer = Odometer(self.space.nest, extents) if self.space.is_flat else None

    def group(self, step: Expr, is_guarded: bool = True) -> Group:
        tiling, room = self._tiles.tiling, self._room
        gone = self._gone(int32(step))
        room = tirx.Select(int32(step) < self.trips, room, 0) if tiling.walks_rows else room - gone
        room = room if is_guarded else None
        if self._odometer:
            first = self.at[0] + gone.astype("int64")
            return FlatGroup(self.space, first, self._odometer.digits, room)
        along = self._gone(int32(1)).astype("int64")
        if self.space.is_fused and not tiling.walks_rows:
            # A step is a whole number of short rows.
            along = tirx.truncdiv(along, int64(self.space.nest.definition.extents[-1]))

        def moved(place: Memory) -> Expr:
            return int64(step).astype("int64") * (along * place.strides[tiling.walked])

        return Group(self.space, self.at, self._lanes.distance, room, moved)

    def walk(self, registers: Registers, sinks: Mapping[str, "Sink"]) -> Statement:
        """Return all of the thread's work on the tile."""
        unroll, odometer = self._tiles.tiling.unroll, self._odometer
        full = self.let("full", tirx.truncdiv(self._whole, int32(unroll)))
        every = tirx.truncdiv(self.trips + (unroll - 1), int32(unroll))
        start = advance = None
        if odometer:
            extents = self.space.nest.definition.extents
            start = odometer.set(unravel(self.at[0], extents))
            step = unravel(self._gone(int32(1)).astype("int64"), extents)
            advance = odometer.add([self._tiles.let("digit", each) for each in step])

        def batches(first: Expr, end: Expr, is_guarded: bool) -> Statement:
            def one(batch: Expr) -> Statement:
                return sequence(self._batch(batch * unroll, is_guarded, registers, sinks), advance)

            if self._tiles.tiling.steps == unroll:
                return when(first < end, one(int32(0)))
            return rolled("batch", first, end, one)

        held = self._lanes.move(self.group(0), lambda *n: registers.move(registers.held, ZERO, *n))
        work = sequence(
            start,
            held if registers.held else None,
            *(sink.start_strip() for sink in sinks.values()),
            batches(int32(0), full, False),
            batches(full, every, True),
            *(sink.end_strip(self) for sink in sinks.values()),
        )
        return sequence(*self.let.statements, when(self.trips > 0, work))

    def _batch(
        self, first: Expr, is_guarded: bool, registers: Registers, sinks: Mapping[str, "Sink"]
    ) -> Statement:
        """All loads come before any store, since a result may be an operand too."""
        lanes, nest = self._lanes, self.space.nest

        def each_group(act: Callable[[Expr, Group], Statement]) -> Statement:
            def one(number: Expr) -> Statement:
                group = self.group(first + int32(number), is_guarded)
                return when(group.has_lane(0), act(number, group))

            return unrolled("group", self._tiles.tiling.unroll, one)

        def move(places: list[Memory]) -> Statement | None:
            def guarded(number: Expr, group: Group) -> Statement:
                return lanes.move(group, lambda *given: registers.move(places, number, *given))

            def whole(distance: int, is_wide: bool) -> Statement:
                return each_group(
                    lambda n, g: registers.move(places, n, g.whole(distance), is_wide)
                )

            if is_guarded or not places:
                return each_group(guarded) if places else None
            return when(lanes.is_wide, whole(1, True), whole(lanes.apart, False))

        def compute(number: Expr, group: Group) -> Statement:
            def element(own: Expr) -> Statement:
                def read(name: str, _: Expr) -> Expr:
                    return load(*registers.at(nest.definition.memory[name], number, own))

                def write(name: str, _: Expr, value: Expr) -> Statement:
                    if name in sinks:
                        return sinks[name].take(group, first + int32(number), own, value)
                    buffer, index = registers.at(nest.definition.memory[name], number, own)
                    return store(buffer, value, index)

                lane, _ = self.space.split(own, self.space.depth)
                return when(group.has_lane(lane), nest.element(read, write))

            return sequence(
                *(sink.start_group(group) for sink in sinks.values()),
                unrolled("element", group.size, element),
                *(sink.end_group(group) for sink in sinks.values()),
            )

        return sequence(move(registers.loaded), each_group(compute), move(registers.stored))

    def _gone(self, steps: Expr) -> Expr:
        """Return how far so many steps go along the axis that is walked."""
        factor, bits = self._tiles.stride
        return steps * (int32(factor) << bits)

    def _steps(self, left: Expr) -> Expr:
        """Return how many steps of the tile start within that distance."""
        factor, bits = self._tiles.stride
        steps = tirx.truncdiv(tirx.max(left, 0) + (self._gone(int32(1)) - 1), int32(factor)) >> bits
        return tirx.min(steps, int32(1) << self._tiles.step_bits)
