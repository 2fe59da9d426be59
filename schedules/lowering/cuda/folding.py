"""CUDA's sink for a total of words, such as a float sum or a highest element with its index."""

import math

from tvm import tirx

from akg_compare.schedules.lowering.cuda.groups import Group
from akg_compare.schedules.lowering.cuda.sinks import BARRIER, Block, Sink
from akg_compare.schedules.lowering.nest import Coordinates, Loop
from akg_compare.schedules.lowering.parts import Parts, Unit, fold_into
from akg_compare.schedules.reducers import Reducer
from akg_compare.tir.buffers import load, store
from akg_compare.tir.expressions import Expr, int64
from akg_compare.tir.statements import Statement, sequence, unrolled, when


class Folded(Sink):
    """A thread gathers each of its kept lanes. Threads that share a result then merge in a tree."""

    def __init__(self, block: Block, name: str, reducer: Reducer) -> None:
        super().__init__(block, name)
        self.reducer, kept = reducer, block.nest.definition.kept_axes
        self.kept_loops = [loop for loop in block.group if loop.axis in kept]
        self.size = math.prod(loop.extent for loop in self.kept_loops)
        self.held = [self.nest.allocate("held", dtype, self.size) for dtype in reducer.dtypes]
        self.indices = self.nest.allocate("indices", "int64", block.lanes)

    def start_unit(self) -> Statement:
        pairs = list(zip(self.held, self.reducer.starts, strict=True))
        return unrolled("slot", self.size, lambda n: sequence(*(store(*p, n) for p in pairs)))

    def start_group(self, group: Group) -> Statement | None:
        index = self.reducer.position
        return index and group.visit(index, lambda lane, at: store(self.indices, at, lane))

    def take(self, group: Group, lane: Expr, value: Expr) -> Statement:
        rest = [load(self.indices, lane)] if self.reducer.position else self.reducer.rest
        slot = tirx.truncdiv(lane, int64(group.size // self.size))
        return when(lane < group.count, fold_into(self.reducer, self.held, slot, [value, *rest]))

    def end_unit(self, parts: Parts, unit: Unit, at: Coordinates, threads: list[Loop]) -> Statement:
        """`at` is where this thread's results start."""
        kept = self.nest.definition.kept_axes
        swept = [loop for loop in threads if loop.axis not in kept]
        count, results = (
            math.prod(loop.extent for loop in swept),
            Group(self.nest, self.kept_loops, at),
        )
        stride = threads[-1].extent if threads[-1].axis in kept else 1
        rank = tirx.truncmod(tirx.truncdiv(self.block.thread, int64(stride)), int64(count))

        def deliver(slot: Expr, index: Expr) -> Statement:
            words = [load(each, slot) for each in self.held]
            return when(slot < results.count, parts.deliver(self.name, unit, index, words))

        merged = unrolled("slot", self.size, lambda n: self._across_threads(n, rank, count, stride))
        return sequence(merged, when(rank == 0, results.enter(results.visit(self.place, deliver))))

    def _across_threads(self, slot: Expr, rank: Expr, count: int, stride: int) -> Statement:
        thread, statements = self.block.thread, list[Statement]()
        posted = [
            self.nest.allocate("posted", dtype, self.block.threads * (count > 1) or 1, "shared")
            for dtype in self.reducer.dtypes
        ]
        post = [store(n, load(own, slot), thread) for n, own in zip(posted, self.held, strict=True)]
        for level in reversed(range((count - 1).bit_length())):
            words = [load(each, thread + (stride << level)) for each in posted]
            has_partner = rank < min(1 << level, count - (1 << level))
            merge = when(has_partner, fold_into(self.reducer, self.held, slot, words))
            statements += *post, BARRIER, merge, BARRIER
        return sequence(*statements)
