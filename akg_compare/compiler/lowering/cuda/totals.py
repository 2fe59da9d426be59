"""A reduction's totals in one thread's registers."""

from collections.abc import Callable, Sequence

from tvm import tirx

from akg_compare.compiler.lowering.accumulators import INFINITY, RunningTotals
from akg_compare.compiler.lowering.cuda.block import WARP, shuffle
from akg_compare.compiler.lowering.cuda.groups import Group, Visit
from akg_compare.compiler.lowering.cuda.sinks import GroupSink, Locate
from akg_compare.compiler.lowering.cuda.tiles import Tiles
from akg_compare.te.elements import reinterpret
from akg_compare.te.inlined.reducers import Reducer
from akg_compare.te.tir.buffers import load, store
from akg_compare.te.tir.expressions import ZERO, Expr, both, int32, int64
from akg_compare.te.tir.statements import Statement, repeat, sequence, unrolled, when


class ThreadTotal(GroupSink):
    """The reducer's words, for each of the `size` results that a group adds to."""

    def __init__(self, tiles: Tiles, name: str, reducer: Reducer) -> None:
        super().__init__(tiles.block, name)
        self.reducer, self.space = reducer, tiles.space
        self.size = 1 if reducer.finds_place else self.space.size(self.place)
        self.totals = RunningTotals(self.nest, "total", reducer.starts, self.size)
        # Where it has an index: that of each element.
        self.position = reducer.position or self.place

    def clear(self) -> Statement:
        return unrolled("slot", self.size, self.totals.clear)

    def merge(self, slot: Expr, words: Sequence[Expr]) -> Statement:
        return self.totals.add(self.reducer, words, slot)

    def slot(self, element: Expr) -> Expr:
        return self.space.register(self.place, element) if self.size > 1 else ZERO

    def take(self, group: Group, step: Expr, element: Expr, value: Expr) -> Statement:
        return self.merge(self.slot(element), [value, *self.reducer.rest])

    def result(self, slot: Expr) -> Expr:
        words = self.totals.get(slot)
        found = words[0] if self.reducer.finish is None else self.reducer.finished(words)
        return found.astype(self.place.dtype)


class _Narrow(ThreadTotal):
    """Adds up a strip in 32 bits."""

    def __init__(self, tiles: Tiles, name: str, reducer: Reducer) -> None:
        super().__init__(tiles, name, reducer)
        self.way = reducer.partial(_in_a_strip(tiles), 4)
        if reducer.value_dtype == "bool" and reducer.bare is tirx.Add:
            # A strip's count is exact in a float32, and takes an instruction less for each element.
            self.way = self.way._replace(start=tirx.const(0, "float32"))
        self.partial = self.nest.allocate("partial", self.way.dtype, self.size)

    def start_strip(self) -> Statement:
        return unrolled("slot", self.size, lambda n: store(self.partial, self.way.start, n))

    def take(self, group: Group, step: Expr, element: Expr, value: Expr) -> Statement:
        slot = self.slot(element)
        if self.way.dtype == "float32":
            value = tirx.Select(value, *(tirx.const(n, "float32") for n in (1, 0)))
        return store(self.partial, self.way.add(load(self.partial, slot), value), slot)

    def end_strip(self, locate: Locate) -> Statement:
        def one(slot: Expr) -> Statement:
            own = load(self.partial, slot)
            own = own.astype("uint32") if self.way.dtype == "float32" else own
            return self.merge(slot, [self.way.total(own)])

        return unrolled("slot", self.size, one)


class _Indexed(ThreadTotal):
    """Takes each key with its index, in any order."""

    def __init__(self, tiles: Tiles, name: str, reducer: Reducer) -> None:
        super().__init__(tiles, name, reducer)
        self.indices = self.nest.allocate("indices", "int64", self.space.size(self.position))

    def start_group(self, group: Group) -> Statement:
        return group.visit(self.position, lambda n, index: store(self.indices, index, n))

    def take(self, group: Group, step: Expr, element: Expr, value: Expr) -> Statement:
        index = load(self.indices, self.space.register(self.position, element))
        return self.merge(self.slot(element), [value, index])


