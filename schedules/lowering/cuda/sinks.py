"""What a CUDA kernel does with each element of a result: store it, pack it or reduce it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from akg_compare.plan.steps import MAX_ELEMENTS
from akg_compare.schedules.cuda import WARP, owns_results
from akg_compare.schedules.lowering.cuda import atomics
from akg_compare.schedules.lowering.cuda.groups import FlatGroup, Group
from akg_compare.schedules.lowering.nest import Coordinates, Loop, Nest
from akg_compare.schedules.lowering.reducing import Shared
from akg_compare.schedules.reducers import Reducer
from akg_compare.tir.buffers import Buffer, address, load, store
from akg_compare.tir.expressions import Expr, ceil_div, int64
from akg_compare.tir.statements import Statement, repeat, sequence, unrolled, when

_MOST_IN_A_TILE = 2**31
BARRIER = tirx.Evaluate(tirx.call_extern("int32", "__syncthreads"))


class Block(NamedTuple):
    """What every sink knows of the kernel: this thread's number, and the loops of a group."""

    nest: Nest
    thread: Expr
    threads: int
    group: Sequence[Loop]
    blocks: Expr

    def shared_out(self, count: Expr, act: Callable[[Expr], Statement]) -> Statement:
        """Act on each of so many things, with the block's threads taking turns."""
        turns = ceil_div(count - self.thread, self.threads)
        return repeat("turn", turns, lambda turn: act(turn * self.threads + self.thread))

    def if_last(self, counter: Buffer, index: Expr, then: Statement) -> Statement:
        """Count this block as done. The last to be counted sees all that the others wrote."""
        before = self.nest.allocate("before", "int64", 1, "shared")
        count = atomics.apply("add", address(counter, index), int64(1)).astype("int64")
        counted = sequence(atomics.fence(), BARRIER, when(self.thread == 0, store(before, count)))
        return sequence(counted, BARRIER, when(load(before) == self.blocks - 1, then))

    @property
    def lanes(self) -> int:
        return math.prod(loop.extent for loop in self.group)


class Sink:
    """The hooks, from the outside in: the kernel, a tile, a group, and one element."""

    def __init__(self, block: Block, name: str) -> None:
        self.block, self.nest, self.name = block, block.nest, name
        self.place = block.nest.definition.memory[name]
        self.array = block.nest.arrays[self.place.slot]

    def take(self, group: Group, lane: Expr, value: Expr) -> Statement:
        raise NotImplementedError

    def start_kernel(self) -> Statement | None: ...
    def start_tile(self) -> Statement | None: ...
    def start_group(self, group: Group) -> Statement | None: ...
    def end_group(self, group: Group) -> Statement | None: ...
    def end_tile(self, at: Coordinates) -> Statement | None: ...
    def end_kernel(self) -> Statement | None: ...

    def is_settled(self, first: Expr | None) -> Expr | None:
        """Return a test of whether no element from the flat index `first` on can change it."""
        return None


def reducing(block: Block, name: str, reducer: Reducer) -> Sink:
    """Return the sink of a reducer whose result blocks share."""
    if reducer.gives_totals:
        return (_AlongAxes if block.nest.definition.kept_axes else _Total)(block, name, reducer)
    return (_Bits if reducer.bits else _Place)(block, name, reducer)


class Store(Sink):
    def __init__(self, block: Block, name: str, registers: Buffer) -> None:
        super().__init__(block, name)
        self.registers = registers

    def take(self, group: Group, lane: Expr, value: Expr) -> Statement:
        return store(self.registers, value, lane * self.place.width + self.place.part)

    def end_group(self, group: Group) -> Statement | None:
        # The real part stores both parts of a complex number.
        return None if self.place.part else group.move(self.name, self.registers, is_store=True)


