"""The vector loops of a run, with their prefetches."""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from akg_compare.compiler.lowering.cpu.streaming import Stream
from akg_compare.compiler.lowering.cpu.tile import Tile
from akg_compare.compiler.lowering.nest import Coordinates, moved
from akg_compare.schedules.cpu import LANES, PREFETCH, UNROLL
from akg_compare.te.broadcasting import size_of
from akg_compare.te.inlined.memory import VECTOR_STRIDES, Memory
from akg_compare.te.tir.buffers import Buffer, address, load
from akg_compare.te.tir.expressions import ZERO, Expr, ceil_div, int64, smaller
from akg_compare.te.tir.statements import Statement, repeat, sequence, when

CACHE_LINE = 64

# Given an element's place in the run, a number of lanes and perhaps a stream for its result,
# returns the vector that starts there.
Vector = Callable[..., Statement]

_KEEP_IN_ALL_CACHES, _DATA = 3, 1
_ROW_END_LANES = 16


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


def vectorised(kernel: Any) -> Any:
    """Return the kernel with its loops over lanes turned into vector operations."""
    kernel = kernel.with_body(tvm_ffi.structural_map(kernel.body, (ir.Call, _with_vector_form)))
    kernel = tirx.transform.VectorizeLoop()(tvm.IRModule({"kernel": kernel}))["kernel"]
    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (ir.TensorLoad, _shuffled)))


def _shuffled(gather: Any) -> Expr:
    """Swap a load of reversed or interleaved elements for contiguous loads that read no further."""
    (ramp,) = gather.indices
    stride = size_of(ramp.stride) if isinstance(ramp, tirx.Ramp) else None
    if not isinstance(stride, int) or stride not in VECTOR_STRIDES[1:]:
        return gather
    lanes, array = int(ramp.lanes), gather.source
    if stride == -1:
        return tirx.Shuffle([load(array, ramp.base - (lanes - 1), lanes)], list(range(lanes))[::-1])
    reach = (lanes - 1) * stride + 1
    starts = [min(start, reach - lanes) for start in range(0, reach, lanes)]
    places = {
        start + lane: n * lanes + lane for n, start in enumerate(starts) for lane in range(lanes)
    }
    pieces = [load(array, ramp.base + start, lanes) for start in starts]
    return tirx.Shuffle(pieces, [places[lane * stride] for lane in range(lanes)])


def _with_vector_form(call: Any) -> Expr:
    """Swap a call that would be made lane by lane. Nothing simplifies the result any more."""
    if call.op.name == "tirx.isnan":
        return tirx.Not(tirx.EQ(call.args[0], call.args[0]))
    if call.op.name == "tirx.call_pure_extern" and call.args[0].value in ("fma", "fmaf"):
        return tirx.call_llvm_pure_intrin(call.ty.dtype, "llvm.fma", *list(call.args)[1:])
    return call
