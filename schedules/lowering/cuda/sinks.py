"""What a CUDA kernel does with each element of a result: store it, pack it or reduce it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from akg_compare.schedules.cuda import WARP, owns_results
from akg_compare.schedules.lowering import reducing
from akg_compare.schedules.lowering.cuda import atomics
from akg_compare.schedules.lowering.cuda.groups import FlatGroup, Group
from akg_compare.schedules.lowering.nest import Coordinates, Loop, Nest
from akg_compare.schedules.statements import (
    Buffer,
    Expr,
    Statement,
    int64,
    load,
    repeat,
    sequence,
    store,
    unrolled,
    when,
)


class Block(NamedTuple):
    """What every sink knows of the kernel: this thread's number, and the loops of a group."""

    nest: Nest
    thread: Expr
    threads: int
    group: Sequence[Loop]

    @property
    def lanes(self) -> int:
        return math.prod(loop.extent for loop in self.group)


class Sink:
    """The hooks, from the outside in: the kernel, a tile, a group, and one element."""

    def __init__(self, block: Block, name: str) -> None:
        self.block, self.nest, self.name = block, block.nest, name
        self.place = block.nest.definition.memory[name]
        self.array = block.nest.arrays[self.place.slot]

    def start_kernel(self) -> Statement | None:
        return None

    def start_tile(self) -> Statement | None:
        return None

    def start_group(self, group: Group) -> Statement | None:
        return None

    def take(self, group: Group, lane: Expr, value: Expr) -> Statement:
        raise NotImplementedError

    def end_group(self, group: Group) -> Statement | None:
        return None

    def end_tile(self, at: Coordinates) -> Statement | None:
        return None

    def end_kernel(self) -> Statement | None:
        return None

    def is_settled(self) -> Expr | None:
        """Return a test of whether no further element can change the result."""
        return None


def sinks_of(block: Block) -> dict[str, Sink]:
    """Return the sink of each buffer that the element writes."""
    definition = block.nest.definition
    sinks: dict[str, Sink] = {}
    registers: dict[int, Buffer] = {}
    for name, op in definition.sinks.items():
        place = definition.memory[name]
        if op == "store":
            if place.slot not in registers:
                registers[place.slot] = block.nest.allocate(
                    "result", place.dtype, block.lanes * place.width
                )
            sinks[name] = _Store(block, name, registers[place.slot])
        elif op in ("packbits", "argmax"):
            sinks[name] = (_Bits if op == "packbits" else _Argmax)(block, name)
        else:
            sinks[name] = (_AlongAxes if definition.kept_axes else _Total)(block, name)
    return sinks


class _Store(Sink):
    def __init__(self, block: Block, name: str, registers: Buffer) -> None:
        super().__init__(block, name)
        self.registers = registers

    def take(self, group: Group, lane: Expr, value: Expr) -> Statement:
        return store(self.registers, value, lane * self.place.width + self.place.offset)

    def end_group(self, group: Group) -> Statement | None:
        # The real part stores both parts of a complex number.
        return None if self.place.offset else group.flush(self.name, self.registers)


