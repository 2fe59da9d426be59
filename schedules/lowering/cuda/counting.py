"""CUDA's sink for a histogram."""

from tvm import tirx

from akg_compare.schedules.definition import Scatter
from akg_compare.schedules.lowering.cuda import atomics
from akg_compare.schedules.lowering.cuda.block import BARRIER, Block
from akg_compare.schedules.lowering.cuda.groups import Group
from akg_compare.schedules.lowering.cuda.sinks import Sink
from akg_compare.tir.buffers import load, store
from akg_compare.tir.expressions import Expr, int64
from akg_compare.tir.statements import Statement, sequence, when

# A block counts up to this many bins in its shared memory.
_OWN_BINS = 1 << 12


class Bins(Sink):
    def __init__(self, block: Block, name: str, scatter: Scatter) -> None:
        super().__init__(block, name)
        self.length, self.is_own = scatter.length, scatter.length <= _OWN_BINS
        self.counts = self.nest.allocate("counts", "uint32", _OWN_BINS, "shared")

    def start_kernel(self) -> Statement:
        zero = tirx.const(0, "uint32")
        cleared = self.block.shared_out(self.length, lambda n: store(self.counts, zero, n))
        return sequence(when(self.is_own, cleared), BARRIER)

    def take(self, group: Group, step: Expr, element: Expr, value: Expr) -> Statement:
        index = value.astype("int64")
        own = atomics.update("add", self.counts, index, tirx.const(1, "uint32"))
        counted = when(self.is_own, own, atomics.update("add", self.array, index, int64(1)))
        return when(tirx.all(index >= 0, index < self.length), counted)

    def end_kernel(self) -> Statement:
        def merge(index: Expr) -> Statement:
            count = load(self.counts, index).astype("int64")
            return when(count != 0, atomics.update("add", self.array, index, count))

        return sequence(BARRIER, when(self.is_own, self.block.shared_out(self.length, merge)))
