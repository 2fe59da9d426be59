"""Stores a large result past the caches, so that its old contents are not read first."""

import math

from tvm import ir, tirx

from akg_compare.compiler.lowering.cpu.tile import Tile
from akg_compare.compiler.lowering.nest import Coordinates
from akg_compare.schedules.cpu import STREAM_FROM
from akg_compare.te.tir.buffers import address, load, store
from akg_compare.te.tir.expressions import ZERO, Expr, int64, product
from akg_compare.te.tir.statements import Statement, sequence, when

# A processor joins these pieces into lines, and NumPy's arrays are aligned to no more.
_PIECE_BYTES = 16
_FUNCTIONS = """
define void @stream(ptr %to, ptr %from) {
  %piece = load <2 x i64>, ptr %from, align 16
  store <2 x i64> %piece, ptr %to, align 16, !nontemporal !0
  ret void
}
define void @end_streams() {
  fence seq_cst
  ret void
}
!0 = !{i32 1}
"""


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
        is_aligned = (each & int64(_PIECE_BYTES - 1) == 0 for each in starts)
        end = when(self.is_on, tirx.Evaluate(tirx.call_extern("void", "end_streams")))
        body = sequence(
            tirx.Bind(self.is_on, tirx.all(is_large, *is_apart, *is_aligned)), task, end
        )
        return tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(_FUNCTIONS), body)

    def flush(self, at: Coordinates, step: Expr) -> Statement:
        """Store `vector`, whose first element is `step` into the run from `at`."""
        index, lanes = self.tile.index(self.place, at, step), self.tile.lanes
        pieces = (
            tirx.call_extern(
                "void", "stream", address(self.array, index + n), address(self.vector, n)
            )
            for n in range(0, lanes, _PIECE_BYTES // self.place.itemsize)
        )
        plainly = store(self.array, load(self.vector, lanes=lanes), index, lanes)
        return when(self.is_on, sequence(*map(tirx.Evaluate, pieces)), plainly)


def stream_of(tile: Tile) -> Stream | None:
    """Return the stream that the schedule asks for, if vectors and runs are whole pieces."""
    if not int(tile.inside[-1].annotations.get(STREAM_FROM, 0)):
        return None
    (name,) = (name for name, sink in tile.nest.definition.sinks.items() if not sink)
    size = math.gcd(tile.lanes, tile.capacity) * tile.nest.definition.memory[name].itemsize
    return Stream(tile, name) if size >= _PIECE_BYTES else None


def _where(array: Expr, index: Expr) -> Expr:
    return tirx.reinterpret("int64", address(array, index))
