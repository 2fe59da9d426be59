"""Lookups on CUDA: small tables in shared memory, and a batch's elements in step."""

from collections.abc import Mapping, Sequence

from tvm import ir, tirx

from akg_compare.compiler.lowering.cuda.block import BARRIER, ThreadBlock
from akg_compare.compiler.lowering.cuda.tiles import Tiles
from akg_compare.compiler.lowering.nest import Element, Nest, Read
from akg_compare.ir.reductions import Form
from akg_compare.schedules import cuda
from akg_compare.te.routines import INDEX, gathered
from akg_compare.te.tir.buffers import Buffer, load, store
from akg_compare.te.tir.expressions import Expr, all_of, both, substitute
from akg_compare.te.tir.statements import Statement, sequence, unrolled, when


class _Copy:
    """A table in shared memory, if it fits.

    A gap follows each row of banks, or the first steps of a bisection would all hit one bank.
    """

    def __init__(self, nest: Nest, table: Buffer, nbytes: int) -> None:
        self._place, self._length = nest.definition.tables[table.name], table.shape[0]
        self._array, size = nest.arrays[self._place.slot], nbytes // self._place.itemsize
        self._row_bits = 4 if self._place.itemsize == 8 else 5
        padded = size + (size >> self._row_bits) + 1
        self.shared = nest.allocate("table", self._place.dtype, padded, "shared")
        self.fits = self._length <= size

    def at(self, index: Expr) -> Expr:
        narrow = index.astype("uint32")
        return narrow + (narrow >> tirx.const(self._row_bits, "uint32"))

    def fill(self, block: ThreadBlock) -> Statement:
        def one(index: Expr) -> Statement:
            return store(self.shared, load(self._array, self._place.index([index])), self.at(index))

        return when(self.fits, block.shared_out(self._length, one))


class Lookups:
    """Evaluates elements that look in tables. Those that are gathered from share `nbytes`."""

    def __init__(self, block: ThreadBlock, nbytes: int) -> None:
        self._block, nest = block, block.nest
        tables = gathered(sequence(*nest.statements)) if nbytes else []
        self._copies = {each.name: _Copy(nest, each, nbytes // len(tables)) for each in tables}

    @classmethod
    def of(cls, tiles: Tiles) -> "Lookups | None":
        """Return None for a kernel with no tables, or whose routines write to one."""
        definition = tiles.block.nest.definition
        if not definition.tables or definition.form not in (None, Form.BINS):
            return None
        return cls(tiles.block, tiles.tiling.notes.get(cuda.TABLE_BYTES, 0))

    def start_kernel(self) -> Statement | None:
        fills = [each.fill(self._block) for each in self._copies.values()]
        return sequence(*fills, BARRIER) if fills else None

    def evaluate(self, read: Read, count: int, values: dict[str, Buffer]) -> Statement:
        """Compute `count` elements. `values` gets the registers that hold each sink's.

        They go through each step of a lookup together: the loop and its uniform loads are then
        shared, and one element's loads do not wait for another's.
        """
        nest = self._block.nest

        def write(name: str, lane: Expr, value: Expr) -> Statement:
            values[name] = nest.allocate("values", str(value.ty.dtype), count)
            return store(values[name], value, lane)

        return _InStep(nest, read, count, self._copies).lowered(write)


class _InStep(Element):
    """Its lanes are unrolled. With a table in shared memory, a routine's indices have 32 bits."""

    def __init__(self, nest: Nest, read: Read, lanes: int, copies: Mapping[str, _Copy]) -> None:
        super().__init__(nest, read, lanes)
        self._copies, self._in_use = copies, dict[str, _Copy]()

    def _on_tables(self, body: Statement) -> Statement:
        names = (each.name for each in gathered(body))
        if not (copies := {name: self._copies[name] for name in names if name in self._copies}):
            return self._together(body)
        # In step, wide indices would take more registers than all the rest of the kernel.
        in_memory = self._in_lanes(self._mapped(body))
        counted, wide = len(self._sources), dict(self._held)
        for buffer in dict.fromkeys(each.buffer for each in all_of(body, tirx.BufferStore)):
            if buffer.name.endswith(INDEX):
                self._held[buffer] = self._nest.borrow("int32", int(wide[buffer].shape[0]))
        self._in_use = copies
        shared = self._together(body)
        self._sources, self._held, self._in_use = self._sources[:counted], wide, {}
        return when(both(*(each.fits for each in copies.values())), shared, in_memory)

    def _together(self, step: Statement) -> Statement:
        """A loop that each lane takes alone is set up with it, or all would hold their state."""
        loops = (each for each in tirx.stmt_list(step) if isinstance(each, tirx.While))
        read = (each for loop in loops for each in all_of(loop.condition, ir.TensorLoad))
        if any(self._varies(each.source) for each in read):
            return self._in_lanes(self._mapped(step))
        return super()._together(step)

    def _in_lanes(self, statement: Statement, kind: object = None) -> Statement:
        if self._lanes == 1:
            return statement
        return unrolled("lane", self._lanes, lambda n: substitute(statement, {self._lane: n}))

    def _place(self, buffer: Buffer, indices: Sequence[Expr]) -> tuple[Buffer, Expr]:
        if copy := self._in_use.get(buffer.name):
            return copy.shared, copy.at(indices[0])
        return super()._place(buffer, indices)

    def _load(self, given: ir.TensorLoad) -> Expr:
        return super()._load(given).astype(given.source.dtype)

    def _store(self, given: Statement) -> Statement:
        buffer, index = self._place(given.buffer, given.indices)
        return store(buffer, given.value.astype(buffer.dtype), index)
