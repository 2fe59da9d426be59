"""A mask's bits and counts (its marks), and their readers: a selection and a running count.

A block takes a tile at a time, and each of its threads has one 32-bit word of that tile's bits.
"""

from tvm import tirx

from akg_compare.compiler.lowering.cuda.block import (
    ALL_LANES,
    BARRIER,
    WARP,
    ThreadBlock,
    shuffle,
    uncached,
)
from akg_compare.compiler.lowering.cuda.flat import (
    Builder,
    FlatTile,
    Origin,
    Where,
    each_tile,
    evaluated,
    lanes_of,
    tiles_of,
)
from akg_compare.ir.reductions import TILE
from akg_compare.te.inlined.definition import Scatter
from akg_compare.te.tir.buffers import Buffer, address, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, ceil_div, int32, int64, product, smaller
from akg_compare.te.tir.statements import Statement, repeat, sequence, unrolled, when

_WORD = 32
# The counts that a thread of the last block scans at once; and the lanes of a ragged tile.
_COUNTS, _RAGGED_LANES = 8, 8
_NO_BITS, _ONE_BIT = tirx.const(0, "uint32"), tirx.const(1, "uint32")


def marks(block: ThreadBlock, scatter: Scatter) -> Statement:
    """Store each tile's bits and its count. The last block to end scans the counts."""
    nest, lane = block.nest, _lane(block)
    out, tiles = nest.arrays[-1], tiles_of(nest, TILE)
    bits = _bits(block, out, tiles)
    words = nest.allocate("words", "uint32", block.threads, "shared")
    # A warp takes its words' elements one word at a time.
    own_words = block.thread & int64(-WARP)

    def vote(tile: FlatTile, lanes: int, is_whole: bool) -> Statement:
        is_set = nest.allocate("is_set", "bool", lanes)
        votes = nest.allocate("votes", "uint32", lanes)

        def batch(number: Expr) -> Statement:
            def offset(step: Expr) -> Expr:
                return own_words * _WORD + lane.astype("int64") + (number * lanes + step) * _WORD

            def post(step: Expr) -> Statement:
                return store(words, load(votes, step), own_words + number * lanes + step)

            def ballot(step: Expr) -> Statement:
                word = tirx.call_extern("uint32", "__ballot_sync", ALL_LANES, load(is_set, step))
                return store(votes, word, step)

            tests = evaluated(
                nest,
                lanes,
                lambda step: is_whole or int32(offset(step)) < tile.count,
                lambda code, step: tile.where(code, offset(step)),
                lambda _, step, x: store(is_set, scatter.step("bit", value=x) != 0, step),
            )
            posted = when(lane == 0, unrolled("lane", lanes, post))
            cleared = unrolled("lane", lanes, lambda n: store(is_set, tirx.const(False, "bool"), n))
            return sequence(cleared, tests, unrolled("lane", lanes, ballot), posted)

        return repeat("batch", _WORD // lanes, batch)

    def mark(code: Builder, tile: FlatTile) -> Statement:
        whole = vote(tile, lanes_of(nest), True)
        ragged = vote(tile, min(lanes_of(nest), _RAGGED_LANES), False)
        code.add(when(tile.count == TILE, whole, ragged), BARRIER)
        word = code.let("word", load(words, block.thread))
        code.add(store(bits, word, tile.number * block.threads + block.thread))
        _, count = _across_warps(block, code, _within_warp(block, code, _ones(word)))
        return when(block.thread == 0, store(out, count.astype("int64"), tile.number + 1))

    done = block.zeroed("done", "uint32")
    scanned = block.if_last(done, ZERO, block.blocks, _scan_counts(block, out, tiles))
    return sequence(each_tile(block, TILE, mark), scanned)


def _scan_counts(block: ThreadBlock, out: Buffer, tiles: Expr) -> Statement:
    """Replace each tile's count by the sum of those before it, and put the total first."""
    nest, lane = block.nest, _lane(block).astype("int64")
    total, in_warp = nest.allocate("total", "int64"), nest.allocate("in_warp", "int32")
    counts = nest.allocate("counts", "int32", _COUNTS)

    def stretch(first: Expr) -> Statement:
        def tile(step: Expr) -> Expr:
            return first + (block.thread - lane) * _COUNTS + lane + step * WARP

        def fetch(step: Expr) -> Statement:
            count = store(counts, int32(uncached(out, tile(step) + 1)), step)
            return when(tile(step) < tiles, count, store(counts, int32(0), step))

        def scan(step: Expr) -> Statement:
            code = Builder()
            in_step = _within_warp(block, code, load(counts, step))
            through = code.let("through", in_step + load(in_warp))
            before = store(counts, through - load(counts, step), step)
            return code.then(before, store(in_warp, shuffle("__shfl_sync", through, WARP - 1)))

        code = Builder()
        code.add(unrolled("step", _COUNTS, fetch), store(in_warp, int32(0)))
        code.add(unrolled("step", _COUNTS, scan), BARRIER)
        earlier, count = _across_warps(block, code, load(in_warp))

        def put(step: Expr) -> Statement:
            before = load(total) + (earlier + load(counts, step)).astype("int64")
            return when(tile(step) < tiles, store(out, before, tile(step) + 1))

        added = store(total, load(total) + count.astype("int64"))
        return code.then(unrolled("step", _COUNTS, put), added)

    stretches = block.strided("stretch", ZERO, tiles, block.threads * _COUNTS, stretch)
    return sequence(store(total, ZERO), stretches, when(block.thread == 0, store(out, load(total))))


def selection(block: ThreadBlock, scatter: Scatter) -> Statement:
    """List a tile's kept elements in shared memory, then compute and store those in order."""
    nest, row, lanes = block.nest, block.nest.definition.selected_row, lanes_of(block.nest)
    table, extents = nest.arrays[scatter.tables[0]], nest.definition.extents
    trailing = [size for axis, size in enumerate(extents) if row.has_stride(axis, 0)]
    rows = product(size for axis, size in enumerate(extents) if not row.has_stride(axis, 0))
    bits = _bits(block, table, ceil_div(rows, TILE))
    kept, word = nest.allocate("kept", "uint16", TILE, "shared"), nest.allocate("word", "uint32")
    slot = nest.allocate("slot", "int32")

    def select(code: Builder, tile: FlatTile) -> Statement:
        if trailing:
            start, before, count = _of_rows(block, code, tile, table, bits, product(trailing), word)
        else:
            code.add(store(word, load(bits, tile.number * block.threads + block.thread)))
            start = code.let("start", load(table, tile.number + 1))
            before, count = _ranks(block, code, _ones(load(word)))
        lowest = tirx.call_extern("int32", "__ffs", load(word)) + (int32(block.thread) * _WORD - 1)
        listed = store(kept, lowest.astype("uint16"), load(slot)), store(slot, load(slot) + 1)
        cleared = store(word, load(word) & (load(word) - _ONE_BIT))
        listing = tirx.While(load(word) != _NO_BITS, sequence(*listed, cleared))
        code.add(store(slot, before), listing)

        def batch(first: Expr) -> Statement:
            def where(code: Builder, step: Expr) -> Where:
                offset = code.let("offset", load(kept, first + step * block.threads))
                return tile.where(code, offset)

            def put(name: str, step: Expr, value: Expr) -> Statement:
                place = nest.definition.memory[name]
                index = (start + first + step * block.threads) * place.width + place.part
                return store(nest.arrays[place.slot], value, index)

            left = count - int32(first)
            return evaluated(nest, lanes, lambda n: int32(n * block.threads) < left, where, put)

        end = count.astype("int64")
        batches = block.strided("batch", block.thread, end, block.threads * lanes, batch)
        return sequence(BARRIER, batches)

    return each_tile(block, TILE, select)


def _of_rows(
    block: ThreadBlock,
    code: Builder,
    tile: FlatTile,
    table: Buffer,
    bits: Buffer,
    size: Expr,
    word: Buffer,
) -> tuple[Expr, Expr, Expr]:
    """Give each element its row's bit. Returns where the tile's result starts, and `_ranks`."""
    row, rest = (block.nest.allocate(name, "int64") for name in ("row", "rest"))
    done, own = block.nest.allocate("done", "int64"), block.thread * _WORD

    def is_kept(row: Expr) -> Expr:
        place = (row & int64(31)).astype("uint32")
        return (load(bits, row >> int64(5)) >> place) & _ONE_BIT != _NO_BITS

    origin = Origin(code, tile.first, [ZERO, size])
    code.add(*map(store, (row, rest), origin.at(code, own)))
    code.add(store(done, ZERO), store(word, _NO_BITS))
    run = Builder()
    length = run.let("run", smaller(size - load(rest), _WORD - load(done)))
    marked = store(word, load(word) | _low_bits(length) << load(done).astype("uint32"))
    run.add(when(is_kept(load(row)), marked), store(done, load(done) + length))
    end = smaller(tile.count.astype("int64") - own, _WORD)
    code.add(tirx.While(load(done) < end, run.then(store(row, load(row) + 1), store(rest, ZERO))))

    first, begun = origin.at(code, 0)
    marked_tile = code.let("marked_tile", tirx.truncdiv(first, int64(TILE)))
    below = smaller(tirx.max(first - marked_tile * TILE - own, ZERO), _WORD)
    earlier = _ones(load(bits, marked_tile * block.threads + block.thread) & _low_bits(below))
    # One sum serves two counts, neither of which is above `TILE`.
    before, count = _ranks(block, code, (earlier << 16) + _ones(load(word)))
    rank = load(table, marked_tile + 1) + (count >> 16).astype("int64")
    start = code.let("start", rank * size + tirx.Select(is_kept(first), begun, ZERO))
    return start, before & 0xFFFF, count & 0xFFFF


def running_count(block: ThreadBlock, scatter: Scatter) -> Statement:
    """Let a warp store the counts of its words' elements, one word at a time."""
    nest, lane = block.nest, _lane(block)
    table = nest.arrays[scatter.tables[0]]
    bits = _bits(block, table, tiles_of(nest, TILE))

    def count(code: Builder, tile: FlatTile) -> Statement:
        word = code.let("word", load(bits, tile.number * block.threads + block.thread))
        start = code.let("start", load(table, tile.number + 1))
        code.add(BARRIER)
        before, _ = _ranks(block, code, _ones(word))
        own = code.let("own", (block.thread - lane.astype("int64")) * _WORD + lane.astype("int64"))

        def put(step: Expr) -> Statement:
            code = Builder()
            votes, earlier = (
                code.let("of", shuffle("__shfl_sync", n, step)) for n in (word, before)
            )
            through = earlier + _ones(votes << (WARP - 1 - lane).astype("uint32"))
            result = scatter.step("result", count=start + through.astype("uint32").astype("int64"))
            stored = store(nest.arrays[-1], result, tile.first + own + step * _WORD)
            return code.then(when(int32(step * _WORD) < tile.count - int32(own), stored))

        return unrolled("step", _WORD, put)

    return each_tile(block, TILE, count)


def _bits(block: ThreadBlock, table: Buffer, tiles: Expr) -> Buffer:
    """Return the bits of some marks, as 32-bit words."""
    assert block.threads * _WORD == TILE
    return block.view("bits", "uint32", address(table, tiles + 1))


def _ranks(block: ThreadBlock, code: Builder, count: Expr) -> tuple[Expr, Expr]:
    """Return the sum of an int32 over the threads before this one, and over the block."""
    count = code.let("own", count)
    through = _within_warp(block, code, count)
    earlier, total = _across_warps(block, code, through)
    return code.let("before", earlier + through - count), total


def _within_warp(block: ThreadBlock, code: Builder, count: Expr) -> Expr:
    """Return the sum over the warp's lanes up to this one."""
    for distance in (1, 2, 4, 8, 16):
        other = code.let("other", shuffle("__shfl_up_sync", count, distance))
        count = code.let("sum", count + tirx.Select(_lane(block) >= distance, other, int32(0)))
    return count


def _across_warps(block: ThreadBlock, code: Builder, count: Expr) -> tuple[Expr, Expr]:
    """Sum the last lanes' counts over the earlier warps, and over all.

    The block must meet a barrier before it comes here again.
    """
    warps, warp = block.threads // WARP, block.thread >> int64(5)
    posted = block.nest.allocate("posted", "int32", warps, "shared")
    code.add(when(_lane(block) == WARP - 1, store(posted, count, warp)), BARRIER)
    counts = [code.let("posted", load(posted, n)) for n in range(warps)]
    earlier = (tirx.Select(int32(warp) > n, each, int32(0)) for n, each in enumerate(counts[:-1]))
    return code.let("earlier", sum(earlier, int32(0))), code.let("total", sum(counts, int32(0)))


def _lane(block: ThreadBlock) -> Expr:
    return int32(block.thread) & (WARP - 1)


def _ones(word: Expr) -> Expr:
    return int32(tirx.popcount(word))


def _low_bits(count: Expr) -> Expr:
    """Return a word with this many bits set, from 0 to 32."""
    return ((int64(1) << count) - 1).astype("uint32")
