"""Scatters of integers, by atomic operations."""

from tvm import tirx

from akg_compare.compiler.lowering.cuda.block import BARRIER, ThreadBlock, atomic
from akg_compare.compiler.lowering.cuda.flat import (
    Builder,
    FlatTile,
    each_tile,
    evaluated,
    lanes_of,
)
from akg_compare.te.inlined.definition import Scatter
from akg_compare.te.tir.buffers import Buffer, address, load, store
from akg_compare.te.tir.expressions import Expr, int32, int64
from akg_compare.te.tir.statements import Statement, sequence, when

# A block gathers the values of up to two to this power of targets in shared memory.
_SLOT_BITS = 11
_NATIVE = {tirx.Add: "Add", tirx.Max: "Max", tirx.Min: "Min"}
_NATIVE |= {tirx.BitwiseAnd: "And", tirx.BitwiseOr: "Or", tirx.BitwiseXor: "Xor"}


def scatter_atomically(block: ThreadBlock, scatter: Scatter) -> Statement:
    """Combine values in a block's own cache, so that few targets do not make all blocks queue.

    The first target to reach a slot keeps it. Any other goes straight to the result.
    """
    nest, out, lanes = block.nest, block.nest.arrays[-1], lanes_of(block.nest)
    (start,), slots, free = scatter.words("start"), 1 << _SLOT_BITS, tirx.const(0, "uint32")
    tags = nest.allocate("tags", "uint32", slots, "shared")
    cache = nest.allocate("cache", str(out.dtype), slots, "shared")
    word = nest.allocate("word", str(out.dtype))

    def take(name: str, _: Expr, value: Expr) -> Statement:
        if not nest.definition.memory[name].part:
            return store(word, value)
        code = Builder()
        slot, tag = value & int64(slots - 1), ((value >> int64(_SLOT_BITS)) + 1).astype("uint32")
        held = code.let("held", atomic("CAS", address(tags, slot), free, tag))
        ways = (_combine(block, scatter, *to, load(word)) for to in ((cache, slot), (out, value)))
        is_inside = value.astype("uint64") < scatter.length.astype("uint64")
        return when(is_inside, code.then(when(tirx.any(held == free, held == tag), *ways)))

    def update(_: Builder, tile: FlatTile) -> Statement:
        return evaluated(
            nest,
            lanes,
            lambda lane: int32(lane * block.threads) < tile.count - int32(block.thread),
            lambda code, lane: tile.where(code, block.thread + lane * block.threads),
            take,
        )

    def flush(slot: Expr) -> Statement:
        target = (load(tags, slot).astype("int64") - 1 << int64(_SLOT_BITS)) + slot
        combined = _combine(block, scatter, out, target, load(cache, slot))
        return when(load(tags, slot) != free, combined)

    return sequence(
        block.shared_out(slots, lambda n: sequence(store(tags, free, n), store(cache, start, n))),
        BARRIER,
        each_tile(block, block.threads * lanes, update),
        BARRIER,
        block.shared_out(slots, flush),
    )


def _combine(
    block: ThreadBlock, scatter: Scatter, array: Buffer, index: Expr, word: Expr
) -> Statement:
    dtype, merged = str(array.dtype), scatter.steps["merged0"]
    unsigned, at = f"uint{array.dtype.bits}", address(array, index)
    if name := _NATIVE.get(type(merged)):
        has_sign = name in ("Max", "Min")
        return tirx.Evaluate(atomic(name, at, word, dtype=dtype if has_sign else unsigned))
    expected, seen = (block.nest.allocate(name, unsigned) for name in ("expected", "seen"))
    (new,) = scatter.words("merged", total=[load(expected)], word=[word.astype(unsigned)])
    swap = store(seen, atomic("CAS", at, load(expected), new))
    again = tirx.While(load(seen) != load(expected), sequence(store(expected, load(seen)), swap))
    return sequence(store(expected, scatter.words("start")[0].astype(unsigned)), swap, again)