class _Ascending(ThreadTotal):
    """For indices that only grow in a strip: a 32-bit count of its elements stands in for them."""

    def __init__(self, tiles: Tiles, name: str, reducer: Reducer) -> None:
        super().__init__(tiles, name, reducer)
        is_narrow = reducer.value_dtype == "uint32" and reducer.finds_place
        # If no key beats the start, then the first is as good as any.
        start = reducer.identity.astype("uint32") if is_narrow else reducer.identity
        self.best = RunningTotals(self.nest, "best", [start, int32(0)], self.size)
        self.keys, self.counts = self.best.words

    def start_strip(self) -> Statement:
        return unrolled("slot", self.size, self.best.clear)

    def take(self, group: Group, step: Expr, element: Expr, value: Expr) -> Statement:
        slot = self.slot(element)
        best, start = load(self.keys, slot), self.reducer.identity
        key = self.reducer.merge(best, value).astype(self.keys.dtype)
        # Whether the later of two equal keys wins is a constant to the compiler.
        later_wins = self.reducer.combine([start, ZERO], [start, int64(1)])[1] == 1
        wins = tirx.any(key != best, both(later_wins, value.astype(key.ty.dtype) == best))
        count = step * group.size + int32(element - self._first(slot))
        noted = when(wins, store(self.counts, count, slot))
        return sequence(noted, store(self.keys, key, slot))

    def end_strip(self, locate: Locate) -> Statement:
        def one(slot: Expr) -> Statement:
            count = load(self.counts, slot).astype("int64") + self._first(slot)
            step, element = self.space.split(count, self.space.lanes * self.space.depth)
            index = locate(self.position, step, element)
            return self.merge(slot, [load(self.keys, slot), index])

        return unrolled("slot", self.size, one)

    def _first(self, slot: Expr) -> Expr:
        """Return the first element of a group that adds to a slot."""
        if self.size == 1:
            return ZERO
        _, depth = self.space.shape(self.place)
        return slot * (self.space.depth // depth)


class Ceiling(ThreadTotal):
    """Gathers a group's upper bound on the keys of the next sink. Its own total is left at 0."""

    def __init__(self, tiles: Tiles, name: str, reducer: Reducer) -> None:
        super().__init__(tiles, name, reducer)
        self.latest = self.nest.allocate("ceiling", "uint32")

    def take(self, group: Group, step: Expr, element: Expr, value: Expr) -> Statement:
        return store(self.latest, tirx.max(value, load(self.latest)))

    def start_group(self, group: Group) -> Statement:
        return store(self.latest, tirx.const(0, "uint32"))


class PrunedTotal(ThreadTotal):
    """Skips the groups whose upper bound is below the current maximum, which is `record`."""

    def __init__(self, tiles: Tiles, name: str, reducer: Reducer, ceiling: Ceiling) -> None:
        super().__init__(tiles, name, reducer)
        self.ceiling, self.record = ceiling, self.nest.allocate("record", "uint32")

    def clear(self) -> Statement:
        return sequence(super().clear(), store(self.record, tirx.const(0, "uint32")))

    def take(self, group: Group, step: Expr, element: Expr, value: Expr) -> Statement:
        return sequence()

    def revisit(self, group: Group, elements: Callable[[Visit], Statement]) -> Statement:
        def take(element: Expr, value: Expr) -> Statement:
            index = group.index(self.place, *self.space.split(element, self.space.depth))
            return self.merge(ZERO, [value, index])

        may_win = load(self.ceiling.latest) > load(self.record)
        return when(may_win, sequence(elements(take), self._raise_record()))

    def _raise_record(self) -> Statement:
        best = reinterpret("float64", self.totals.get()[0])
        near = best.astype("float32")
        # The float32 at or below the best key. In one row, an equal key that comes later loses.
        is_above = near.astype("float64") > best
        if self.space.rank > 1 or not self.place.is_dense:
            is_above = near > 0
        bits = reinterpret("uint32", near) - is_above.astype("uint32")
        # Ceilings of infinity, and above, are no higher than a key that is.
        bits = tirx.Select(bits == INFINITY, tirx.const(2**32 - 1, "uint32"), bits)
        return store(self.record, tirx.max(bits, load(self.record)))

    def share(self) -> Statement:
        """Give each thread its warp's record, between tiles."""

        def exchange(level: Expr) -> Statement:
            other = shuffle("__shfl_xor_sync", load(self.record), int64(1) << level)
            return store(self.record, tirx.max(other, load(self.record)))

        return repeat("level", WARP.bit_length() - 1, exchange, unroll=True)


def totals_of(tiles: Tiles) -> dict[str, ThreadTotal]:
    """Return the sink of each reducer but those that pack bits."""
    found: dict[str, ThreadTotal] = {}
    last = None
    for name, reducer in tiles.block.nest.definition.reducers.items():
        if isinstance(last, Ceiling) and not tiles.space.is_flat:
            found[name] = last = PrunedTotal(tiles, name, reducer, last)
        elif not reducer.bits:
            found[name] = last = _kind(tiles, name, reducer)(tiles, name, reducer)
    return found


def _kind(tiles: Tiles, name: str, reducer: Reducer) -> type[ThreadTotal]:
    space, place = tiles.space, tiles.block.nest.definition.memory[name]
    if reducer.is_ceiling:
        return Ceiling
    if not (reducer.position or reducer.finds_place):
        is_narrow = reducer.finish is None
        is_narrow &= reducer.partial(_in_a_strip(tiles), 4).dtype != reducer.dtypes[0]
        return _Narrow if is_narrow else ThreadTotal
    # Positions are in C order, so each grows along an axis.
    position = reducer.position or place
    axes = {tiles.tiling.walked, *range(space.rank - 1, len(position.strides))}
    moving = [axis for axis in axes if not position.has_stride(axis, 0)]
    is_ascending = position.is_dense or (len(moving) < 2 and not space.is_flat)
    return _Ascending if is_ascending else _Indexed


def _in_a_strip(tiles: Tiles) -> int:
    return tiles.tiling.steps * tiles.space.lanes * tiles.space.depth
