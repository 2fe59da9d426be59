"""Writes one kernel's expression as TE, for a layout."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import te, tirx

from akg_compare import dtypes
from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.plan.expressions import Sink
from akg_compare.ir.plan.layout import Layout
from akg_compare.ir.plan.ranking import axes_of
from akg_compare.ir.plan.scanning import Cut
from akg_compare.ir.plan.steps import Signature
from akg_compare.ir.reductions import REDUCTIONS, Form
from akg_compare.ir.scans import is_chained
from akg_compare.ir.shapes.dims import Shape
from akg_compare.te import elements, externs, indexing, parallel, ranking, reductions, runs, stages
from akg_compare.te.broadcasting import Indices, Value, broadcast_to, elementwise, parts_of
from akg_compare.te.comparisons import as_bool
from akg_compare.te.tir.buffers import Buffer, load
from akg_compare.te.tir.expressions import ZERO, Expr, int64


class Placed(NamedTuple):
    """A tensor as one `part` of the `width` in each element of the kernel's array `slot`.

    An input that is a `compute` is a position, and has no memory.
    """

    tensor: te.Tensor
    slot: int
    part: int
    width: int
    strides: Shape
    is_dense: bool


class Stages:
    """A kernel as TE, for a layout. It takes a pointer for each slot, and then `parameters`."""

    def __init__(self, layout: Layout, scalars: Sequence[Expr], may_be_in_place: bool) -> None:
        self._accesses, self.shifts = layout.accesses, layout.shifts
        self.may_be_in_place, self.channels = may_be_in_place, layout.channels
        sizes = [te.var(f"size{axis}", "int64") for axis in range(layout.rank)]
        self.extents = (*sizes[:-1], layout.short_axis or sizes[-1])
        self.strides = [
            [te.var(f"stride{n}_{a}", "int64") if s is None else s for a, s in enumerate(own)]
            for n, (own, _) in enumerate(layout.accesses)
        ]
        free = (stride for each in self.strides for stride in each if not isinstance(stride, int))
        self.parameters = (*scalars, *sizes, *free)
        # A table is an array that is read whole, with one stride.
        self.inputs, self.outputs, self.tables = list[Placed](), list[Placed](), list[Placed]()
        # The loops along which ranks differ, but not the keys that they are taken among.
        self.listed: tuple[int, ...] = ()

    def number(self, name: str) -> Expr:
        """Add a parameter at the end, and return it."""
        self.parameters += (te.var(name, "int64"),)
        return self.parameters[-1]

    def table(self, slot: int, dtype: str) -> te.Tensor:
        length, stride = self.number(f"length{slot}"), self.number(f"step{slot}")
        tensor = te.placeholder((length,), stored(dtype), f"table{slot}")
        self.tables.append(Placed(tensor, slot, 0, 1, (stride,), False))
        return tensor

    def position(self, slot: int, dtype: str) -> te.Tensor:
        tensor = indexing.flat_index(self.extents, dict(enumerate(self.strides[slot])))
        self.inputs += self._placed(slot, [tensor], self.strides[slot])
        return tensor

    def slot_of(self, tensor: te.Tensor) -> int:
        return next(each.slot for each in self.inputs if each.tensor.op.same_as(tensor.op))

    def input(self, slot: int, dtype: str) -> Value:
        # A broadcast axis has one element, and the stages' indices keep to it.
        still, width = self.still_axes(slot), dtypes.width(dtype)
        shape = [1 if axis in still else size for axis, size in enumerate(self.extents)]
        strides = [width if axis in still else s for axis, s in enumerate(self.strides[slot])]
        parts = [te.placeholder(shape, stored(dtype), f"in{slot}") for _ in range(width)]
        self.inputs += self._placed(slot, parts, strides)
        return tuple(parts) if width > 1 else as_bool(parts[0]) if dtype == "bool" else parts[0]

    def to_store(self, value: Value, dtype: str) -> list[te.Tensor]:
        """Return the parts of a value, at the kernel's full shape and as memory holds them."""
        parts = (broadcast_to(each, self.extents) for each in parts_of(value))
        return [elementwise("store", lambda each: each.astype(stored(dtype)), n) for n in parts]

    def output(self, slot: int, parts: Sequence[te.Tensor]) -> None:
        self.outputs += self._placed(slot, parts, self.strides[slot])

    def still_axes(self, slot: int) -> tuple[int, ...]:
        """Return the axes along which an input is broadcast, or an output is reduced."""
        return tuple(axis for axis, s in enumerate(self._accesses[slot].strides) if s == 0)

    def _placed(self, slot: int, parts: Sequence[te.Tensor], own: Sequence[Expr]) -> list[Placed]:
        rest = len(parts), tuple(own), self._accesses[slot].is_dense
        return [Placed(tensor, slot, part, *rest) for part, tensor in enumerate(parts)]