class _Bits(Sink):
    def __init__(self, block: Block, name: str, reducer: Reducer) -> None:
        super().__init__(block, name)
        self.bits = self.nest.allocate("bits", "uint32")
        # A table, in a number: each element's bit is one hexadecimal digit.
        self.order = int64(sum(bit << 4 * element for element, bit in enumerate(reducer.bits)))

    def start_group(self, group: Group) -> Statement:
        return store(self.bits, tirx.const(0, "uint32"))

    def take(self, group: Group, lane: Expr, value: Expr) -> Statement:
        place = (lane & int64(-8)) + ((self.order >> (lane & int64(7)) * 4) & int64(7))
        bit = value.astype("uint32") << place.astype("uint32")
        return when(lane < group.count, store(self.bits, load(self.bits) | bit))

    def end_group(self, group: Group) -> Statement:
        assert isinstance(group, FlatGroup)
        first = group.first >> int64(3)

        def one(byte: Expr) -> Statement:
            value = (load(self.bits) >> (byte * 8).astype("uint32")).astype("uint8")
            return when(byte * 8 < group.count, store(self.array, value, first + byte))

        return repeat("byte", group.size // 8, one, unroll=True)


class _Reduction(Sink):
    """Gathers values in each of `size` registers. `fold` merges another thread's."""

    def __init__(self, block: Block, name: str, reducer: Reducer, size: int = 1) -> None:
        super().__init__(block, name)
        most = _MOST_IN_A_TILE if self.nest.definition.kept_axes else MAX_ELEMENTS
        self.reducer, self.way, self.size = reducer, reducer.partial(most, 4), size
        self.shared = Shared(atomics, self.nest, reducer, self.array)
        identity = reducer.combiner.identity_element
        self.starts = list(identity) if reducer.finds_place else [self.way.start]
        self.held = [self.nest.allocate("held", str(each.ty.dtype), size) for each in self.starts]

    def take(self, group: Group, lane: Expr, value: Expr) -> Statement:
        (held,), slot = self.held, tirx.truncdiv(lane, int64(group.size // self.size))
        slot = slot if self.size > 1 else 0
        return when(lane < group.count, store(held, self.way.add(load(held, slot), value), slot))

    def fold(self, values: Sequence[Expr]) -> Statement:
        return store(self.held[0], self.way.merge(load(self.held[0]), *values))

    def clear(self) -> Statement:
        pairs = list(zip(self.held, self.starts, strict=True))
        return unrolled("slot", self.size, lambda n: sequence(*(store(*p, n) for p in pairs)))

    def result(self, slot: Expr = 0) -> Expr:
        return self.way.total(load(self.held[0], slot)).astype(self.place.dtype)

    def across_warp(self) -> Statement:
        """Leave every thread of a warp with the warp's value."""
        others = [self.nest.allocate("other", str(held.dtype)) for held in self.held]
        everyone, statements = tirx.const(2**WARP - 1, "uint32"), []
        for distance in (16, 8, 4, 2, 1):
            for held, other in zip(self.held, others, strict=True):
                shuffle = "__shfl_xor_sync", everyone, load(held), distance
                statements.append(store(other, tirx.call_extern(str(held.dtype), *shuffle)))
            statements.append(self.fold([load(other) for other in others]))
        return sequence(*statements)

    def across_block(self, publish: Callable[[], Statement]) -> Statement:
        """Give the block's value to its first thread, which publishes it."""
        thread, warps = self.block.thread, self.block.threads // WARP
        posted = [self.nest.allocate("posted", str(h.dtype), warps, "shared") for h in self.held]
        warp = tirx.truncdiv(thread, int64(WARP))
        post = sequence(*(store(p, load(h), warp) for p, h in zip(posted, self.held, strict=True)))
        gather = repeat("warp", warps, lambda n: self.fold([load(p, n) for p in posted]), start=1)
        posting = sequence(self.across_warp(), when(thread == warp * WARP, post))
        return sequence(posting, BARRIER, when(thread == 0, sequence(gather, publish())))


class _Total(_Reduction):
    """Reduces everything to one number."""

    def start_kernel(self) -> Statement:
        return self.clear()

    def end_tile(self, at: Coordinates) -> Statement | None:
        # At once, so that every other thread can stop.
        return self._publish() if self.reducer.stops_early else None

    def end_kernel(self) -> Statement | None:
        return None if self.reducer.stops_early else self.across_block(self._publish)

    def is_settled(self, first: Expr | None) -> Expr | None:
        is_in_order = self.reducer.bound and self.reducer.bound.is_dense
        return self.shared.is_decided(int64(0), first if is_in_order else None)

    def _publish(self) -> Statement:
        return self.shared.fold(int64(0), self.result())


class _AlongAxes(_Reduction):
    """Reduces some axes and keeps the others. A thread holds one value for each kept lane."""

    def __init__(self, block: Block, name: str, reducer: Reducer) -> None:
        kept = block.nest.definition.kept_axes
        self.kept_loops = [loop for loop in block.group if loop.axis in kept]
        size = math.prod(loop.extent for loop in self.kept_loops)
        super().__init__(block, name, reducer, size)

    def start_tile(self) -> Statement:
        return self.clear()

    def end_tile(self, at: Coordinates) -> Statement:
        definition, results = self.nest.definition, Group(self.nest, self.kept_loops, at)

        def share(slot: Expr, index: Expr) -> Statement:
            return when(slot < results.count, self.shared.fold(index, self.result(slot)))

        if owns_results(definition):
            written = results.enter(self._store(results))
        else:
            written = results.enter(results.visit(self.place, share))
        if definition.keeps_column or definition.short_axis:
            return written
        is_first = tirx.truncmod(self.block.thread, int64(WARP)) == 0
        return sequence(self.across_warp(), when(is_first, written))

    def _store(self, results: Group) -> Statement:
        registers = self.nest.allocate("result", self.place.dtype, self.size)
        converted = unrolled("slot", self.size, lambda n: store(registers, self.result(n), n))
        return sequence(converted, results.move(self.name, registers, is_store=True))


class _Place(_Total):
    """Holds the total and its flat index."""

    def __init__(self, block: Block, name: str, reducer: Reducer) -> None:
        super().__init__(block, name, reducer)
        self.indices = self.nest.allocate("indices", "int64", block.lanes)

    def fold(self, values: Sequence[Expr]) -> Statement:
        merged = self.reducer.combine([load(each) for each in self.held], values)
        # The index goes first, as it depends on the total so far.
        return sequence(*map(store, self.held[::-1], merged[::-1]))

    def start_group(self, group: Group) -> Statement:
        return group.visit(self.place, lambda lane, index: store(self.indices, index, lane))

    def take(self, group: Group, lane: Expr, value: Expr) -> Statement:
        return when(lane < group.count, self.fold([value, load(self.indices, lane)]))

    def _publish(self) -> Statement:
        pair = [load(each) for each in self.held]
        return self.shared.if_beaten(pair, self.shared.offer(pair))
