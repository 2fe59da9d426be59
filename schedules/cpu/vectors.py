"""The vector loop of a run, with its prefetches. What is left over is a plain loop for LLVM."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from akg_compare.schedules.cpu.tile import Tile
from akg_compare.schedules.cpu.tiling import LANES, PREFETCH, UNROLL
from akg_compare.schedules.definition import Memory
from akg_compare.schedules.nest import Coordinates, moved
from akg_compare.schedules.statements import (
    Buffer,
    Expr,
    Statement,
    address,
    int64,
    repeat,
    sequence,
)

CACHE_LINE = 64

_KEEP_IN_ALL_CACHES, _DATA = 3, 1


def whole_vectors(
    tile: Tile, at: Coordinates, vector: Callable[[Expr], Statement]
) -> tuple[Statement, Expr]:
    """Return the loop over a run's whole vectors, and how many elements it covers."""
    lanes, unroll, ahead = (int(tile.inside[-1].notes[note]) for note in (LANES, UNROLL, PREFETCH))
    stride, streams = lanes * unroll, tile.nest.definition.streams

    def hints(place: Memory, step: Expr) -> list[Statement]:
        # The hardware's own prefetcher stops at each page, and does little for stores.
        array, reach = tile.nest.arrays[place.slot], tile.capacity * place.itemsize
        if tile.middle and not tile.is_flattened and reach <= ahead:
            # What follows such a short run is in another tile. The rows below it come sooner.
            index = tile.index(place, moved(at, tile.middle[-1], int64(ahead // reach)), step)
        else:
            index = tile.index(place, at, step) + ahead // place.itemsize
        return [
            prefetch(array, index + line) for line in range(0, stride, CACHE_LINE // place.itemsize)
        ]

    def one_pass(turn: Expr) -> Statement:
        first = turn * stride
        early = (hint for place in streams if ahead for hint in hints(place, first))
        return sequence([*early, *(vector(first + start) for start in range(0, stride, lanes))])

    turns = tirx.truncdiv(int64(tile.length(at)), int64(stride))
    return repeat("turn", turns, one_pass), turns * stride


def prefetch(array: Buffer, index: Expr) -> Statement:
    """Return a hint to load an element's cache line. It is harmless past the end of the array."""
    line = address(array, index)
    return tirx.Evaluate(
        tirx.call_llvm_intrin("void", "llvm.prefetch", line, 0, _KEEP_IN_ALL_CACHES, _DATA)
    )


def vectorised(kernel: Any) -> Any:
    """Return the kernel with its loops over lanes turned into vector operations."""
    kernel = kernel.with_body(tvm_ffi.structural_map(kernel.body, (ir.Call, _with_vector_form)))
    return tirx.transform.VectorizeLoop()(tvm.IRModule({"kernel": kernel}))["kernel"]


def _with_vector_form(call: Any) -> Expr:
    """Swap a call that would be made lane by lane. Nothing simplifies the result any more."""
    if call.op.name == "tirx.isnan":
        return tirx.Not(tirx.EQ(call.args[0], call.args[0]))
    if call.op.name == "tirx.call_pure_extern" and call.args[0].value in ("fma", "fmaf"):
        return tirx.call_llvm_pure_intrin(call.ty.dtype, "llvm.fma", *list(call.args)[1:])
    return call