def define(signature: Signature) -> Stages:
    """Return the unscheduled kernel."""
    (terms, sinks), layout = signature
    scalars = [te.var(f"scalar{term.detail}", "int64") for term in terms if term.op is Op.SCALAR]
    shared = {term.dtype for term in terms if term.op is Op.INPUT} & {sink.dtype for sink in sinks}
    kernel = Stages(layout, scalars, may_be_in_place=bool(shared))
    sizes = [kernel.number(f"number{term.detail}") for term in terms if term.op is Op.SIZE]
    arrays = {Op.INPUT: kernel.input, Op.TABLE: kernel.table, Op.POSITION: kernel.position}
    numbers, values = {Op.SCALAR: scalars, Op.SIZE: sizes}, dict[int, Value]()
    for position, term in enumerate(terms):
        if term.op in arrays:
            values[position] = arrays[term.op](term.place, term.dtype)
        elif term.op in numbers:
            values[position] = _unpacked(numbers[term.op][term.place], term.dtype)
        else:
            values[position] = stages.of_term(terms, position, values)
    if sinks[0].reduction == "_ranked":
        kernel.listed = axes_of(signature).listed
    for slot, sink in enumerate(sinks, len(layout.accesses) - len(sinks)):
        kernel.output(slot, _sunk(sink, values[sink.term], kernel, slot))
    if any(sink.reduction and REDUCTIONS[sink.reduction].fold for sink in sinks):
        # Where tasks leave their parts of each total, and how many parts there may be.
        kernel.number("workspace"), kernel.number("parts")
    return kernel


def stored(dtype: str) -> str:
    # A bool is a byte in memory: any value of it may come in, and TVM miscompiles bool vectors.
    return "uint8" if dtype == "bool" else elements.carrier(dtypes.part_of(dtype))


def _unpacked(bits: Expr, dtype: str) -> te.Tensor:
    value = tirx.reinterpret(dtype, bits) if dtype == "float64" else bits.astype(dtype)
    return stages.as_tensor(value)


def _sunk(sink: Sink, value: Value, kernel: Stages, slot: int) -> list[te.Tensor]:
    """Return the parts of an output."""
    name, _, dtype = sink
    if name is None:
        return kernel.to_store(value, dtype)
    row, (first, *rest) = REDUCTIONS[name], parts_of(value)
    if row.form is Form.SELECTION:
        return [_selected(part, rest, kernel) for part in kernel.to_store(first, dtype)]
    if row.form is Form.BINS:
        index = broadcast_to(first, kernel.extents)
        return [externs.bins(index, kernel.number("bins"), counted=rest)]
    if row.form is Form.RUNNING_COUNT:
        return [parallel.running_count(first, rest[0], dtype)]
    words = [broadcast_to(each, kernel.extents) for each in (first, *rest)]
    if row.form is Form.RANKED:
        return [ranking.ranked(words[0], words[1], kernel.still_axes(slot))]
    if row.form is Form.RUNS:
        # The first word is the index along a line, which says what loop that is.
        along = set(range(len(kernel.extents))) - set(kernel.still_axes(kernel.slot_of(first)))
        return [runs.written(name, words[1:], min(along, default=None), kernel.number("elements"))]
    if row.form is Form.MARKS:
        return [parallel.marks(*words)]
    if row.form is Form.ATOMIC:
        return [parallel.atomic(name, words[0], words[1], kernel.number("elements"))]
    if row.form is Form.SCAN:
        for each in ("totals", *(["words"] if is_chained(name) else ["is_last", *Cut._fields])):
            kernel.number(each)
        return [parallel.scan(name, words[0], dtype, next(iter(kernel.still_axes(slot)), None))]
    if row.form is Form.BITS:
        return [reductions.bits(name, dtype, *words)]
    if row.form is Form.PLACE:
        return [reductions.place(name, dtype, words[0], kernel.strides[slot])]
    if row.form is Form.RANKS:
        return [externs.ranks(*words)]
    if row.form is Form.ORDERED:
        return [externs.ordered(name, words, kernel.number("elements"), dtype)]
    if row.form is Form.SET:
        return [externs.set_of(words, kernel.number("words"), dtype, is_shared=True)]
    reduce = Reduce(name, kernel.still_axes(slot), True)
    bound = kernel.slot_of(words[1]) if row.is_bounded else None
    return [reductions.totals(reduce, dtype, *words, bound=bound)]


def _selected(values: te.Tensor, mask: Sequence[te.Tensor], kernel: Stages) -> te.Tensor:
    """`mask` is each element's row, then the rows' bits and running counts, or their marks."""
    trailing = kernel.still_axes(kernel.slot_of(mask[0]))

    def is_kept(buffers: list[Buffer], at: Indices) -> Expr:
        row = tirx.BufferLoad(buffers[1], [*at, *[ZERO] * len(trailing)])
        if len(mask) == 2:
            return parallel.is_marked(buffers[2], row)
        word = load(buffers[2], row >> int64(6)) >> (row & int64(63)).astype("uint64")
        return tirx.Cast("bool", word & tirx.const(1, "uint64"))

    return externs.selection([values, *mask], len(kernel.extents) - len(trailing), is_kept)
