"""CUDA's sinks for results whose data says where an element goes."""

import dataclasses

from akg_compare.schedules.definition import Scatter
from akg_compare.schedules.lowering.cuda import atomics
from akg_compare.schedules.lowering.cuda.block import BARRIER, Block
from akg_compare.schedules.lowering.cuda.groups import Group, Space
from akg_compare.schedules.lowering.cuda.sinks import Sink
from akg_compare.schedules.lowering.ranks import Mask, bit, lowest, ones
from akg_compare.tir.buffers import address, load, store
from akg_compare.tir.expressions import ZERO, Expr, ceil_div, int64, smaller
from akg_compare.tir.statements import Statement, repeat, sequence, when


class Rows:
    """Where a group's rows go: the rank of its first, and the bits from there on."""

    def __init__(self, block: Block, scatter: Scatter, space: Space) -> None:
        nest, self.mask, self.space = block.nest, Mask(block.nest, scatter), space
        self.rows = nest.allocate("rows", "int64", space.lanes)
        self.window, self.rank = nest.allocate("window", "uint64"), nest.allocate("rank", "int64")

    def find(self, group: Group) -> Statement:
        rows = group.visit(self.mask.row, lambda lane, row: store(self.rows, row, lane))
        bits = lowest(self.mask.word_at(load(self.rows)), int64(group.size))
        ranked = when(ones(load(self.window)) > 0, self.mask.rank(load(self.rows), self.rank))
        return sequence(rows, store(self.window, bits), ranked)


class Kept(Sink):
    """Stores each element whose row is kept."""

    def __init__(self, block: Block, name: str, rows: Rows, is_first: bool) -> None:
        super().__init__(block, name)
        self.rows, self.is_first = rows, is_first
        self.offsets = self.nest.allocate("offsets", "int64", rows.space.lanes)

    def start_group(self, group: Group) -> Statement:
        whole = dataclasses.replace(self.place, start=0, is_dense=False)
        offsets = group.visit(whole, lambda lane, index: store(self.offsets, index, lane))
        return sequence(self.rows.find(group) if self.is_first else None, offsets)

    def take(self, group: Group, step: Expr, element: Expr, value: Expr) -> Statement:
        rows, place = self.rows, self.place
        own, lane = (rows.space.register(each, element) for each in (rows.mask.row, place))
        later, window = load(rows.rows, own) - load(rows.rows), load(rows.window)
        row = load(rows.rank) + ones(lowest(window, later))
        index = row * rows.mask.row_size * place.width + load(self.offsets, lane) + place.part
        return when(bit(window, later) == 1, store(self.array, value, index))


class Ranks(Sink):
    """Stores each count. The last block to end scans them, a stretch to each of its threads."""

    def take(self, group: Group, step: Expr, element: Expr, value: Expr) -> Statement:
        counted = dataclasses.replace(self.place, strides=(1,))
        return store(self.array, value, group.index(counted) + 1)

    def end_kernel(self) -> Statement:
        block, counts = self.block, self.nest.definition.extents[-1]
        total = self.nest.allocate("sum", "int64")
        sums = self.nest.allocate("sums", "int64", block.threads, "shared")
        stretch = ceil_div(counts, block.threads)
        first, end = (smaller(stretch * n, counts) + 1 for n in (block.thread, block.thread + 1))

        def add(count: Expr) -> Statement:
            return store(total, load(total) + count)

        def add_count(index: Expr) -> Statement:
            return add(atomics.read(address(self.array, index), "int64"))

        def scan(index: Expr) -> Statement:
            return sequence(add_count(index), store(self.array, load(total), index))

        scanned = sequence(
            store(total, ZERO),
            repeat("count", end, add_count, first),
            store(sums, load(total), block.thread),
            BARRIER,
            store(total, ZERO),
            repeat("thread", block.thread, lambda n: add(load(sums, n))),
            repeat("count", end, scan, first),
            when(block.thread == block.threads - 1, store(self.array, load(total))),
        )
        return block.if_last(block.zeroed("done", "uint32"), ZERO, block.blocks, scanned)
