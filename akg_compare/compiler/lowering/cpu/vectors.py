"""The vector loops of a run, with their prefetches and the stores that may bypass the caches."""

import math
from collections.abc import Callable

from tvm import tirx

from akg_compare.compiler.lowering.cpu.builtins import STREAMED_BYTES
from akg_compare.compiler.lowering.cpu.passes import STREAMED_STORE, STREAMING_TASK
from akg_compare.compiler.lowering.cpu.tile import Tile
from akg_compare.compiler.lowering.nest import Coordinates, moved
from akg_compare.schedules.cpu import LANES, PREFETCH, STREAM_FROM, UNROLL
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.tir.buffers import Buffer, address, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, ceil_div, int64, product, smaller
from akg_compare.te.tir.statements import Statement, repeat, sequence, when

CACHE_LINE = 64

# Given an element's place in the run, a number of lanes and perhaps a stream for its result,
# returns the vector that starts there.
Vector = Callable[..., Statement]

_KEEP_IN_ALL_CACHES, _DATA = 3, 1
_ROW_END_LANES = 16


class Stream:
    """The one result that a kernel stores. Each of its whole vectors goes through `vector`."""

    def __init__(self, tile: Tile, name: str) -> None:
        self.tile, self.name, self.place = tile, name, tile.nest.definition.memory[name]
        self.array = tile.nest.arrays[self.place.slot]
        self.vector = tile.nest.allocate("streamed", self.place.dtype, tile.lanes)
        self.is_on = tirx.Var("is_streamed", "bool")

    def around(self, task: Statement) -> Statement:
        """Return a task that streams if the result is large and aligned, and is no input."""
        nest, least = self.tile.nest, int(self.tile.inside[-1].annotations[STREAM_FROM])
        is_large = product(nest.definition.extents) >= least // self.place.itemsize
        inputs = (nest.arrays[each.slot] for each in nest.definition.inputs.values())
        is_apart = (_where(each, ZERO) != _where(self.array, ZERO) for each in inputs)
        # Runs that began with plain stores would read back the lines that others had streamed.
        rows = self.place.strides[: -2 if self.tile.is_flattened else -1]
        starts = [_where(self.array, ZERO), *(int64(n) * self.place.itemsize for n in rows)]
        is_aligned = (each & int64(STREAMED_BYTES - 1) == 0 for each in starts)
        decided = tirx.Bind(self.is_on, tirx.all(is_large, *is_apart, *is_aligned))
        return sequence(decided, tirx.AttrStmt(0, STREAMING_TASK, self.is_on, task))

    def flush(self, at: Coordinates, step: Expr) -> Statement:
        """Store `vector`, whose first element is `step` into the run from `at`."""
        index, lanes = self.tile.index(self.place, at, step), self.tile.lanes
        stored = store(self.array, load(self.vector, lanes=lanes), index, lanes)
        return tirx.AttrStmt(0, STREAMED_STORE, self.is_on, stored)


def stream_of(tile: Tile) -> Stream | None:
    """Return the stream that the schedule asks for, if vectors and runs are whole pieces."""
    if not int(tile.inside[-1].annotations.get(STREAM_FROM, 0)):
        return None
    (name,) = (name for name, sink in tile.nest.definition.sinks.items() if not sink)
    size = math.gcd(tile.lanes, tile.capacity) * tile.nest.definition.memory[name].itemsize
    return Stream(tile, name) if size >= STREAMED_BYTES else None


def _where(array: Expr, index: Expr) -> Expr:
    return tirx.reinterpret("int64", address(array, index))


def run(tile: Tile, at: Coordinates, vector: Vector, stream: Stream | None) -> Statement:
    """Return the loop over a run's whole vectors, and then the elements that those leave."""
    annotations = tile.inside[-1].annotations
    lanes, unroll, ahead = (int(annotations[name]) for name in (LANES, UNROLL, PREFETCH))
    stride, streams = lanes * unroll, tile.nest.definition.streams

    def hints(place: Memory, step: Expr) -> list[Statement]:
        # The hardware's own prefetcher stops at each page, and does little for stores.
        spacing = place.strides[-1]
        reach = tile.capacity * spacing * place.itemsize
        if tile.middle and not tile.is_flattened and 0 < reach <= ahead:
            # What follows such a short run is in another tile. The rows below it come sooner.
            index = tile.index(place, moved(at, tile.middle[-1], int64(ahead // reach)), step)
        else:
            distance = (ahead if spacing > 0 else -ahead) // place.itemsize
            index = tile.index(place, at, step) + distance
        lines = range(0, stride * abs(spacing), CACHE_LINE // place.itemsize)
        return [prefetch(tile.nest.arrays[place.slot], index + line) for line in lines]

    def one_pass(turn: Expr) -> Statement:
        first = turn * stride
        early = {place.slot: sequence(*hints(place, first)) for place in streams if ahead}
        if stream and ahead and (slot := stream.place.slot) in early:
            early[slot] = when(tirx.Not(stream.is_on), early[slot])
        whole = (vector(first + n, lanes, stream) for n in range(0, stride, lanes))
        return sequence(*early.values(), *whole)

    turns = tirx.truncdiv(int64(tile.length(at)), int64(stride))
    return sequence(repeat("turn", turns, one_pass), _row_end(tile, at, turns * stride, vector))


def _row_end(tile: Tile, at: Coordinates, covered: Expr, vector: Vector) -> Statement:
    """Return the rest of a run. Where every row has one, it is done in short vectors.

    The last of those ends with the row, and so does some elements a second time.
    """
    definition, lanes = tile.nest.definition, min(tile.lanes, _ROW_END_LANES)
    length, only_stores = tile.length(at), not any(definition.outputs)
    one_by_one = repeat("lane", length, vector, start=covered)
    if not tile.middle or tile.is_flattened or not only_stores or definition.may_be_in_place:
        return one_by_one

    def one(turn: Expr) -> Statement:
        return vector(smaller(covered + turn * lanes, length - lanes), lanes)

    return when(length >= lanes, repeat("turn", ceil_div(length - covered, lanes), one), one_by_one)


def in_lanes(lanes: int, body: Callable[[Expr], Statement]) -> Statement:
    """Return one statement for all the lanes of a vector."""
    if lanes == 1:
        return body(ZERO)
    lane = tirx.Var("lane", "int64")
    return tirx.For(lane, ZERO, int64(lanes), tirx.ForKind.VECTORIZED, body(lane))


def halving(lanes: int, merge: Callable[[Expr, Expr], Statement]) -> Statement:
    """Merge a vector's upper half into its lower, until the first lane has it all."""

    def step(half: int) -> Statement:
        return in_lanes(half, lambda lane: merge(lane, lane + half))

    return sequence(*(step(lanes >> level) for level in range(1, lanes.bit_length())))


def prefetch(array: Buffer, index: Expr) -> Statement:
    """Return a hint to load an element's cache line. It is harmless past the end of the array."""
    line = address(array, index)
    hint = tirx.call_llvm_intrin("void", "llvm.prefetch", line, 0, _KEEP_IN_ALL_CACHES, _DATA)
    return tirx.Evaluate(hint)