class _Bits(Sink):
    def __init__(self, block: Block, name: str) -> None:
        super().__init__(block, name)
        self.bits = self.nest.allocate("bits", "uint32")

    def start_group(self, group: Group) -> Statement:
        return store(self.bits, tirx.const(0, "uint32"))

    def take(self, group: Group, lane: Expr, value: Expr) -> Statement:
        bit = value.astype("uint32") << lane.astype("uint32")
        return when(lane < group.count, store(self.bits, load(self.bits) | bit))

    def end_group(self, group: Group) -> Statement:
        assert isinstance(group, FlatGroup)
        first = group.first >> int64(3)

        def one(byte: Expr) -> Statement:
            value = (load(self.bits) >> (byte * 8).astype("uint32")).astype("uint8")
            return when(byte * 8 < group.count, store(self.array, value, first + byte))

        return repeat("byte", group.size // 8, one, unroll=True)


class _Reduction(Sink):
    """Keeps `held` values in registers. `fold` merges another thread's into them."""

    def __init__(self, block: Block, name: str, dtypes: Sequence[str], size: int = 1) -> None:
        super().__init__(block, name)
        self.op = self.nest.definition.sinks[name]
        self.held = [self.nest.allocate("held", dtype, size) for dtype in dtypes]

    def fold(self, values: Sequence[Expr], slot: Expr = 0) -> Statement:
        (held,), (value,) = self.held, values
        return store(held, reducing.combine(self.op, load(held, slot), value), slot)

    def clear(self, size: int = 1) -> Statement:
        def one(slot: Expr) -> Statement:
            return sequence(
                store(h, reducing.identity(self.op, str(h.dtype)), slot) for h in self.held
            )

        return unrolled("slot", size, one)

    def across_warp(self) -> Statement:
        """Leave every thread of a warp with the warp's value."""
        others = [self.nest.allocate("other", str(held.dtype)) for held in self.held]
        statements = []
        for distance in (16, 8, 4, 2, 1):
            for held, other in zip(self.held, others, strict=True):
                everyone = tirx.const(2**WARP - 1, "uint32")
                shuffled = tirx.call_extern(
                    str(held.dtype), "__shfl_xor_sync", everyone, load(held), distance
                )
                statements.append(store(other, shuffled))
            statements.append(self.fold([load(other) for other in others]))
        return sequence(statements)

    def across_block(self, publish: Callable[[], Statement]) -> Statement:
        """Give the block's value to its first thread, which publishes it."""
        thread, warps = self.block.thread, self.block.threads // WARP
        posted = [self.nest.allocate("posted", str(h.dtype), warps, "shared") for h in self.held]
        warp = tirx.truncdiv(thread, int64(WARP))
        post = sequence(store(p, load(h), warp) for p, h in zip(posted, self.held, strict=True))
        gather = repeat("warp", warps, lambda n: self.fold([load(p, n) for p in posted]), start=1)
        return sequence(
            [
                self.across_warp(),
                when(thread == warp * WARP, post),
                tirx.Evaluate(tirx.call_extern("int32", "__syncthreads")),
                when(thread == 0, sequence([gather, publish()])),
            ]
        )


class _Total(_Reduction):
    """Reduces everything to one number."""

    def __init__(self, block: Block, name: str) -> None:
        self.is_flag = block.nest.definition.sinks[name] in ("any", "all")
        super().__init__(block, name, ["uint32" if self.is_flag else "uint64"])

    def start_kernel(self) -> Statement:
        return self.clear()

    def take(self, group: Group, lane: Expr, value: Expr) -> Statement:
        return when(lane < group.count, self.fold([value]))

    def end_tile(self, at: Coordinates) -> Statement | None:
        # A flag is reported at once, so that every other thread can stop.
        return self._publish() if self.is_flag else None

    def end_kernel(self) -> Statement | None:
        return None if self.is_flag else self.across_block(self._publish)

    def is_settled(self) -> Expr | None:
        if not self.is_flag:
            return None
        return atomics.read(self.array, int64(0)) != reducing.identity(self.op, "uint8")

    def _publish(self) -> Statement:
        return reducing.share(atomics, self.op, self.array, int64(0), load(self.held[0]))


class _AlongAxes(_Reduction):
    """Reduces some axes and keeps the others. A thread holds one value for each kept lane."""

    def __init__(self, block: Block, name: str) -> None:
        kept = block.nest.definition.kept_axes
        self.kept_loops = [loop for loop in block.group if loop.axis in kept]
        self.size = math.prod(loop.extent for loop in self.kept_loops)
        super().__init__(block, name, ["uint32"], self.size)

    def start_tile(self) -> Statement:
        return self.clear(self.size)

    def take(self, group: Group, lane: Expr, value: Expr) -> Statement:
        slot = tirx.truncdiv(lane, int64(group.size // self.size))
        return when(lane < group.count, self.fold([value], slot))

    def end_tile(self, at: Coordinates) -> Statement:
        definition, (held,) = self.nest.definition, self.held
        results = Group(self.nest, self.kept_loops, at)

        def share(slot: Expr, index: Expr) -> Statement:
            shared = reducing.share(atomics, self.op, self.array, index, load(held, slot))
            return when(slot < results.count, shared)

        if owns_results(definition):
            written = results.enter(self._store(results))
        else:
            written = results.enter(results.visit(self.place, share))
        if definition.keeps_column or definition.short_axis:
            return written
        is_first = tirx.truncmod(self.block.thread, int64(WARP)) == 0
        return sequence([self.across_warp(), when(is_first, written)])

    def _store(self, results: Group) -> Statement:
        (held,), dtype = self.held, self.place.dtype
        registers = self.nest.allocate("result", dtype, self.size)
        converted = unrolled(
            "slot", self.size, lambda slot: store(registers, load(held, slot).astype(dtype), slot)
        )
        return sequence([converted, results.flush(self.name, registers)])


class _Argmax(_Reduction):
    """Holds the largest key and its lowest flat index."""

    def __init__(self, block: Block, name: str) -> None:
        super().__init__(block, name, ["uint64", "int64"])
        self.indices = self.nest.allocate("indices", "int64", block.lanes)
        self.record = reducing.Record(atomics, self.nest, self.array)

    def fold(self, values: Sequence[Expr], slot: Expr = 0) -> Statement:
        (key, index), (best, best_index) = values, map(load, self.held)
        is_better = tirx.any(key > best, tirx.all(key == best, index < best_index))
        return when(is_better, sequence(map(store, self.held, values)))

    def start_kernel(self) -> Statement:
        return self.clear()

    def start_group(self, group: Group) -> Statement:
        return group.visit(self.place, lambda lane, index: store(self.indices, index, lane))

    def take(self, group: Group, lane: Expr, value: Expr) -> Statement:
        return when(
            lane < group.count, self.fold([value.astype("uint64"), load(self.indices, lane)])
        )

    def end_kernel(self) -> Statement:
        key, index = map(load, self.held)
        return self.across_block(
            lambda: self.record.if_beaten(key, index, self.record.offer(key, index))
        )
